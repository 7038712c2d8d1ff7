"""`_scaled_mm` and its v2 form start regions. The graphs are those that quantized models have."""

import re
from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.fp8 import E4M3, E5M2, dequantized, operand, scales
from support.graphs import outline, rewrites_only, rewritten, specs_of
from support.kernels import kernels_run, random
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.functional import ScalingType

from torch_bufops.epilogue.fp8 import BLOCK, LINE, STRIP, TENSOR, Fp8
from torch_bufops.kernels.fp8.trial import library_call
from torch_bufops.kernels.gemm.config import Config
from torch_bufops.runtime.plan import Plan

BF16 = torch.bfloat16
M, N, K = 256, 512, 384
SHARES = {TENSOR: (1024, 1024), LINE: (1, 1024), STRIP: (1, 128), BLOCK: (128, 128)}
RECIPES = {
    TENSOR: ScalingType.TensorWise.value,
    LINE: ScalingType.RowWise.value,
    STRIP: ScalingType.BlockWise1x128.value,
    BLOCK: ScalingType.BlockWise128x128.value,
}
KINDS = [(TENSOR, TENSOR), (LINE, LINE), (STRIP, BLOCK), (STRIP, STRIP), (BLOCK, STRIP)]


def quantized(lines, kind):
    """An operand and its scales, both with K along the last axis."""
    across, along = SHARES[kind]
    return operand(lines, K), scales(-(-K // along), -(-lines // across)).T


def exact(kinds, a, of_a, w, of_w, bias=0):
    return dequantized(a, of_a, *SHARES[kinds[0]]) @ dequantized(w, of_w, *SHARES[kinds[1]]).T + bias


def v1(kinds, a, of_a, w, of_w, bias=None, **options):
    return torch._scaled_mm(a, w.T, of_a, of_w.T, bias, **{"out_dtype": BF16, **options})


def v2(kinds, a, of_a, w, of_w, bias=None):
    of_a, of_w = (
        F.pad(scale, (0, -scale.shape[1] % 4), value=torch.nan).contiguous().T if kind == BLOCK else scale
        for scale, kind in zip((of_a, of_w), kinds, strict=True)
    )
    sides = ([of_a], [RECIPES[kinds[0]]], [], [of_w.T if kinds[1] == LINE else of_w], [RECIPES[kinds[1]]], [])
    return torch.ops.aten._scaled_mm_v2(a, w.T, *sides, bias, BF16)  # torch 2.11 cannot trace F.scaled_mm


def compiled(fn, **settings):
    torch.compiler.reset()
    return torch.compile(fn, backend="bufops", fullgraph=True, **settings)


def assert_right(got, wanted):
    torch.testing.assert_close(got.cpu().double(), wanted, rtol=2**-6, atol=0.01 * float(wanted.detach().std()))


def check_rewrite(program, matmul, kinds, *tensors, **settings):
    """Returns the rewritten graph, which holds none of PyTorch's FP8 matmuls."""
    with rewrites_only() as graphs:
        fn = compiled(lambda *tensors: program(matmul, kinds, *tensors), options={"bufops.simulate": True}, **settings)
        assert_right(fn(*tensors), program(exact, kinds, *tensors))
    assert "_scaled_mm" not in outline(graphs[0])
    return graphs[0]


def biased_gelu(matmul, kinds, *tensors):
    return F.gelu(matmul(kinds, *tensors))


def gate(matmul, kinds, a, of_a, *weights):
    return F.silu(matmul(kinds, a, of_a, *weights[:2])) * matmul(kinds, a, of_a, *weights[2:])


def packed_gate(matmul, kinds, *tensors):
    first, second = matmul(kinds, *tensors).chunk(2, -1)
    return F.silu(first) * second


def summed(matmul, kinds, a, of_a, *weights):
    return matmul(kinds, a, of_a, *weights[:2]) + matmul(kinds, a, of_a * 2, *weights[2:])


@pytest.mark.parametrize("matmul", [v1, v2])
@pytest.mark.parametrize("kinds", KINDS, ids="-".join)
def test_every_kind_of_scale_starts_a_region(matmul, kinds):
    graph = check_rewrite(biased_gelu, matmul, kinds, *quantized(M, kinds[0]), *quantized(N, kinds[1]), random(N))
    interval = 128 if STRIP in kinds else 256
    assert specs_of(graph).startswith(f"scaled_mm_gelu e4m3 k1 n1 fp8_e4m3_{interval}_{kinds[0]}_{kinds[1]}\n")


@pytest.mark.parametrize("program", [gate, packed_gate])
@pytest.mark.parametrize(("matmul", "kinds"), [(v1, KINDS[1]), (v2, KINDS[2]), (v2, KINDS[4])])
def test_a_gate_is_one_kernel(program, matmul, kinds):
    weights = [each for _ in range(1 + (program is gate)) for each in quantized(N, kinds[1])]
    graph = check_rewrite(program, matmul, kinds, *quantized(M, kinds[0]), *weights)
    assert " k1 n2 " in specs_of(graph) and outline(graph).count("_fused_gemm") == 1


def test_halves_that_cut_a_block_are_no_gate():
    graph = check_rewrite(packed_gate, v1, KINDS[2], *quantized(M, STRIP), *quantized(384, BLOCK))
    assert " k1 n1 " in specs_of(graph)


@pytest.mark.parametrize("kinds", KINDS[1:3], ids="-".join)
def test_products_with_other_scales_share_no_accumulator(kinds):
    tensors = *quantized(M, kinds[0]), *quantized(N, kinds[1]), *quantized(N, kinds[1])
    assert " k2 " not in specs_of(check_rewrite(summed, v1, kinds, *tensors))


def test_dynamic_rows():
    a, of_a = quantized(200, LINE)
    for each in (a, of_a):
        torch._dynamo.mark_dynamic(each, 0)
    assert "_line_line" in specs_of(check_rewrite(biased_gelu, v1, KINDS[1], a, of_a, *quantized(N, LINE)))


@pytest.mark.parametrize(
    ("options", "interval"), [({"use_fast_accum": True}, 0), ({}, 256), ({"out_dtype": torch.float32}, 128)], ids=str
)
def test_accumulation_is_as_the_caller_asks(options, interval):
    tensors = *quantized(M, LINE), *quantized(N, LINE)
    _, (graph,) = rewritten(lambda *tensors: v1(None, *tensors, **options).relu(), *tensors)
    assert f"fp8_e4m3_{interval}_" in specs_of(graph)


def to_fp8(x, dtype=E4M3):
    """By rows, with the steps of torchao's training."""
    largest = torch.finfo(dtype).max
    scale = (largest / x.abs().amax(-1, keepdim=True).double().clamp(min=1e-12)).float()
    return (x.float() * scale).clamp(-largest, largest).to(dtype), scale.reciprocal()


def fp8_matmul(x, w, dtype=E4M3, **options):
    if x.dtype == torch.float64:
        return x @ w.T
    return v1(None, *to_fp8(x.contiguous(), dtype), *to_fp8(w.contiguous()), **options)


class Fp8Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w):
        ctx.save_for_backward(x, w)
        return fp8_matmul(x, w, use_fast_accum=True)

    @staticmethod
    def backward(ctx, gradient):
        x, w = ctx.saved_tensors
        return fp8_matmul(gradient, w.T, E5M2), fp8_matmul(gradient.T, x.T, E5M2)


def mlp(x, gate, up, down):
    return x + Fp8Linear.apply(F.silu(Fp8Linear.apply(x, gate)) * Fp8Linear.apply(x, up), down)


def mlp_tensors(device="cpu", grad=False):
    shapes = (320, 128), (320, 128), (128, 320)
    weights = [random(*shape, device=device, scale=shape[1] ** -0.5, grad=grad) for shape in shapes]
    return [random(128, 128, device=device, grad=grad), *weights]


def assert_within_quantization(got, wanted):
    for one, other in zip(got, wanted, strict=True):
        assert (one.double() - other).norm() < 0.1 * other.norm()


def test_layers_that_each_quantize_their_input_still_make_a_gate(unforced):
    with torch.no_grad():
        _, (graph,) = rewritten(mlp, *mlp_tensors())
    first, second = specs_of(graph).split("\n\n")
    assert first.startswith("scaled_mm_silu_mul_abs_amax e4m3 k1 n2 ")
    assert "row_max" in first, "the gate gathers the maxima for the next layer's scales"
    assert second.startswith("scaled_mm_add ") and " div " not in first + second


@pytest.mark.parametrize(
    ("maximum", "gathered"),
    [
        (lambda x: x.amax(-1, keepdim=True), "row_max"),
        (lambda x: x.amax(0), "column_max"),
        (torch.max, "column_max"),
        (lambda x: x.amax((0, 1), keepdim=True), "column_max"),
    ],
    ids=["rows", "columns", "tensor", "all axes"],
)
def test_maxima_are_gathered_in_the_epilogue(maximum, gathered):
    def normalized(*arguments):
        result = biased_gelu(*arguments)
        return result / maximum(result.abs())

    assert gathered in specs_of(check_rewrite(normalized, v1, KINDS[1], *quantized(200, LINE), *quantized(N, LINE)))


@pytest.mark.slow
def test_a_training_step_runs_our_kernels(device):
    tensors, upstream = mlp_tensors(device, grad=True), random(128, 128, device=device)
    wide = [each.detach().double().requires_grad_() for each in tensors]
    with kernels_run(device) as names:
        result = compiled(mlp)(*tensors)
        got = result, *torch.autograd.grad(result, tensors, upstream)
    assert names and all(name.startswith("bufops_scaled_mm") for name in names)
    assert any("silu" in name for name in names) and any("add" in name for name in names)
    assert_within_quantization(got, (result := mlp(*wide), *torch.autograd.grad(result, wide, upstream.double())))


@pytest.mark.parametrize(
    ("matmul", "kinds"), [(v1, KINDS[1]), pytest.param(v2, KINDS[2], marks=pytest.mark.slow)], ids=["rows", "blocks"]
)
def test_compiled_gate(device, matmul, kinds):
    tensors = *quantized(M, kinds[0]), *quantized(N, kinds[1])
    with kernels_run(device) as names:
        got = compiled(lambda *tensors: packed_gate(matmul, kinds, *tensors))(*(each.to(device) for each in tensors))
    assert names[0].startswith("bufops_scaled_mm_silu_mul")
    assert_right(got, packed_gate(exact, kinds, *tensors))


def normed(matmul, kinds, a, of_a, w, of_w):
    return F.rms_norm(matmul(kinds, a, of_a, w[:256], of_w[: 256 // SHARES[kinds[1]][0]]), (256,), eps=1e-6)


def rotated(matmul, kinds, *tensors):
    first, second = matmul(kinds, *tensors).unflatten(1, (-1, 64)).chunk(2, -1)
    return torch.cat((first * 0.6 - second * 0.8, second * 0.6 + first * 0.8), -1)


def siblings(matmul, kinds, a, of_a, w, of_w):
    parts = (matmul(kinds, a, of_a, *each) for each in zip(w.chunk(2), of_w.chunk(2), strict=True))
    return torch.stack([finish(part) for finish, part in zip((F.relu, F.gelu), parts, strict=True)])


@pytest.mark.slow
@pytest.mark.parametrize(("program", "word"), [(normed, "rsqrt|rms_norm"), (rotated, "cat"), (siblings, "_and_")])
@pytest.mark.parametrize(("matmul", "kinds"), [(partial(v1, use_fast_accum=True), KINDS[1]), (v2, KINDS[2])])
def test_compiled_epilogues(device, program, word, matmul, kinds):
    tensors = *quantized(M, kinds[0]), *quantized(N, kinds[1])
    with kernels_run(device) as names:
        got = compiled(lambda *tensors: program(matmul, kinds, *tensors))(*(each.to(device) for each in tensors))
    assert len(names) == 1 and re.search(word, names[0])
    assert_right(got, program(exact, kinds, *tensors))


@pytest.mark.slow
@pytest.mark.parametrize("fast", [True, False], ids=["fast", "full"])
@pytest.mark.parametrize("is_heavy", [False, True], ids=["light", "too heavy for two passes"])
def test_a_heads_norm_and_interleaved_rope_take_two_passes(device, monkeypatch, fast, is_heavy):
    def layer(matmul, cos, sin, *tensors):
        q = matmul(KINDS[1], *tensors).unflatten(1, (-1, 128))
        q = F.rms_norm(q.float(), (128,), eps=1.0)
        return (q * cos + torch.stack((-q[..., 1::2], q[..., ::2]), -1).flatten(-2) * sin).bfloat16()

    if is_heavy:
        monkeypatch.setattr(Config, "_laps_for", lambda *_: 2)
    tensors = *torch.randn(2, M, 1, 128), *quantized(M, LINE), *quantized(N - 128 * is_heavy, LINE)
    with mock.patch.object(Plan, "run", autospec=True, side_effect=Plan.run) as run:
        got = compiled(partial(layer, partial(v1, use_fast_accum=fast)))(*(each.to(device) for each in tensors))
    assert_right(got, layer(exact, *tensors).double())
    (launch,) = run.call_args.args[0].launches
    assert "stack" in launch.binary.name and launch.config.two_passes != is_heavy


@pytest.mark.slow
def test_an_epilogue_quantizes_with_a_known_scale(device):
    def layer(matmul, *tensors):
        return (matmul(KINDS[1], *tensors).relu().float() * 32).clamp(-448, 448).to(E4M3)

    tensors = *quantized(M, LINE), *quantized(N, LINE)
    with kernels_run(device) as names:
        got = compiled(partial(layer, v1))(*(each.to(device) for each in tensors))
    assert "clamp" in names[0] and got.dtype == E4M3
    torch.testing.assert_close(got.cpu().float(), layer(exact, *tensors).float(), rtol=1 / 8, atol=0.1)


def in_strips(x):
    """As DeepSeek-V3 quantizes an activation: with a scale for each row and 128 columns."""
    strips = x.float().unflatten(1, (-1, 128))
    scale = strips.abs().amax(2, keepdim=True).clamp(min=1e-12) / 448
    return (strips / scale).clamp(-448, 448).to(E4M3).flatten(1), scale.squeeze(2)


@pytest.mark.parametrize("program", [biased_gelu, packed_gate])
def test_an_epilogue_that_quantizes_in_strips_writes_fp8_alone(unforced, program):
    tensors = *quantized(M, STRIP), *quantized(N, BLOCK)
    _, (graph,) = rewritten(lambda *tensors: in_strips(program(v1, KINDS[2], *tensors)), *tensors)
    assert sorted(re.findall(r"^out (\S+)", specs_of(graph), re.MULTILINE)) == ["e4m3[mn]", "f32[gm]"]


@pytest.mark.slow
@pytest.mark.parametrize("program", [biased_gelu, packed_gate])
@pytest.mark.parametrize(("matmul", "kinds"), [(partial(v1, use_fast_accum=True), KINDS[1]), (v1, KINDS[2])])
def test_compiled_epilogue_that_quantizes_in_strips(device, program, matmul, kinds):
    tensors = *quantized(M, kinds[0]), *quantized(N, kinds[1])
    fn = compiled(lambda *tensors: in_strips(program(matmul, kinds, *tensors)))
    with kernels_run(device) as names:
        values, scale = (each.cpu() for each in fn(*(each.to(device) for each in tensors)))
    wanted = program(exact, kinds, *tensors)
    assert len(names) == 1 and "clamp" in names[0] and "div" in names[0]
    torch.testing.assert_close(scale, in_strips(wanted)[1], rtol=0.02, atol=0)
    assert (dequantized(values, scale, 1, 128) - wanted).norm() < 0.03 * wanted.norm()


@pytest.mark.parametrize("kinds", KINDS, ids="-".join)
def test_pytorch_accepts_the_baselines_scales(kinds):
    with FakeTensorMode():
        a, b = (torch.empty(lines, 512, dtype=E4M3, device="cuda") for lines in (M, N - 8))
        assert library_call(Fp8(E4M3, 128, *kinds), a, b.T)().shape == (M, N)


@pytest.mark.gpu
@pytest.mark.parametrize("kinds", KINDS, ids="-".join)
def test_the_baseline_runs(kinds):
    a, b = (operand(lines, 512).cuda() for lines in (M, N))
    assert_right(library_call(Fp8(E4M3, 128, *kinds), a, b.T)(), (a.double() @ b.double().T).cpu())
