"""Programs that write to tensors, switch modes or set policies around the steps that a rewrite joins."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from support.graphs import rewrites_only
from support.kernels import kernels_run, random
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

import torch_bufops

slow = pytest.mark.slow
sdpa = F.scaled_dot_product_attention
ATTENTION, BACKWARD = "bufops_attention", "bufops_attention_backward"
LOGITS, KEPT_LOGITS = "bufops_cross_entropy_logits", "bufops_cross_entropy_mm"
LENGTH = 70


def heads(device, count=2, grad=True, dtype=torch.bfloat16):
    return random(1, count, LENGTH, 64, device=device, grad=grad, dtype=dtype)


def classifier(device, dtype=torch.bfloat16):
    x, w = (random(rows, 32, scale=0.4, device=device, dtype=dtype, grad=True) for rows in (70, 72))
    return x, w, torch.randint(72, (70,), device=device)


def gradients(result, *leaves):
    upstream = torch.linspace(-1, 2, result.numel(), device=result.device).view(result.shape).to(result.dtype)
    return [result.detach(), *torch.autograd.grad(result, leaves, upstream)]


def overwrite(*tensors):
    for tensor in tensors:
        with torch.no_grad():
            tensor.copy_(~tensor if tensor.dtype == torch.bool else tensor.flip(-1).roll(1, 0))


def written_out(q, k, v):
    return (q @ k.mT / 8.0).softmax(-1) @ v


def assert_close(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.float() - theirs.float()).norm() <= 0.03 * theirs.float().norm()


def run(program, device, compile):
    torch.compiler.reset()
    torch.manual_seed(0)
    return program(compile, device)


def run_compiled(program, device):
    """Its results, or autograd's error, and the kernels that ran."""
    compile = functools.partial(torch.compile, backend="bufops", fullgraph=True)
    for _ in range(1 + (device == "cuda")):  # tuning launches kernels too
        with kernels_run(device) as names:
            try:
                got = run(program, device, compile)
            except RuntimeError as error:
                got = error
    return got, names


def like_eager(program, device):
    expected, (got, names) = run(program, device, lambda same: same), run_compiled(program, device)
    if isinstance(got, Exception):
        raise got
    assert_close(got, expected)
    return names


# Writes between forward and backward, where eager has saved a copy or nothing

MASKED = {
    "boolean": (torch.bool, lambda q, k, v, mask: sdpa(q, k, v, mask[:, None, None])),
    "expanded": (torch.bool, lambda q, k, v, mask: sdpa(q, k, v, mask[:, None, None].expand(1, 1, LENGTH, -1))),
    "cloned": (torch.bool, lambda q, k, v, mask: sdpa(q, k, v, mask.clone())),
    "added": (torch.bfloat16, lambda q, k, v, mask: (q @ k.mT / 8.0 + mask).softmax(-1) @ v),
    "factor": (torch.bfloat16, lambda q, k, v, mask: ((q @ k.mT + mask) / 8.0).softmax(-1) @ v),
}


@pytest.mark.parametrize("name", ["boolean", *(pytest.param(name, marks=slow) for name in list(MASKED)[1:])])
def test_a_mask_is_refilled(device, name):
    dtype, attend = MASKED[name]

    def program(compile, device):
        qkv, noise = [heads(device) for _ in range(3)], random(1, LENGTH, scale=4, device=device)
        result = compile(attend)(*qkv, mask := noise > 0 if dtype == torch.bool else noise)
        overwrite(mask)
        return gradients(result, *qkv)

    assert BACKWARD in like_eager(program, device)


@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.bfloat16, marks=slow)])
@pytest.mark.parametrize("returned", [False, pytest.param(True, marks=slow)])
def test_repeated_keys_and_values_are_refilled(device, dtype, returned):
    def attend(q, k, v):
        k, v = (k * 2, v * 2) if returned else (k, v)
        return sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)), k, v

    def program(compile, device):
        q, k, v = heads(device, 4, dtype=dtype), *(heads(device, grad=False, dtype=dtype) for _ in range(2))
        result, k, v = compile(attend)(q, k, v)
        overwrite(k, v)
        return gradients(result, q)

    assert (BACKWARD in like_eager(program, device)) == (dtype == torch.bfloat16)


@pytest.mark.parametrize("view", [lambda y: y, pytest.param(lambda y: y.transpose(1, 2), marks=slow)])
def test_the_caller_writes_to_attentions_result(device, view):
    def program(compile, device):
        qkv = [heads(device) for _ in range(3)]
        return gradients(compile(lambda *qkv: view(written_out(*qkv)))(*qkv).add_(3), *qkv)

    assert BACKWARD in like_eager(program, device)


@slow
def test_the_graph_overwrites_keys_between_the_products(device):
    def attend(q, k, v):
        k = k.detach().clone()
        scores = q.detach() @ k.mT / 8.0
        k.zero_()
        return scores.softmax(-1) @ v

    def program(compile, device):
        qkv = [heads(device) for _ in range(3)]
        return gradients(compile(attend)(*qkv), qkv[2])

    assert BACKWARD in like_eager(program, device)


def test_the_graph_overwrites_a_mask_that_backward_needs():
    """No kernel of ours runs. Stock Inductor saves the mask, and compares it again in backward."""

    def masked(x, mask):
        weights = x.masked_fill(mask == 0, -1e4).softmax(-1)
        mask[..., 1:3] = 0
        return weights

    def program(compile, device):
        x = torch.randn(24, 24, requires_grad=True)
        return gradients(compile(masked)(x, torch.rand(24, 24) < 0.7), x)

    with rewrites_only():
        assert_close(run_compiled(program, "cpu")[0], run(program, "cpu", lambda same: same))


def small_classifier(x, w, bias, labels):
    hidden = x.tanh() + 1
    logits = F.linear(hidden, w).float() + bias
    return logits.log_softmax(-1).gather(-1, labels[..., None]), logits, hidden


@pytest.mark.parametrize("written", ["bias", "hidden states"])
def test_writes_beside_a_loss_that_is_too_small_to_fuse(written):
    """Eager saves the hidden states, and so raises; it does not save the bias."""

    def program(compile, device):
        x, w, labels = classifier(device)
        bias = random(72, grad=True)
        loss, _, hidden = compile(small_classifier)(x.view(2, 35, 32), w, bias, labels.view(2, 35))
        overwrite(bias if written == "bias" else hidden)
        return gradients(loss, x, w)

    with rewrites_only():
        got, _ = run_compiled(program, "cpu")
    if written == "bias":
        assert_close(got, run(program, "cpu", lambda same: same))
    else:
        assert "by an inplace operation" in str(got)


def with_logits(x, w, labels):
    hidden = x * 2
    logits = F.linear(hidden, w)
    return F.cross_entropy(logits.float(), labels), logits, hidden


@pytest.mark.parametrize("written", ["logits", pytest.param("hidden states and weight", marks=slow)])
def test_the_caller_writes_to_what_is_returned_beside_a_loss(device, written):
    def program(compile, device):
        x, w, labels = classifier(device, torch.float32)
        with torch.autocast(device, torch.bfloat16):
            loss, logits, hidden = compile(with_logits)(x, w, labels)
        overwrite(*([logits] if written == "logits" else [hidden, w]))
        return gradients(loss, x, w)

    assert KEPT_LOGITS in like_eager(program, device)


@slow
def test_hidden_states_and_logits_of_a_frozen_head_are_written(device):
    def program(compile, device):
        x, w, labels = classifier(device)
        loss, logits, hidden = compile(with_logits)(x, w.detach(), labels)
        overwrite(logits, hidden)
        return gradients(loss, x)

    assert KEPT_LOGITS in like_eager(program, device)


@slow
def test_a_bias_is_refilled_beside_token_losses(device):
    def program(compile, device):
        (x, w, labels), bias = classifier(device), random(72, scale=3, device=device)
        losses = compile(lambda x, w, bias: F.cross_entropy(F.linear(x, w, bias).float(), labels, reduction="none"))
        result = losses(x, w, bias)
        overwrite(bias)
        return gradients(result, x, w)

    assert LOGITS in like_eager(program, device)


# Writes over which eager raises

SAVED_BY_EAGER = {
    "labels": (LOGITS, lambda x, w, t: F.cross_entropy(F.linear(x, w).float(), t.view(-1), reduction="none")),
    "keys": (ATTENTION, lambda q, k, v: sdpa(*(each.transpose(1, 2) for each in (q, k, v)))),
    "weight": ("bufops_mm_relu", lambda x, w, t: (x @ w[:64].T).relu()),
}


@pytest.mark.parametrize("name", ["labels", *(pytest.param(name, marks=slow) for name in ("keys", "weight"))])
def test_where_eager_raises_we_raise_or_are_right(device, name):
    kernel, function = SAVED_BY_EAGER[name]

    def program(compile, device, writes=True):
        args = [heads(device, LENGTH) for _ in range(3)] if name == "keys" else list(classifier(device))
        args[2] = args[2].view(2, 35) if name == "labels" else args[2]
        result = compile(function)(*args)
        overwrite(*[args[2 if name == "labels" else 1]] * writes)
        return gradients(result, args[0])

    with pytest.raises(RuntimeError, match="modified by an inplace"):
        run(program, device, lambda same: same)
    got, names = run_compiled(program, device)
    assert any(each.startswith(kernel) for each in names)
    if isinstance(got, Exception):
        assert "modified by an inplace" in str(got)
    else:
        assert_close(got, run(functools.partial(program, writes=False), device, lambda same: same))


# Steps that differ in their modes


def clamped_without_grad(q, k, v):
    scores = q @ k.mT
    with torch.no_grad():
        scores.clamp_(-2, 2)
    return scores.softmax(-1) @ v


def clamped_through_data(q, k, v):
    scores = q @ k.mT
    scores.data.clamp_(-2, 2)
    return scores.softmax(-1) @ v


def clamped_through_detach(q, k, v):
    scores = q @ k.mT
    scores.detach().clamp_(-2, 2)
    return scores.softmax(-1) @ v


def list_index(q, k, v):
    scores = q @ k.mT / 8.0
    scores[..., [0, 5]] = -1e9
    return scores.softmax(-1) @ v


def softmax_under_autocast(q, k, v):
    scores = q @ k.mT / 8.0
    with torch.autocast(q.device.type, torch.float16):
        weights = scores.softmax(-1)
    return weights.to(v.dtype) @ v


def scores_from_a_checkpoint(q, k, v):
    return checkpoint(lambda q, k: q @ k.mT / 8.0, q, k, use_reentrant=False).softmax(-1) @ v


@pytest.mark.parametrize(
    ("attend", "reason"),
    [
        (clamped_without_grad, "differ in their grad mode"),
        (clamped_through_data, "a gradient stops"),
        (clamped_through_detach, "a gradient stops"),
        (list_index, "is not an elementwise operation"),
        (softmax_under_autocast, "differ in their autocast"),
        (scores_from_a_checkpoint, "differ in their checkpoint"),
    ],
)
def test_steps_that_cannot_be_joined(device, attend, reason):
    def program(compile, device):
        qkv = [heads(device) for _ in range(3)]
        return gradients(compile(attend)(*qkv), *qkv)

    report = torch_bufops.explain_with(attend, {"options": {"bufops.skip": ["fuse_epilogues"]}}, *[heads(device)] * 3)
    assert reason in "".join(report.unfused_attention) and not any(site.fused for site in report.sites)
    assert_close(run(program, device, with_skipped_epilogues), run(program, device, lambda same: same))


def with_skipped_epilogues(function):
    return torch.compile(function, backend="bufops", fullgraph=True, options={"bufops.skip": ["fuse_epilogues"]})


def literal_factor(q, k, v):
    return ((q @ k.mT) * torch.tensor([0.1, 0.2], dtype=q.dtype, device=q.device)[:, None, None]).softmax(-1) @ v


def written_through_a_regrouped_view(q, k, v):
    scores = q @ k.mT
    scores.view(-1, LENGTH, LENGTH).mul_(0.125)
    return scores.softmax(-1) @ v


def rectified_at_zero(q, k, v):
    return ((q * (torch.arange(LENGTH, device=q.device)[:, None] % 2) + q - q.detach()) @ k.mT / 8.0).relu().softmax(
        -1
    ) @ v


@slow
@pytest.mark.parametrize("attend", [literal_factor, written_through_a_regrouped_view, rectified_at_zero])
def test_unusual_steps_on_the_scores_fuse(device, attend):
    def program(compile, device):
        qkv = [heads(device) for _ in range(3)]
        return gradients(compile(attend)(*qkv), *qkv)

    assert BACKWARD in like_eager(program, device)


@slow
def test_a_module_writes_in_place_after_a_returned_head(device):
    activation = torch.nn.LeakyReLU(0.1, inplace=True)

    def model(x, w, labels):
        loss, logits, hidden = with_logits(x, w, labels)
        return loss, logits, activation(hidden).mean()

    def program(compile, device):
        x, w, labels = classifier(device, torch.float32)
        with torch.autocast(device, torch.bfloat16):
            loss, _, extra = compile(model)(x, w, labels)
        return gradients(loss + extra, x, w)

    assert KEPT_LOGITS in like_eager(program, device)


@pytest.mark.parametrize("shape", [(1,), pytest.param((), marks=slow)])
def test_a_bias_that_broadcasts(device, shape):
    def program(compile, device):
        (x, w, labels), bias = classifier(device), torch.ones(shape, device=device, dtype=torch.bfloat16)
        loss = compile(lambda x, w, bias: F.cross_entropy(F.linear(x, w, bias).float(), labels))
        return gradients(loss(x, w, bias), x, w)

    assert LOGITS in like_eager(program, device)


# The user's choices


@pytest.mark.parametrize(
    ("attend", "saves"),
    [(sdpa, True), *(pytest.param(*case, marks=slow) for case in [(sdpa, False), (written_out, True)])],
)
def test_a_selective_checkpoint_decides_whether_attention_runs_again(device, attend, saves):
    asked = set()

    def policy(context, op, *args, **kwargs):
        asked.add(op.namespace)
        is_saved = saves and ("attention" in op.__name__ or op is torch.ops.aten.bmm.default)
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    contexts = functools.partial(create_selective_checkpoint_contexts, policy)

    def block(*qkv):
        return checkpoint(lambda *qkv: attend(*qkv).sin(), *qkv, use_reentrant=False, context_fn=contexts)

    def program(compile, device):
        qkv = [heads(device) for _ in range(3)]
        return gradients(compile(block)(*qkv), *qkv)

    assert like_eager(program, device).count(ATTENTION) == (1 if saves else 2)
    assert "bufops" not in asked


def test_sdpa_kernel_around_the_compiled_call(device):
    torch.compiler.reset()
    qkv, compiled = [heads(device, grad=False) for _ in range(3)], with_skipped_epilogues(lambda *qkv: sdpa(*qkv))
    compiled(*qkv)
    for named in (False, True, False):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION) if named else contextlib.nullcontext():
            with kernels_run(device) as names:
                got = compiled(*qkv)
            assert_close([got], [sdpa(*qkv)])
        assert names == ([] if named else [ATTENTION])


def test_a_float_that_changes_between_training_calls(device):
    def clamped(x, w, limit):
        return (x @ w.T).clamp(-limit, limit)

    x, w, _ = classifier(device)
    for limits in ((0.25, 0.5, 0.75), (0.25, 0.75, 0.5)):  # the second round finds the first's graphs in the cache
        torch.compiler.reset()
        compiled = torch.compile(clamped, backend="bufops", fullgraph=True)
        for limit in limits:
            with kernels_run(device) as names:
                assert compiled(x, w, limit).max() == limit
            assert any(name.startswith("bufops_mm") for name in names)


def test_an_option_key_that_is_no_string():
    with pytest.raises(Exception, match="the key 3; an option's name is a string"):
        torch.compile(lambda x: x + 1, backend="bufops", options={3: True})(torch.ones(1))
