"""Compiled results and gradients meet the numerics rule, on our kernels."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import judge, kernels
from support.kernels import check_fused, kernels_run

from torch_bufops.runtime import launch, tuning


@pytest.fixture
def random(device):
    return partial(kernels.random, device=device)


def test_users_own_activation_forward_and_backward(random):
    def mlp(x, up, bias, down):
        y = F.linear(x, up, bias)
        return x + F.linear(torch.where(y > 0, y, y.sin() * 0.5) * torch.sigmoid(y / 3), down)

    args = random(2, 40, 48, grad=True), random(96, 48, scale=0.2, grad=True), random(96), random(48, 96, grad=True)
    names = check_fused(mlp, args)
    assert any(name.startswith("bufops_addmm") and "sin" in name for name in names)
    assert any("cos" in name for name in names), "the derivative was not fused"


def test_gate_of_two_matmuls_in_fp16(random):
    def swiglu(x, gate, up, down):
        return F.linear(F.silu(F.linear(x, gate)) * F.linear(x, up), down)

    shapes = (80, 48), (72, 48), (72, 48), (48, 72)
    names = check_fused(swiglu, [random(*shape, scale=0.3, dtype=torch.float16, grad=True) for shape in shapes])
    assert "bufops_mm_silu_mul" in names and any("silu_backward" in name for name in names)


def test_packed_gate_with_bias(random):
    def geglu(x, w, bias, down):
        gate, up = F.linear(x, w, bias).chunk(2, -1)
        return F.linear(F.gelu(gate, approximate="tanh") * up, down)

    args = random(80, 48, grad=True), random(144, 48, scale=0.2, grad=True), random(144), random(48, 72)
    names = check_fused(geglu, args)
    assert "bufops_addmm_gelu_mul" in names and any("gelu_backward_cat" in name for name in names)


def test_side_inputs_of_every_shape_and_several_outputs(random):
    def tail(x, w, per_row, per_batch, per_position, per_head, scalar, mask):
        y = F.linear(x, w) * per_row + per_batch
        heads = (y + per_position).view(3, 20, 4, 16).transpose(1, 2) * per_head
        return y.masked_fill(mask, -torch.inf), heads * scalar, y.float() * 2, y > per_row

    sides = random(3, 20, 1), random(3, 1, 64), random(20, 64), random(4, 1, 1), random(), random(3, 20, 64) > 0
    # Small integers keep the comparison exact, whatever the order of rounding.
    x, w = random(3, 20, 32).round(), random(64, 32, scale=0.5).round()
    (name,) = check_fused(tail, (x, w, *(each.round() if each.is_floating_point() else each for each in sides)))
    assert name.startswith("bufops_mm_mul_add")


def test_batched_matmuls_with_a_shared_operand_and_a_transposed_addend(random):
    def scores(addend, q, k, other):
        return other.mT + torch.baddbmm(addend, q, k.expand(3, -1, -1).mT, alpha=0.25, beta=2).tanh()

    args = random(3, 1, 40), random(3, 50, 16), random(1, 40, 16), random(3, 40, 50)
    assert check_fused(scores, args) == ["bufops_baddbmm_tanh_add"]


def test_misaligned_and_odd_sized_operands(random):
    def dense(x, w, bias):
        return F.linear(x[:, 1:], w, bias[3:]).relu()

    assert check_fused(dense, (random(37, 36), random(51, 35), random(54))) == ["bufops_addmm_relu"]


def test_explicit_cast_still_rounds(random):
    def rounding_error(x, w):
        y = (x @ w).float() / 3
        return y - y.half().abs().float().copysign(y)

    x, w = random(40, 32).round(), random(32, 40).round()
    with kernels_run(x.device) as names:
        got = judge.compile_fresh(rounding_error, "bufops")(x, w)
    torch.testing.assert_close(got, rounding_error(x, w), rtol=0, atol=1e-5)
    assert len(names) == 1 and got.abs().max() > 1e-4


def test_autocast(random):
    def block(x, gate, up, bias):
        return x + F.gelu(F.linear(x, gate, bias)) * F.linear(x, up)

    args = [random(*shape, dtype=torch.float32, scale=0.3) for shape in ((40, 48), (48, 48), (48, 48), (48,))]
    (name,) = check_fused(block, args, autocast=torch.bfloat16)
    assert "gelu" in name and "mul_add" in name


def test_dynamic_sizes_need_no_new_graph_and_few_kernels(random):
    def block(x, w, per_batch):
        return (F.linear(x, w) + per_batch).tanh()

    w = random(64, 32, scale=0.2)
    calls = [
        (random(batch, length, 32), w, random(batch, 1, 64)) for batch, length in ((2, 5), (3, 17), (7, 70), (4, 9))
    ]
    before = launch._compile.cache_info().currsize
    with torch._dynamo.config.patch(error_on_recompile=True):
        assert check_fused(block, *calls, dynamic=True) == ["bufops_mm_add_tanh"]
    assert launch._compile.cache_info().currsize - before <= 3


def test_region_is_cut_when_no_kernel_fits(random, monkeypatch):
    choose = tuning.choose

    def small_programs_only(template):
        if len(template.problem.spec.program) > 4:
            raise tuning.TooLarge("too large")
        return choose(template)

    monkeypatch.setattr(tuning, "choose", small_programs_only)
    with torch._inductor.config.patch(fx_graph_cache=False):
        names = check_fused(lambda x, w: (x @ w).tanh().exp().sin().abs(), (random(40, 32), random(32, 40)))
    assert names == ["bufops_mm_tanh_exp"]


def test_checkpointing(random):
    def block(x, up, down):
        return torch.utils.checkpoint.checkpoint(lambda x: F.gelu(x @ up) @ down, x, use_reentrant=False)

    args = random(80, 48, grad=True), random(48, 96, scale=0.2, grad=True), random(96, 48, grad=True)
    assert "bufops_mm_gelu" in check_fused(block, args)
