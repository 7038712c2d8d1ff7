"""Patterns of real models and training loops that fusing compilers have got wrong."""

import pytest
import torch
import torch.nn.functional as F
from field_support import ATTENTION, ATTENTION_BACKWARD, BF16, FP32, LOSS, MATMUL, Field, Inputs, widen
from support import judge
from support.graphs import rewrites_only
from torch.utils.checkpoint import checkpoint

slow = pytest.mark.slow
sdpa = F.scaled_dot_product_attention


def variants(*functions, quick=0):
    """Only the first `quick` of them run without `-m slow`."""
    params = [pytest.param(fn, id=fn.__name__, marks=[slow] * (index >= quick)) for index, fn in enumerate(functions)]
    return pytest.mark.parametrize("fn", params)


def qkv(data, queries, keys, grad=True):
    return tuple(data.normal(2, 2, length, data.pick(64, 16), grad=grad) for length in (queries, keys, keys))


def lag(q, k):
    """By how many positions each key precedes each query, where the queries are the newest tokens."""
    places = torch.arange(k.shape[2], device=q.device)
    return places[-q.shape[2] :, None] - places


def logits_of(q, k):
    return q @ k.mT / q.shape[-1] ** 0.5


def weighted(scores, v):
    return widen(scores).softmax(-1).to(v.dtype) @ v


# Attention


@slow
def test_a_window_slides_over_a_growing_cache(device, field):
    data = Inputs(device)
    window = data.pick(256, 8)

    def attend(q, k, v):
        return sdpa(q, k, v, attn_mask=(lag(q, k) >= 0) & (lag(q, k) < window))

    new = window // 2
    lengths = [(new, new), (new, window), (new + 1, window + 1), (new + 1, 3 * window + 3), (3 * window, 3 * window)]
    field.check(ATTENTION, attend, *(qkv(data, *each, grad=False) for each in lengths), dynamic=True)


@slow
def test_a_band_is_cut_from_triangles(device, field):
    data = Inputs(device)
    window = data.pick(256, 8)

    def attend(q, k, v):
        band = torch.ones_like(lag(q, k), dtype=torch.bool).tril(2 * window).triu(window + 1)
        return weighted(logits_of(q, k).masked_fill(~band, -torch.inf), v)

    field.check(ATTENTION_BACKWARD, attend, qkv(data, window, 3 * window))


@slow
def test_a_circular_cache_wraps_around(device, field):
    data = Inputs(device)
    slots, new = data.pick((512, 128), (16, 4))

    def attend(q, k, v, keys, values, ages, now):
        for cache, fresh, axis in ((keys, k, 2), (values, v, 2), (ages, now, 0)):
            cache.index_copy_(axis, now % slots, fresh)
        lags = now[:, None] - ages
        return sdpa(q, keys, values, attn_mask=(lags >= 0) & (lags < slots // 2))

    now = torch.arange(new, device=device) + 2 * slots - new // 2
    ages = (torch.arange(slots, device=device) + now[0] - slots).roll(-new // 2)
    field.check(ATTENTION, attend, (*qkv(data, new, new, False), *qkv(data, 1, slots, False)[1:], ages, now))


def in_own_document(positions):
    documents = positions.eq(0).cumsum(-1)
    return documents[:, None, :, None] == documents[:, None, None, :]


def one_boolean_mask(q, k, v, positions, real):
    return sdpa(q, k, v, attn_mask=(in_own_document(positions) & (lag(q, k) > 0) & real) | (lag(q, k) == 0))


def lowest_floats(q, k, v, positions, real):
    lowest = torch.finfo(BF16).min
    hidden = torch.where(real, 0, lowest).to(q.dtype).minimum(torch.where(lag(q, k) < 0, lowest, 0).to(q.dtype))
    return weighted(logits_of(q, k) + hidden.masked_fill(~in_own_document(positions), lowest), v)


def finite_then_infinite_fill(q, k, v, positions, real):
    return weighted(logits_of(q, k).masked_fill(~real, -1e9).masked_fill(lag(q, k) < 0, -torch.inf), v)


@variants(one_boolean_mask, lowest_floats, finite_then_infinite_fill)
def test_packing_and_padding_arrive_after_a_plain_batch(device, field, fn):
    data = Inputs(device)
    length = data.pick(640, 24)
    counting = torch.arange(length, device=device).expand(2, -1).contiguous()
    restarting = counting % torch.tensor([[length // 4 + 1], [length - 1]], device=device)
    all_real, padded = ((counting >= counting.new_tensor([[0], [first]]))[:, None, None] for first in (0, length // 2))
    args = qkv(data, length, length)
    batches = (counting, all_real), (restarting, all_real), (restarting, padded)
    field.check(ATTENTION_BACKWARD, fn, *((*args, *each) for each in batches))


def sink_as_a_column(scores, v, sinks):
    joined = torch.cat([sinks.view(-1, 1, 1).expand_as(scores[..., :1]), scores], -1)
    return widen(joined).softmax(-1)[..., 1:].to(v.dtype) @ v


def sink_as_a_gate(scores, v, sinks):
    gate = torch.sigmoid(widen(scores).logsumexp(-1, keepdim=True) - sinks.view(-1, 1, 1))
    return (gate * weighted(scores, v)).to(v.dtype)


@variants(sink_as_a_column, sink_as_a_gate)
def test_a_sink_takes_part_of_each_softmax(device, field, fn):
    def attend(q, k, v, sinks):
        return fn(logits_of(q, k).masked_fill(lag(q, k) < 0, -torch.inf), v, sinks)

    data = Inputs(device)
    length = data.pick(512, 16)
    field.check("bufops_", attend, (*qkv(data, length, length), data.normal(2, grad=True)))


# Losses


def classifier(data, spread=1):
    """On a GPU there are enough logits for the default to fuse the loss."""
    hidden, weight, labels = data.classifier(*data.pick((4096, 16384, 512), (48, 72, 32)))
    return hidden, (weight.detach() * spread).requires_grad_(), labels % (len(weight) - 3)


def float32_cap(logits):
    return torch.tanh(widen(logits) / 6) * 6


def shrunk(logits):
    return logits / 16


def cap_and_temperature(logits):
    return torch.tanh(logits / 6) * 6 / 0.8


def self_gated(logits):
    return torch.tanh(logits / 6) * logits


def padding_cut_off(logits):
    return float32_cap(logits[:, :-3])


@variants(float32_cap, shrunk, cap_and_temperature, self_gated, padding_cut_off, quick=1)
def test_a_cap_and_what_only_resembles_one(device, field, fn):
    def loss(hidden, weight, labels):
        return F.cross_entropy(widen(fn(F.linear(hidden, weight))), labels)

    field.check(LOSS if fn is float32_cap else MATMUL, loss, classifier(Inputs(device), spread=8))


def logits_divided_in_place(model, *args):
    loss, logits = model(*args)
    return loss, logits.div_(4)


def z_loss_added(model, *args):
    loss, logits = model(*args)
    return loss + widen(logits).logsumexp(-1).pow(2).mean() / 128, logits


def loss_divided_in_place(model, *args):
    return model(*args)[0].div_(8)


def checkpointed(model, *args):
    return checkpoint(model, *args, use_reentrant=False)[0]


def offloaded(model, *args):
    with torch.autograd.graph.save_on_cpu():
        return model(*args)[0]


@variants(logits_divided_in_place, z_loss_added, loss_divided_in_place, checkpointed, offloaded, quick=1)
def test_the_caller_goes_on_with_a_loss_and_its_logits(device, field, fn):
    def model(hidden, weight, labels):
        logits = F.linear(hidden, weight)
        return F.cross_entropy(widen(logits), labels), logits

    field.check_within("cross_entropy_mm", fn, model, classifier(Inputs(device)))


# Epilogues


def checkpoint_inside(layer):
    return judge.compile_fresh(lambda *args: checkpoint(layer, *args, use_reentrant=False), "bufops")


def checkpoint_outside(layer):
    compiled = judge.compile_fresh(layer, "bufops")
    return lambda *args: checkpoint(compiled, *args, use_reentrant=False)


@variants(checkpoint_inside, checkpoint_outside)
def test_a_checkpoint_draws_the_same_dropout_mask_again(device, field, fn):
    def positive(x, w, bias):
        return torch.sigmoid(x @ w + bias)

    step, args = fn(lambda *args: F.dropout(positive(*args), 0.5)), Inputs(device).matmul(grad=True)
    # A graph's first dropout stays with Inductor, and takes the sigmoid along unless that is computed again.
    with field.running("sigmoid" if fn is checkpoint_inside else "mm"):
        runs = [judge.execute(step, args) for _ in range(2)]
    earlier, kept = (each.results["output 0"] > 0 for each in runs)
    assert abs(kept.float().mean() - 0.5) < 0.1 and not torch.equal(earlier, kept)
    judge.verdict("dropout", runs[1], lambda *args: positive(*args) * 2 * kept, args)


def turn(x, y, angles):
    cos, sin = angles.cos().to(x.dtype)[:, : x.shape[-1]], angles.sin().to(x.dtype)[:, : x.shape[-1]]
    return x * cos - y * sin, x * sin + y * cos


def first_half_rotated(heads, angles):
    x, y, *rest = heads.chunk(4, -1)
    return torch.cat([*turn(x, y, angles), *rest], -1)


def last_half_rotated_by_neighbours(heads, angles):
    rest, pairs = heads.chunk(2, -1)
    return torch.cat([rest, torch.stack(turn(pairs[..., ::2], pairs[..., 1::2], angles), -1).flatten(-2)], -1)


def neighbours_stored_as_halves(heads, angles):
    return torch.cat(turn(heads[..., ::2], heads[..., 1::2], angles), -1)


@variants(first_half_rotated, last_half_rotated_by_neighbours, neighbours_stored_as_halves)
def test_unusual_rotary_embeddings(device, field, fn):
    data = Inputs(device)
    length, size, width = data.pick((2048, 128, 1024), (8, 32, 32))
    x, w, _ = data.matmul(2 * length, 2 * size, width, grad=True)

    def project(x, w, angles):
        return fn((x @ w).view(2, length, 2, size).transpose(1, 2), angles)

    field.check(MATMUL, project, (x, w, Inputs(device, FP32).normal(length, size // 2, scale=3)))


@slow
def test_a_gates_limit_changes_between_calls_and_compilations(device, field):
    def gated(x, w, limit):
        gate, up = torch.chunk(x @ w, 2, -1)
        return F.silu(gate.clamp(max=limit)) * up.clamp(-limit, limit)

    data = Inputs(device)
    # Products are whole numbers and limits are not, so rounding never decides which side one is on.
    x, w = (data.integers(-1, 2, *each.shape).to(BF16).requires_grad_() for each in data.matmul()[:2])
    for limits in ([1.5], [3.5], [1.5, 3.5, 0.5, 5.5]):
        field.check(MATMUL, gated, *((x, w, limit) for limit in limits))


@pytest.mark.parametrize("dtype", [BF16, FP32], ids=str)
def test_few_logits_are_written_through_a_view_without_our_kernels(dtype):
    """Inductor alone gives a wrong gradient here, and no error."""

    def model(hidden, weight, labels):
        logits = F.linear(hidden.view(2, 24, -1), weight)
        return F.cross_entropy(widen(logits).flatten(0, 1), labels), logits

    args = Inputs("cpu", dtype).classifier()
    with rewrites_only():
        Field("cpu", forced=False).check_within(MATMUL, logits_divided_in_place, model, args)
