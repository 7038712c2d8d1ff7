"""The FP8 main loops below the backend: compiled for sm_90, simulated, and run where there is a GPU."""

import pytest
import torch
from support.fp8 import E4M3, E5M2, dequantized, operand, scales

from torch_bufops.epilogue.builder import Builder
from torch_bufops.epilogue.fp8 import BLOCK, LINE, STRIP, Fp8
from torch_bufops.epilogue.text import parse, to_text
from torch_bufops.kernels.fp8.config import PROMOTING_TILINGS
from torch_bufops.kernels.fp8.factors import leading_factors
from torch_bufops.kernels.gemm.cost_model import tilings_for
from torch_bufops.kernels.gemm.plan import configure, fused_plan
from torch_bufops.kernels.gemm.problem import Problem
from torch_bufops.kernels.gemm.trial import agrees
from torch_bufops.runtime import launch
from torch_bufops.runtime.views import View, ceil_div

BF16, F32 = torch.bfloat16, torch.float32
FAST, FULL = Fp8(E4M3, 0, LINE, LINE), Fp8(E4M3, 256, LINE, LINE)
FAST_TILINGS = tilings_for(0, False, FAST)
TALL, WIDE, SQUARE, NARROW, TWO_PANELS = PROMOTING_TILINGS
PINGPONG, COOPERATIVE = FAST_TILINGS[0], FAST_TILINGS[4]


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def named(value):
    return f"{value.interval}-{value.a_scales}-{value.b_scales}" if isinstance(value, Fp8) else str(value)


def case(fp8, m, n, k, a_dtype=E4M3, gated=False, out=BF16):
    """A spec with a bias, its tensors, and the exact result."""
    build, count = Builder(), 1 + gated
    matrices = [operand(m, k, a_dtype), *(operand(n, k, fp8.b_dtype) for _ in range(count))]
    lines = [128 if kind == BLOCK else 1 for kind in (fp8.a_scales, *[fp8.b_scales] * count)]
    depth = fp8.interval if fp8.has_blocks else k
    factors = [scales(ceil_div(len(x), each), ceil_div(k, depth)) for x, each in zip(matrices, lines, strict=True)]
    a, *weights = (dequantized(*each, depth) for each in zip(matrices, factors, lines, strict=True))
    bias, products = torch.randn(n).bfloat16(), [a @ each.T for each in weights]
    exact = (products[0] - 2 * products[1] if gated else products[0]) + bias

    addend, sums = build.input(BF16, "n"), [build.accumulator(j) for j in range(count)]
    if fp8.has_blocks:
        rest = [factors[0], *(each.T for each in factors[1:])]
    else:
        rest, of_rows = [each[:, 0] for each in factors], build.input(F32, "m")
        sums = [build("mul", build("mul", each, of_rows), build.input(F32, "n")) for each in sums]
    total = build("sub", sums[0], build("mul", sums[1], 2)) if gated else sums[0]
    spec = build.finish("test", a_dtype, [(out, "mn", [build("add", total, addend)])], count, fp8=fp8)
    return spec, [matrices[0], *(each.T for each in matrices[1:]), bias, *rest], exact


def run(spec, inputs, device, tiling, slices=1):
    result = torch.full((len(inputs[0]), inputs[1].shape[1]), torch.nan, dtype=spec.outputs[0].dtype)
    tensors = [each.to(device) for each in (*inputs, result)]
    problem = Problem(spec, tuple(View.of(*each) for each in enumerate(tensors)), tensors[0].device)
    plan = fused_plan(problem, configure(problem, tiling), slices)
    plan.run(launch.new_route(), tensors)
    return problem, plan, tensors[-1].cpu()


def error(got, exact):
    return float((got.double() - exact).norm() / exact.norm())


def assert_right(got, exact):
    torch.testing.assert_close(got.double(), exact, rtol=2**-7, atol=0.01 * float(exact.std()))
    assert error(got, exact) < 1.5 * error(exact.bfloat16(), exact)


@pytest.mark.parametrize(
    ("fp8", "tiling"),
    [
        (FAST, COOPERATIVE),
        (FULL, WIDE),
        (Fp8(E4M3, 128, STRIP, BLOCK), TALL),
        *(slow(FAST, each) for each in FAST_TILINGS if each != COOPERATIVE),
        *(slow(FULL, each) for each in PROMOTING_TILINGS if each != WIDE),
        *(slow(Fp8(E4M3, 256, STRIP, BLOCK), each) for each in PROMOTING_TILINGS),
        slow(Fp8(E4M3, 128, STRIP, STRIP), SQUARE),
        slow(Fp8(E4M3, 128, BLOCK, STRIP), TWO_PANELS),
        slow(Fp8(E4M3, 128, BLOCK, BLOCK), WIDE),
    ],
    ids=named,
)
def test_scales_and_tiling(device, fp8, tiling):
    # Ragged in all three sizes, with an odd number of steps, and more tiles than simulated blocks.
    spec, inputs, exact = case(fp8, 328, 264, 592)
    assert parse(to_text(spec)) == spec
    _, plan, got = run(spec, inputs, device, tiling)
    assert_right(got, exact)
    (only,) = plan.launches
    assert plan.fits and not plan.stages
    assert "k32.f32.e4m3.e4m3" in only.binary.text("ptx")
    assert "Performance Loss" not in only.binary.assembler_log, "ptxas serialized the MMAs"
    assert launch.encode(only), "the launcher's parameter list is checked against the kernel's"


@pytest.mark.parametrize(("a_dtype", "b_dtype"), [slow(E5M2, E4M3), slow(E4M3, E5M2), slow(E5M2, E5M2)], ids=str)
def test_formats(device, a_dtype, b_dtype):
    spec, inputs, exact = case(FULL._replace(b_dtype=b_dtype), 72, 136, 272, a_dtype)
    assert_right(run(spec, inputs, device, SQUARE)[2], exact)


@pytest.mark.parametrize(
    ("fp8", "tiling"), [(Fp8(E4M3, 256, STRIP, BLOCK), WIDE), slow(FAST, PINGPONG), slow(FULL, TALL)], ids=named
)
def test_gate_with_split_k_passes_the_tuners_check(device, fp8, tiling):
    spec, inputs, exact = case(fp8, 72, 120, 1168, gated=True)
    problem, plan, got = run(spec, inputs, device, tiling, slices=4)
    assert plan.launches[0].arguments[0].schedule.sliced_tiles and plan.fits
    assert_right(got, exact)
    assert agrees([problem], plan)


@pytest.mark.slow
def test_operands_that_the_tensor_cores_cannot_read_are_copied(device):
    spec, (a, b, *rest), exact = case(FULL, 72, 136, 203)
    _, plan, got = run(spec, [a.T.contiguous().T, b.contiguous(), *rest], device, SQUARE)
    assert len(plan.stages) == 2
    assert_right(got, exact)


@pytest.mark.slow
def test_fast_accumulation_loses_the_bits_that_promotion_keeps(device):
    errors = {}
    for interval, tiling in ((0, PINGPONG), (128, SQUARE), (256, SQUARE)):
        torch.manual_seed(0)
        spec, inputs, exact = case(FULL._replace(interval=interval), 64, 64, 4096, out=F32)
        errors[interval] = error(run(spec, inputs, device, tiling)[2], exact)
    assert 2**-16 < errors[128] < errors[256] < errors[0] / 3 < 2**-9
    assert errors[256] < error(exact.bfloat16(), exact) / 4


@pytest.mark.gpu
@pytest.mark.parametrize(("interval", "tiling"), [(0, PINGPONG), (128, SQUARE)], ids=str)
def test_the_simulator_sums_as_the_gpu_does(interval, tiling):
    build = Builder()
    spec = build.finish("test", E4M3, [(F32, "mn", [build.accumulator()])], fp8=Fp8(E4M3, interval))
    inputs = [operand(64, 1024), operand(64, 1024).T]
    simulated, real = (run(spec, inputs, device, tiling)[2] for device in ("cpu", "cuda"))
    assert torch.equal(simulated, real), (
        f"{(simulated != real).float().mean():.1%} differ, by {error(simulated, real):.1e}"
    )


@pytest.mark.parametrize(
    ("program", "factors"),
    [
        (lambda op, x, m, n, one: op("exp", op("mul", op("mul", x, m), n)), ((0, 1),)),
        (lambda op, x, m, n, one: op("mul", op("mul", m, n), op("mul", x, one)), ((2, 0, 1),)),
        (lambda op, x, m, n, one: op("mul", op("exp", op("mul", x, m)), n), ((0,),)),
        (lambda op, x, m, n, one: op("add", op("mul", op("mul", x, m), n), n), ()),
        (lambda op, x, m, n, one: op("add", op("mul", x, m), x), ()),
    ],
    ids=["scales", "an outer product", "after a function", "a scale with another use", "sums with another use"],
)
def test_the_main_loop_applies_only_what_multiplies_the_sums_first(program, factors):
    build = Builder()
    result = program(build, build.accumulator(), *(build.input(F32, axes) for axes in ("m", "n", "")))
    assert leading_factors(build.finish("test", E4M3, [(BF16, "mn", [result])], fp8=FAST)) == factors
