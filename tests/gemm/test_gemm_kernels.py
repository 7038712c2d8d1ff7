"""Every tiling and operand layout, below the backend: compiled for sm_90, simulated, and run where there is a GPU."""

import re
import subprocess

import pytest
import torch
import triton
from support.kernels import random

from torch_bufops.epilogue.builder import Builder
from torch_bufops.epilogue.evaluate import evaluate
from torch_bufops.kernels.gemm.config import Tiling
from torch_bufops.kernels.gemm.cost_model import TILINGS
from torch_bufops.kernels.gemm.plan import configure, fused_plan, library_plan
from torch_bufops.kernels.gemm.problem import Problem
from torch_bufops.kernels.gemm.trial import agrees, is_right
from torch_bufops.kernels.hopper import INSTRUCTION_BYTES, INSTRUCTION_CACHE_BYTES
from torch_bufops.runtime import launch
from torch_bufops.runtime.views import View

BF16 = torch.bfloat16
LAYOUTS = ("NT", "NN", "TN", "TT")
PINGPONG, COOPERATIVE = Tiling(128, 128, 64, pingpong=True), Tiling(128, 256, 64, pingpong=False)
TWO_PANELS, UNEVEN = Tiling(192, 128, 64, pingpong=False, panels=2), Tiling(320, 128, 64, pingpong=False)
SMALL = Tiling(64, 64, 128, pingpong=True)
CASES = [(tiling, layout) for tiling in (PINGPONG, COOPERATIVE) for layout in LAYOUTS]
CASES += [(each, LAYOUTS[i % 4]) for i, each in enumerate(TILINGS) if each not in (PINGPONG, COOPERATIVE)]


def bias_and_residual(axes="mn", k_segments=1):
    build = Builder()
    total = build("add", build("add", build.accumulator(), build.input(BF16, "n")), build.input(BF16, axes))
    return build.finish("test", BF16, [(BF16, axes, [total])], k_segments=k_segments)


def operands(layout, m, n, k, batch=()):
    a = random(*batch, m, k) if layout[0] == "N" else random(*batch, k, m).mT
    b = random(*batch, k, n, scale=k**-0.5) if layout[1] == "N" else random(*batch, n, k, scale=k**-0.5).mT
    return [a, b]


def problem_of(spec, tensors):
    return Problem(spec, tuple(View.of(i, tensor) for i, tensor in enumerate(tensors)), tensors[0].device)


def run(spec, inputs, device, tiling, slices=1):
    """The plan, and the outputs that it wrote over NaN."""
    a, columns = inputs[0], inputs[spec.k_segments].shape[-1]
    shapes = [(*a.shape[:-1], columns * len(each.values)) for each in spec.outputs]
    outputs = [torch.full(shape, torch.nan, dtype=each.dtype) for shape, each in zip(shapes, spec.outputs, strict=True)]
    tensors = [tensor.to(device) for tensor in inputs + outputs]
    problem = problem_of(spec, tensors)
    plan = fused_plan(problem, configure(problem, tiling), slices) if tiling else library_plan(problem)
    plan.run(launch.new_route(), tensors)
    return plan, [tensor.cpu() for tensor in tensors[len(inputs) :]]


def code_bytes(binary, folder):
    (folder / "kernel.cubin").write_bytes(binary.cubin)
    listing = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", folder / "kernel.cubin"], text=True)
    return INSTRUCTION_BYTES * len(re.findall(r"^\s+/\*[0-9a-f]+\*/", listing, re.MULTILINE))


def assert_rounded_from(got, exact):
    torch.testing.assert_close(got.double(), exact.double(), rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize(("tiling", "layout"), CASES, ids=str)
def test_tiling_and_layout(device, tiling, layout):
    # Ragged in all three sizes, with more K steps than stages and several tiles for each simulated block.
    m, n, k = 456, 328, 1096
    a, b, bias, residual = inputs = [*operands(layout, m, n, k), random(n), random(m, n)]
    plan, (got,) = run(bias_and_residual(), inputs, device, tiling)
    assert_rounded_from(got, a.double() @ b.double() + bias + residual)
    assert not plan.stages, "an operand was copied"
    (only,) = plan.launches
    assert plan.fits
    assert "wgmma.mma_async" in only.binary.text("ptx") and "stmatrix" in only.binary.text("ptx")
    assert launch.encode(only), "the launcher's parameter list is checked against the kernel's"
    if device == "cuda":
        _, (simulated,) = run(bias_and_residual(), inputs, "cpu", tiling)
        torch.testing.assert_close(got, simulated, rtol=2**-7, atol=1e-4)
        assert (got != simulated).float().mean() < 0.01


@pytest.mark.parametrize("tiling", [PINGPONG, COOPERATIVE], ids=str)
def test_split_k_is_right_and_repeats(device, tiling):
    m, n, k = (136 * 128, 128, 1096) if device == "cuda" else (456, 120, 1096)  # a full wave, then a partial one
    a, b, bias, residual = inputs = [*operands("TN", m, n, k), random(n), random(m, n)]
    plan, (got,) = run(bias_and_residual(), inputs, device, tiling, slices=7)
    schedule = plan.launches[0].arguments[0].schedule
    assert schedule.whole_tiles and schedule.sliced_tiles and plan.fits
    assert "Performance Loss" not in plan.launches[0].binary.assembler_log, "ptxas serialized the MMAs"
    assert_rounded_from(got, a.double() @ b.double() + bias + residual)
    assert torch.equal(got, run(bias_and_residual(), inputs, device, tiling, slices=7)[1][0])


def test_one_kernel_serves_all_sizes(device):
    binaries = set()
    for m, n, k in [(1, 8, 8), (129, 136, 64), (64, 16, 400), (700, 264, 72)]:
        a, b, bias, residual = inputs = [*operands("NT", m, n, k), random(n), random(m, n)]
        plan, (got,) = run(bias_and_residual(), inputs, device, PINGPONG)
        assert_rounded_from(got, a.double() @ b.double() + bias + residual)
        binaries.add(plan.launches[0].binary)
    assert len(binaries) == 1


@pytest.mark.parametrize("tiling", [SMALL, None], ids=str)
def test_batches_at_sizes_that_tma_cannot_address(device, tiling):
    a, b, bias, residual = inputs = [*operands("NN", 70, 67, 35, batch=(3,)), random(67), random(3, 70, 67)]
    _, (got,) = run(bias_and_residual("bmn"), inputs, device, tiling)
    assert_rounded_from(got, a.double() @ b.double() + bias + residual)


def test_k_segments_add_up_across_a_slice_boundary(device):
    (a0, b0), (a1, b1) = operands("NT", 100, 64, 600), operands("NT", 100, 64, 16)
    bias, residual = random(64), random(100, 64)
    _, (got,) = run(bias_and_residual(k_segments=2), [a0, a1, b0, b1, bias, residual], device, SMALL, slices=2)
    assert_rounded_from(got, a0.double() @ b0.double() + a1.double() @ b1.double() + bias + residual)


@pytest.mark.parametrize(("tiling", "layout"), [(PINGPONG, "NT"), (COOPERATIVE, "NN")], ids=str)
def test_two_n_segments_with_several_outputs(device, tiling, layout):
    build = Builder()
    gate, up = build.accumulator(0), build.accumulator(1)
    outputs = [(BF16, "mn", [gate, up]), (torch.float32, "mn", [build("mul", gate, up)])]
    spec = build.finish("test", BF16, outputs, n_segments=2)
    (a, first), (_, second) = operands(layout, 300, 200, 136), operands(layout, 300, 200, 136)
    _, (both, product) = run(spec, [a, first, second], device, tiling, slices=2)
    exact = evaluate(spec, [a.float() @ first.float(), a.float() @ second.float()], [])
    torch.testing.assert_close(both, torch.cat(exact[:2], 1), rtol=2**-7, atol=1e-4)
    torch.testing.assert_close(product, exact[2], rtol=1e-4, atol=1e-4)


def test_trial_accepts_the_spec_and_refuses_another_kernel(device):
    tensors = [each.to(device) for each in (*operands("NT", 200, 72, 64), random(72), random(200, 72), random(200, 72))]
    problem = problem_of(bias_and_residual(), tensors)
    plan = fused_plan(problem, configure(problem, PINGPONG))
    assert agrees([problem], plan)
    build = Builder()
    difference = build("sub", build("add", build.accumulator(), build.input(BF16, "n")), build.input(BF16, "mn"))
    assert not agrees([problem_of(build.finish("test", BF16, [(BF16, "mn", [difference])]), tensors)], plan)


def test_trial_lets_a_few_fp8_results_round_the_other_way():
    """After an approximate function they do, on a GPU."""
    build = Builder()
    spec = build.finish("test", BF16, [(torch.float8_e4m3fn, "mn", [build("tanh", build.accumulator())])])
    a, b = operands("NT", 64, 64, 64)
    result = (a.float() @ b.float()).tanh().to(torch.float8_e4m3fn)
    for rows, is_accepted in ((1, True), (8, False)):
        result.view(torch.uint8)[:rows, :20] += 1
        assert is_right(problem_of(spec, [a, b, result]), [a, b, result]) == is_accepted


def test_launcher_refuses_a_changed_parameter_list():
    problem = problem_of(bias_and_residual(), [*operands("NT", 64, 64, 64), random(64), random(64, 64), random(64, 64)])
    with pytest.raises(RuntimeError, match="takes parameters of"):
        launch.encode(fused_plan(problem, configure(problem, PINGPONG)).launches[0], scratch=())


@pytest.mark.parametrize("tiling", [PINGPONG, COOPERATIVE], ids=str)
def test_a_long_epilogue_is_a_loop_that_fits_the_instruction_cache(device, tiling, tmp_path):
    build = Builder()
    bias, value = build.input(BF16, "n"), build("add", build.accumulator(), build.input(BF16, "mn"))
    for _ in range(3):
        value = build("add", build("normal_cdf", value), bias)
    spec = build.finish("test", BF16, [(BF16, "mn", [value])])
    a, b, *sides = inputs = [*operands("NT", 300, 584, 72), random(584), random(300, 584)]
    plan, (got,) = run(spec, inputs, device, tiling)
    (only,) = plan.launches
    assert only.config.laps > 1 and plan.fits
    assert 50_000 < code_bytes(only.binary, tmp_path) <= INSTRUCTION_CACHE_BYTES
    torch.testing.assert_close(got, evaluate(spec, [a.float() @ b.float()], sides)[0], rtol=2**-7, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("tiling", [PINGPONG, COOPERATIVE], ids=str)
def test_a_looped_gate_with_column_sums(device, tiling):
    build = Builder()
    gate, up = build("add", build.accumulator(0), build.input(BF16, "n")), build.accumulator(1)
    for _ in range(6):
        gate = build("add", build("normal_cdf", gate), up)
    outputs = [(BF16, "bmn", [gate, up]), (torch.float32, "bgn", [build.reduce("column_sum", gate)])]
    spec = build.finish("test", BF16, outputs, n_segments=2)
    a, b = operands("NT", 150, 328, 72, batch=(2,))
    tensors = [a, b, b, random(328), random(2, 150, 656), random(2, 10, 328, dtype=torch.float32)]
    problem = problem_of(spec, [each.to(device) for each in tensors])
    config = configure(problem, tiling)
    assert config.laps > 1 and agrees([problem], fused_plan(problem, config))


def test_a_classifier_with_a_bias_and_an_odd_width_gathers_statistics_without_spills():
    build = Builder()
    logits = build.rounded(build("add", build.accumulator(), build.input(BF16, "n")), BF16)
    statistics = [(torch.float32, "gm", [each]) for each in build.exponential_sum(logits)]
    spec = build.finish("test", BF16, [(BF16, "mn", [logits]), *statistics])
    tensors = [*operands("NT", 200, 202, 72), random(202), random(200, 202), *torch.empty(2, 4, 200)]
    problem = problem_of(spec, tensors)
    plan = fused_plan(problem, configure(problem, PINGPONG))
    assert plan.fits and agrees([problem], plan)


@pytest.mark.parametrize("depth", [8, 128, 256, 320])
def test_staggered_consumers_with_few_steps(device, depth):
    a, b, bias, residual = inputs = [*operands("NT", 1000, 264, depth), random(264), random(1000, 264)]
    plan, (got,) = run(bias_and_residual(), inputs, device, COOPERATIVE)
    assert plan.launches[0].config.stagger == 3 and "cp.async.bulk.prefetch" in plan.launches[0].binary.text("ptx")
    assert_rounded_from(got, a.double() @ b.double() + bias + residual)


@pytest.mark.parametrize(("tiling", "slices"), [(TWO_PANELS, 1), (UNEVEN, 3)], ids=str)
def test_gates_on_consumers_that_differ(device, tiling, slices):
    build = Builder()
    spec = build.finish("test", BF16, [(BF16, "mn", [build("mul", *map(build.accumulator, (0, 1)))])], n_segments=2)
    (a, first), (_, second) = operands("NN", 600, 200, 392), operands("NN", 600, 200, 392)
    plan, (got,) = run(spec, [a, first, second], device, tiling, slices)
    assert len(plan.launches) == 1 + (slices > 1)
    assert_rounded_from(got, (a.double() @ first.double()) * (a.double() @ second.double()))
