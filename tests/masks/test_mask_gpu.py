"""The rewrite against the dispatch and the kernels of a real CUDA device."""

import pytest
import torch
from mask_harness import Rewriting, assert_same, positions, qkv, sdpa
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from torch_bufops.backend.passes.masks import MaskChange

pytestmark = pytest.mark.gpu

LENGTH = 200


def all_true(i, j, padding):
    return (i >= 0).expand(2, 1, -1, j.shape[0])


# The mask, the change to it, and the operands' type and number of key heads.
CASES = {
    "all true": (all_true, MaskChange.DROPPED, torch.bfloat16, 4),
    "causal, grouped": (lambda i, j, p: j <= i, MaskChange.CAUSAL, torch.bfloat16, 2),
    "causal, grouped, float32": (lambda i, j, p: j <= i, MaskChange.CAUSAL, torch.float32, 2),
    "padded keys": (lambda i, j, p: (i >= 0) & p[:, None, None], MaskChange.ONE_ROW, torch.bfloat16, 4),
    "padded, grouped": (lambda i, j, p: (j <= i) & p[:, None, None], MaskChange.NONE, torch.bfloat16, 2),
    "padded queries": (
        lambda i, j, p: p[:, None, :, None].expand(-1, -1, -1, LENGTH),
        MaskChange.DENSE,
        torch.bfloat16,
        4,
    ),
}


def compile_and_compare(function, args):
    ops = set()

    def record(module, inputs):
        ops.update(str(node.target) for node in module.graph.nodes)
        return make_boxed_func(module.forward)

    backend = Rewriting(aot_autograd(fw_compiler=record))
    assert_same(backend.compile(function), function, args, tolerance=4e-2)
    return backend.decision, ops


@pytest.mark.parametrize("name", CASES)
def test_a_fused_kernel_serves_the_rewritten_call(name):
    make_mask, change, dtype, key_heads = CASES[name]

    def function(q, k, v, padding):
        if key_heads < 4:
            k, v = (x.repeat_interleave(4 // key_heads, dim=1) for x in (k, v))
        return sdpa(q, k, v, make_mask(*positions(q, k), padding))

    padding = (torch.arange(LENGTH) < torch.tensor([[LENGTH], [120]])).cuda()
    args = [*qkv(LENGTH, key_heads=key_heads, size=64, device="cuda", dtype=dtype), padding]
    decision, ops = compile_and_compare(function, args)
    assert decision.change is change, decision
    assert any("_scaled_dot_product" in op for op in ops), decision
    if change is MaskChange.CAUSAL and dtype is torch.bfloat16:
        assert decision.grouped_queries, decision


def test_sliced_gradient_does_not_reach_cudnn():
    def function(q, k, v):
        result = sdpa(q, k, v, all_true(*positions(q, k), None))
        return torch.cat([torch.ones_like(result[..., :3]), result], -1)

    _, ops = compile_and_compare(function, qkv(LENGTH, size=64, device="cuda", dtype=torch.float16))
    assert not any("cudnn" in op for op in ops)
