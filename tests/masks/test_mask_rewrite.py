"""The edits: spellings of the call, its surroundings, grouped queries, layouts, and masks that must stay."""

import pytest
import torch
from mask_harness import Rewriting, assert_same, positions, qkv, result_and_gradients, rewritten, sdpa
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import aot_eager
from torch._functorch._aot_autograd.autograd_cache import check_node_safe
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

from torch_bufops.backend.passes.masks import CAUSAL, MaskChange, calls, patterns
from torch_bufops.backend.passes.masks.calls import Kernel, is_misaligned


def causal(q, k):
    i, j = positions(q, k)
    return j <= i


def repeat(x, groups=2):
    batch, heads, length, size = x.shape
    return x[:, :, None].expand(batch, heads, groups, length, size).reshape(batch, heads * groups, length, size)


def padding():
    return torch.arange(6) < torch.tensor([[6], [4]])


def pretend_kernels(monkeypatch, choose):
    """Stand in for the dispatch of a CUDA device."""
    monkeypatch.setattr(calls, "kernel_for", lambda rewrite, call: choose(call))


def cudnn_unless_mask_is_strided(call):
    return Kernel.CUDNN if call["attn_mask"] is None or call["attn_mask"].strides[-1] == 1 else Kernel.MATH


SPELLINGS = {
    "positional": lambda q, k, v: sdpa(q, k, v, causal(q, k), 0.0, False, scale=0.2),
    "keywords": lambda q, k, v: sdpa(value=v, attn_mask=causal(q, k), key=k, query=q),
    "aten": lambda q, k, v: torch.ops.aten.scaled_dot_product_attention.default(q, k, v, causal(q, k)),
    "dropout": lambda q, k, v: sdpa(q, k, v, causal(q, k), dropout_p=0.3),
    "three dimensions": lambda q, k, v: sdpa(q[0], k[0], v[0], causal(q, k)),
    "grouped already": lambda q, k, v: sdpa(q, k[:, :2], v[:, :2], causal(q, k), enable_gqa=True),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_spelling(name):
    assert rewritten(SPELLINGS[name], *qkv(), aot=True).decision.change is MaskChange.CAUSAL


def test_call_without_a_mask_is_reported_and_untouched():
    decision = rewritten(lambda q, k, v: sdpa(q, k, v, is_causal=True), *qkv()).decision
    assert (decision.changed, decision.reason, str(decision)) == (False, None, "unchanged")


@pytest.mark.parametrize("scale", [-0.2, 0.0])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_scale_that_is_not_positive_keeps_its_mask(scale, dynamic):
    def function(q, k, v, scale):
        return sdpa(q, k, v, causal(q, k), scale=scale)

    backend = Rewriting(aot_eager)
    compiled = backend.compile(function, dynamic=dynamic)
    for each in (0.2, scale):
        assert_same(compiled, function, [*qkv(), each])
    assert backend.decisions[0].change is MaskChange.CAUSAL and "scale" in backend.decisions[-1].reason


def test_gradients_of_keys_that_are_no_longer_repeated_keep_their_strides():
    def function(q, k, v):
        return sdpa(q, repeat(k), repeat(v), causal(q, k))

    args, backend = qkv(key_heads=2), Rewriting(aot_eager)
    got, expected = (result_and_gradients(each, args) for each in (backend.compile(function), function))
    torch.testing.assert_close(got, expected, check_stride=True)
    assert backend.decision.grouped_queries


def test_learned_bias_stays():
    bias = torch.zeros(6, 6, requires_grad=True)
    assert "gradient" in rewritten(lambda q, k, v, bias: sdpa(q, k, v, bias), *qkv(), bias).decision.reason


def test_autocast_inside_and_outside_the_graph():
    def function(q, k, v):
        return sdpa(q, repeat(k), repeat(v), torch.where(causal(q, k), 0.0, torch.finfo(torch.float32).min))

    def inside(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            return function(q, k, v)

    decisions = rewritten(inside, *qkv(key_heads=2), aot=True, tolerance=3e-2).decisions
    with torch.autocast("cpu", torch.bfloat16):
        decisions += rewritten(function, *qkv(key_heads=2), tolerance=3e-2).decisions
    assert [(d.change, d.grouped_queries) for d in decisions] == [(MaskChange.CAUSAL, True)] * 2


def test_inference_mode():
    def function(q, k, v):
        return sdpa(q, repeat(k), repeat(v), causal(q, k))

    with torch.inference_mode():
        decision = rewritten(function, *qkv(key_heads=2, grad=False)).decision
    assert decision.change is MaskChange.CAUSAL and decision.grouped_queries


def test_checkpoints_see_the_mask_built_outside():
    def layer(q, k, v, mask):
        return sdpa(q, repeat(k), repeat(v), mask).sin()

    def function(q, k, v):
        mask = causal(q, k)
        q = checkpoint(layer, q, k, v, mask, use_reentrant=False)
        return checkpoint(layer, q, k, v, mask.T, use_reentrant=False)

    backend = rewritten(function, *qkv(key_heads=2), aot=True)
    assert [(d.window == CAUSAL, d.grouped_queries) for d in backend.decisions] == [(True, True), (False, True)]


def test_control_flow_is_reported():
    def function(q, k, v):
        return torch.cond(q.sum() > 0, lambda q: sdpa(q, k, v, causal(q, k)).contiguous(), torch.sin, (q,))

    args = [tensor.contiguous() for tensor in qkv(grad=False)]
    assert "subgraph" in rewritten(function, *args).decision.reason


def test_dead_masks_and_copies_vanish_and_the_graph_is_cacheable():
    def function(q, k, v, padding):
        mask = padding[:, None, None].expand(-1, 1, 6, -1)
        return sdpa(sdpa(q, repeat(k), repeat(v), causal(q, k)), repeat(k), repeat(v), mask)

    ops = set()

    def record(module, inputs):
        ops.update(str(node.target) for node in module.graph.nodes)
        return module.forward

    backend = Rewriting(aot_autograd(fw_compiler=record))
    assert_same(backend.compile(function), function, [*qkv(key_heads=2, grad=False), padding()])
    assert any("attention" in op for op in ops)
    assert not any("arange" in op or "_unsafe_view" in op for op in ops)
    for node in backend.graphs[0].graph.nodes:
        check_node_safe(node)


def test_one_mask_is_proven_once(monkeypatch):
    def function(q, k, v):
        mask = causal(q, k)
        for _ in range(5):
            q = sdpa(q, k, v, mask)
        return q

    proofs, find_pattern = [], patterns.find_pattern
    monkeypatch.setattr(patterns, "find_pattern", lambda *args: proofs.append(args) or find_pattern(*args))
    assert [d.window for d in rewritten(function, *qkv()).decisions] == [CAUSAL] * 5
    assert len(proofs) == 1


# Grouped queries


def source_written_after_copy(x):
    x = x * 1
    copy = repeat(x)
    x[:, 0].mul_(2)
    return copy


def copy_written(x):
    copy = repeat(x)
    copy[:, 1].mul_(2)
    return copy


def source_written_before_copy(x):
    x = x * 1
    x[:, 0].mul_(2)
    return repeat(x)


def copied_without_gradient(x):
    with torch.no_grad():
        return repeat(x)


REPEATS = {
    "expand": (repeat, True),
    "repeat_interleave": (lambda x: x.repeat_interleave(2, dim=1), True),
    "stack": (lambda x: torch.stack([x, x], 2).flatten(1, 2), True),
    "one head": (lambda x: x[:, :1].expand(-1, 4, -1, -1), True),
    "source written before copy": (source_written_before_copy, True),
    "tiled": (lambda x: x.repeat(1, 2, 1, 1), False),
    "flipped": (lambda x: repeat(x).flip(2), False),
    "scaled": (lambda x: repeat(x) * 2, False),
    "rounded": (lambda x: repeat(x).half().float(), False),
    "detached": (lambda x: repeat(x).detach(), False),
    "copied without gradient": (copied_without_gradient, False),
    "source written after copy": (source_written_after_copy, True),
    "copy written": (copy_written, False),
}


@pytest.mark.parametrize("name", REPEATS)
def test_repeated_keys_and_values(name):
    widen, dropped = REPEATS[name]
    backend = rewritten(lambda q, k, v: sdpa(q, widen(k), widen(v), is_causal=True), *qkv(key_heads=2))
    assert backend.decision.grouped_queries == backend.calls[0].enable_gqa == dropped


def test_backward_reads_the_source_as_it_was_before_a_later_write():
    def function(q, k, v):
        k = k * 1
        result = sdpa(q, repeat(k), repeat(v))
        k.zero_()
        return result

    assert rewritten(function, *qkv(key_heads=2), aot=True).decision.grouped_queries


def test_repeats_with_dynamic_heads():
    function, backend = lambda q, k, v: sdpa(q, repeat(k), repeat(v), causal(q, k)), Rewriting()
    compiled = backend.compile(function, dynamic=True)
    for length, key_heads in ((7, 3), (9, 5)):
        assert_same(compiled, function, qkv(length, heads=2 * key_heads, key_heads=key_heads))
    assert backend.decision.grouped_queries


def test_copies_stay_where_only_they_reach_a_fused_kernel(monkeypatch):
    pretend_kernels(monkeypatch, lambda call: Kernel.MATH if call["enable_gqa"] else Kernel.EFFICIENT)
    decision = rewritten(lambda q, k, v: sdpa(q, repeat(k), repeat(v), causal(q, k)), *qkv(key_heads=2)).decision
    assert decision.change is MaskChange.CAUSAL and not decision.grouped_queries
    assert "float32" in decision.reason


def test_sdpa_kernel_in_the_graph_is_respected():
    def function(q, k, v):
        with sdpa_kernel(SDPBackend.MATH):
            q = sdpa(q, repeat(k), repeat(v), causal(q, k))
        return sdpa(q, repeat(k), repeat(v), causal(q, k))

    assert [d.grouped_queries for d in rewritten(function, *qkv(key_heads=2)).decisions] == [False, True]


# The result's layout


def scaled_in_place(result):
    result.mul_(2)
    return result


@pytest.mark.parametrize("use", [lambda y: y, lambda y: y.view(8, -1), lambda y: y.transpose(1, 2), scaled_in_place])
def test_result_keeps_its_layout_when_the_kernel_changes(use):
    def function(q, k, v):
        # Columns of a transposed tensor send the call to the unfused path; the keys before them do not.
        wide = k.transpose(2, 3).repeat_interleave(2, 1).transpose(2, 3)
        return use(sdpa(q, wide, repeat(v), causal(q, k)))

    assert rewritten(function, *qkv(key_heads=2), aot=True).decision.grouped_queries


# Masks that stay


def test_padding_mask_is_cut_to_one_row_once():
    def function(q, k, v, padding):
        i, j = positions(q, k)
        mask = (i >= 0) & padding[torch.arange(2)[:, None, None, None], j]
        return sdpa(sdpa(q, k, v, mask), k, v, mask)

    backend = rewritten(function, *qkv(), padding(), aot=True)
    first, second = (call.attn_mask for call in backend.calls)
    assert first is second and first.example.shape == (2, 1, 1, 6)


def test_shared_row_is_rebuilt_after_a_write():
    def function(q, k, v, padding):
        mask = padding[:, None, None].repeat(1, 1, 6, 1)
        q = sdpa(q, k, v, mask)
        mask &= torch.arange(6) != 1
        return sdpa(q, k, v, mask)

    assert [d.change for d in rewritten(function, *qkv(), padding()).decisions] == [MaskChange.ONE_ROW] * 2


def test_rows_that_may_not_exist_are_not_cut():
    def function(q, k, v, padding, count):
        count = count.item()
        torch._check(count >= 0)
        torch._check(count <= 6)
        return sdpa(q.narrow(2, 0, count), k, v, padding[:, None, None].expand(-1, 1, count, -1)).sum(2)

    assert not rewritten(function, *qkv(grad=False), padding(), torch.tensor(4)).decision.changed


def test_rows_that_differ_are_kept():
    def function(q, k, v, padding):
        return sdpa(q, k, v, padding[:, None, None] & padding[:, None, :, None])

    assert not rewritten(function, *qkv(), padding()).decision.changed


def test_strided_mask_is_made_contiguous_and_empty_rows_stay_zero(monkeypatch):
    def function(q, k, v, padding):
        return sdpa(q, k, v, padding[:, None, :, None].expand(-1, -1, -1, 6)).transpose(1, 2)

    pretend_kernels(monkeypatch, cudnn_unless_mask_is_strided)
    backend = rewritten(function, *qkv(), padding(), aot=True)
    assert backend.decision.change is MaskChange.DENSE
    assert backend.calls[0].attn_mask.example.is_contiguous()


@pytest.mark.parametrize(
    ("use", "grad", "rerouted"),
    [
        (lambda y: torch.cat([torch.ones(2, 4, 6, 3), y], -1), True, False),
        (lambda y: torch.nn.functional.pad(y.transpose(1, 2) + 1, (3, 0)), True, False),
        (lambda y: torch.cat([torch.ones(2, 4, 6, 3), y], -1), False, True),
        (lambda y: torch.cat([torch.ones(2, 4, 6, 3), y @ torch.eye(8)], -1), True, True),
    ],
)
def test_cudnn_is_never_newly_given_a_sliced_gradient(monkeypatch, use, grad, rerouted):
    def function(q, k, v):
        return use(sdpa(q, k, v, torch.ones(6, 1, dtype=torch.bool).expand(6, 6)))

    pretend_kernels(monkeypatch, cudnn_unless_mask_is_strided)
    decision = rewritten(function, *qkv(grad=grad)).decision
    assert decision.changed == rerouted
    assert rerouted or "misaligned gradient" in decision.reason


def test_misalignment():
    wide = torch.zeros(2, 4, 6, 24, dtype=torch.float16)
    assert not is_misaligned(wide[..., 8:16])
    assert is_misaligned(wide[..., 3:11])
    assert is_misaligned(wide[..., :20].contiguous()[..., :8])
