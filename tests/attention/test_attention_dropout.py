"""Dropout in the operator, and as models write it."""

import pytest
import torch
import torch.nn.functional as F
from attention_support import FORWARD, expect_kernels, qkv, sdpa, written_out
from support import judge
from support.graphs import kernels_by_definition, outline, rewritten
from support.kernels import check_values, kernels_run, random
from torch.utils.checkpoint import checkpoint

from torch_bufops.kernels.attention.dropout import draw_seeds, reference_factors

attention = torch.ops.bufops.attention
slow = pytest.mark.slow


def kept_weights(device, probability=0.25, fn=attention):
    """With equal scores and unit vectors as values, the result shows each weight."""
    zeros = torch.zeros(2, 4, 256, 64, device=device, dtype=torch.bfloat16)
    values = torch.eye(64, device=device, dtype=torch.bfloat16).expand(2, 4, -1, -1)
    return fn(zeros, zeros[:, :, :64], values, dropout_p=probability).float() * 64


@pytest.mark.parametrize(
    ("queries", "keys", "size", "with_sinks"),
    [
        (200, 200, 64, False),
        *(pytest.param(*case, marks=slow) for case in [(70, 3, 64, True), (3, 200, 64, False), (200, 200, 128, True)]),
    ],
)
def test_forward_and_backward_drop_the_same_weights(device, queries, keys, size, with_sinks):
    def ours(*tensors):
        torch.manual_seed(5)
        return attention(*tensors, is_causal=True, dropout_p=0.3)

    def by_hand(*tensors):
        torch.manual_seed(5)
        factors = reference_factors(draw_seeds(tensors[0]), queries, keys, 0.3)
        return written_out(*tensors, is_causal=True, factors=factors)

    args = qkv(device, queries, keys, batch=2, heads=4, key_heads=2, size=size, grad=True)
    args += (None, random(2, 4, device=device, dtype=torch.float32, grad=True)) if with_sinks else ()
    expect_kernels(check_values(ours, by_hand, args), args)


def test_it_is_unbiased_and_independent(device):
    with kernels_run(device) as names:
        torch.manual_seed(0)
        weights, later = kept_weights(device), kept_weights(device)
        torch.manual_seed(0)
        assert torch.equal(kept_weights(device), weights)
    assert FORWARD in names
    torch.testing.assert_close(weights.unique().cpu(), torch.tensor([0, 4 / 3]), atol=0, rtol=2**-8)
    noise, later_noise = (((each > 0).float() - 0.75) / (0.75 * 0.25) ** 0.5 for each in (weights, later))
    others = [1, later_noise, noise.roll(1, 0), noise.roll(1, 1)]
    others += [noise.roll((down, across), (2, 3)) for down in range(64) for across in range(not down, 64)]
    assert max((noise * other).mean().abs() for other in others) < 5 * (noise.numel() / 2) ** -0.5


@slow
def test_all_or_nothing(device):
    assert not kept_weights(device, 1.0).any() and (kept_weights(device, 0.0) == 1).all()


def spelled_out(q, k, v, dropout_p):
    return F.dropout((q @ k.mT / 8).softmax(-1, dtype=torch.float32).to(q.dtype), dropout_p) @ v


def in_place(q, k, v, dropout_p):
    return F.dropout((q @ k.mT / 8).softmax(-1).clone(), dropout_p, inplace=True) @ v


def called(q, k, v, dropout_p):
    return sdpa(q, k, v, dropout_p=dropout_p)


@slow
@pytest.mark.parametrize("fn", [spelled_out, called, in_place])
def test_the_backend_drops_in_the_kernel(device, fn):
    compiled = judge.compile_fresh(fn, "bufops")
    with kernels_run(device) as names:
        torch.manual_seed(0)
        weights, later = (kept_weights(device, fn=compiled) for _ in range(2))
        torch.manual_seed(0)
        assert torch.equal(kept_weights(device, fn=compiled), weights) and not torch.equal(later, weights)
    assert names == [FORWARD] * 3
    torch.testing.assert_close(weights.unique().cpu(), torch.tensor([0, 4 / 3]), atol=0, rtol=2**-8)
    assert abs(weights.mean() - 1) < 0.01


@pytest.mark.parametrize("fn", [spelled_out, called, in_place])
def test_no_mask_is_drawn_or_saved(fn):
    with kernels_by_definition():
        _, graphs = rewritten(fn, *qkv("cpu", 200, grad=True), 0.1)
    values = [node.meta.get("val") for module in graphs for node in module.graph.nodes if node.users]
    assert not any(torch.is_tensor(each) and each.shape[-2:] == (200, 200) for each in values)


def test_fallback_random_keeps_the_masks_of_eager():
    report, graphs = rewritten(spelled_out, *qkv("cpu", 200), 0.1, fallback_random=True)
    assert "fallback_random" in str(report) and "_fused_attention" not in outline(graphs[0])


@slow
@pytest.mark.parametrize(("fn", "backend"), [(attention, None), (attention, "bufops"), (called, "bufops")])
def test_a_checkpoint_drops_the_same_weights_again(device, fn, backend):
    def dropped(q, k, v):
        return checkpoint(lambda *each: fn(*each, dropout_p=0.5), q, k, v, use_reentrant=False)

    q, k, v = qkv(device, 200, grad=True)
    with kernels_run(device) as names:
        result = (judge.compile_fresh(dropped, backend) if backend else dropped)(q, k, v)
        (gradient,) = torch.autograd.grad(result, v, result)
    expect_kernels(names, (q, k, v))
    # The result is linear in the values, so these agree only under one mask.
    torch.testing.assert_close((gradient.float() * v).sum(), result.float().square().sum(), atol=0, rtol=0.01)


@slow
@pytest.mark.parametrize("fn", [attention, called])
def test_equal_calls_in_one_graph_differ(device, fn):
    def twice(q, k, v, weight):
        return [fn(q, k, v, dropout_p=0.5) * weight for _ in range(2)]

    compiled, args = judge.compile_fresh(twice, "bufops"), (*qkv(device, 200), random(1, device=device, grad=True))
    with kernels_run(device) as names:
        first, second, third, _ = *compiled(*args), *compiled(*args)
    assert FORWARD in names and not torch.equal(first, second) and not torch.equal(first, third)


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, True])
def test_replays_of_a_cuda_graph_differ(compiled):
    fn = torch.compile(called, backend="bufops", options={"bufops.force": True}) if compiled else attention
    kept_weights("cuda", fn=fn)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        weights = kept_weights("cuda", fn=fn)
    graph.replay()
    first = weights.clone()
    graph.replay()
    assert not torch.equal(first, weights)


@pytest.mark.parametrize("softcap", [None, 5.0])
def test_through_aten(softcap):
    weights = kept_weights("cpu", fn=lambda *tensors, **options: attention(*tensors, softcap=softcap, **options))
    assert abs((weights == 0).float().mean() - 0.25) < 0.01 and abs(weights.mean() - 1) < 0.02


def test_errors_name_the_cause():
    q, k, v = qkv("cpu", 8)
    with pytest.raises(RuntimeError, match=r"dropout_p is 1\.5"):
        attention(q, k, v, dropout_p=1.5)
    with pytest.raises(RuntimeError, match="dropout_p under vmap"):
        torch.vmap(lambda each: attention(each, k, v, dropout_p=0.1))(q[None])
