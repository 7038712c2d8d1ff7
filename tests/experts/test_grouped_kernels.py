"""The grouped GEMM below the backend: compiled for sm_90, simulated, and run where there is a GPU."""

import subprocess
import sys

import pytest
import torch
from support.groups import BF16, grouped_product, groups_of_rows, offsets_of, rows_of, run_grouped, spec_of
from support.kernels import random

from torch_bufops.check import KernelFault
from torch_bufops.epilogue.spec import SpecError
from torch_bufops.epilogue.text import parse, to_text
from torch_bufops.kernels.gemm.config import Tiling
from torch_bufops.kernels.gemm.cost_model import TILINGS
from torch_bufops.kernels.grouped import trial
from torch_bufops.kernels.grouped.plan import grouped_plan
from torch_bufops.kernels.grouped.problem import GroupedProblem
from torch_bufops.kernels.grouped.template import GroupedTemplate
from torch_bufops.runtime import timing, tuning
from torch_bufops.runtime.views import View

PINGPONG = Tiling(128, 128, 64, pingpong=True)
OTHER_TILINGS = [each for each in TILINGS if each.depth == 64 and each != PINGPONG]
EACH_TILING = [PINGPONG, *(pytest.param(each, marks=pytest.mark.slow) for each in OTHER_TILINGS)]
TOTAL = 601
SIZES = {
    "uneven": [3, 0, 70, 129, 64, 0, 0, 256, 79],
    "one takes all": [0, TOTAL, 0],
    "rows past the last": [130, 1, 200],
    "all empty": [0, 0],
    "small last group": [590, 4, 7],
    "many groups": [2] * 140,
}
ON_ONE_TILING = [(PINGPONG, name) for name in SIZES]
ON_EACH_TILING = [pytest.param(each, "uneven", marks=pytest.mark.slow) for each in OTHER_TILINGS]


def run(spec, inputs, device, tiling=PINGPONG, gathers=True):
    return run_grouped(spec, inputs, device, tiling, gathers)


def assert_rounded_from(got, exact):
    torch.testing.assert_close(got.double(), exact.double(), rtol=2**-8, atol=2e-4)


def poisoned(matrix, offsets):
    matrix[int(offsets[-1]) :] = torch.nan
    return matrix


def random_index(rows, table):
    return torch.randint(-1, len(table), (rows,), dtype=torch.int32)


def with_bias_and_residual(build):
    return [build("add", build("add", build.accumulator(), build.input(BF16, "bn")), build.input(BF16, "mn"))]


@pytest.mark.parametrize(("tiling", "sizes"), ON_ONE_TILING + ON_EACH_TILING, ids=str)
def test_ragged_rows(device, tiling, sizes):
    offsets, (n, k) = offsets_of(SIZES[sizes]), (136, 200)
    a, b = poisoned(random(TOTAL, k), offsets), random(len(offsets), n, k, scale=k**-0.5).mT
    bias, residual = random(len(offsets), n), random(TOTAL, n)
    (_, plan), (got,) = run(spec_of("m", with_bias_and_residual), [a, b, bias, residual, offsets], device, tiling)
    groups = groups_of_rows(offsets, TOTAL)
    assert_rounded_from(got, grouped_product(a.double(), b.double(), offsets) + bias[groups] + residual)
    assert not plan.stages and (plan.fits or tiling != PINGPONG)


@pytest.mark.parametrize(("tiling", "sizes"), ON_ONE_TILING + ON_EACH_TILING, ids=str)
def test_ragged_depth(device, tiling, sizes):
    offsets = offsets_of(SIZES[sizes][:9])
    a, b = poisoned(random(TOTAL, 136), offsets).T, poisoned(random(TOTAL, 72, scale=0.1), offsets)
    (_, plan), (got,) = run(spec_of("k"), [a.expand(len(offsets), -1, -1), b, offsets], device, tiling)
    assert_rounded_from(got, grouped_product(a.double(), b.double(), offsets))
    assert not plan.stages and (plan.fits or tiling != PINGPONG)


@pytest.mark.parametrize("tiling", EACH_TILING, ids=str)
def test_gathered_rows_and_bias_under_a_gate(device, tiling):
    def gate(build):
        gate = build("add", build.accumulator(0), build.input(BF16, "mn"))
        return [build("mul", build("mul", gate, build("sigmoid", gate)), build.accumulator(1))]

    offsets, (n, k) = offsets_of(SIZES["uneven"][:-1]), (136, 200)
    x, biases, packed = random(50, k), random(8, n), random(8, 2 * n, k, scale=k**-0.5).mT
    tokens, experts = random_index(TOTAL, x), random_index(TOTAL, biases)
    inputs = [tokens[:, None].expand(-1, k), *packed.chunk(2, -1), experts[:, None].expand(-1, n), offsets, x, biases]
    (problem, plan), (got,) = run(spec_of("m", gate, gathered=(0, 3), n_segments=2), inputs, device, tiling)
    gates, ups = grouped_product(rows_of(x, tokens).double(), packed.double(), offsets).chunk(2, -1)
    assert_rounded_from(got, torch.nn.functional.silu(gates + rows_of(biases, experts)) * ups)
    assert not plan.stages and (plan.fits or tiling != PINGPONG)
    assert trial.agrees(problem, plan)


@pytest.mark.parametrize("tiling", EACH_TILING, ids=str)
def test_gathered_rows_beside_a_streamed_input(device, tiling):
    offsets, (n, k) = offsets_of(SIZES["uneven"]), (136, 200)
    x, b, bias, residual = (
        random(50, k),
        random(9, k, n, scale=k**-0.5),
        torch.zeros(9, n, dtype=BF16),
        random(TOTAL, n),
    )
    tokens = random_index(TOTAL, x)
    inputs = [tokens[:, None].expand(-1, k), b, bias, residual, offsets, x]
    (_, plan), (got,) = run(spec_of("m", with_bias_and_residual, gathered=(0,)), inputs, device, tiling)
    assert_rounded_from(got, grouped_product(rows_of(x, tokens).double(), b.double(), offsets) + residual)
    assert not plan.stages and (plan.fits or tiling != PINGPONG)


@pytest.mark.parametrize("gathered", [(0,), (1,), pytest.param((0, 1), marks=pytest.mark.slow)], ids=str)
@pytest.mark.parametrize("sizes", ["uneven", "small last group"])
def test_gathered_depth(device, gathered, sizes):
    offsets, tables = offsets_of(SIZES[sizes]), [random(50, 136), random(40, 200, scale=0.1)]
    indices = [random_index(TOTAL, table) for table in tables]
    a, b = whole = list(map(rows_of, tables, indices))
    left, right = (indices[i][:, None].expand_as(whole[i]) if i in gathered else whole[i] for i in range(2))
    inputs = [left.T.expand(len(offsets), -1, -1), right, offsets, *(tables[i] for i in gathered)]
    (problem, plan), (got,) = run(spec_of("k", gathered=gathered), inputs, device)
    assert_rounded_from(got, grouped_product(a.T.double(), b.double(), offsets))
    assert not plan.stages and plan.fits
    assert trial.agrees(problem, plan)


@pytest.mark.parametrize("total", [0, 5, 127, 128])
def test_a_short_ragged_depth_that_lies_innermost(device, total):
    offsets = offsets_of([total // 3, total - total // 3])
    a, b = random(136, total), random(total, 72, scale=0.1)
    _, (got,) = run(spec_of("k"), [a.expand(2, -1, -1), b, offsets], device)
    assert_rounded_from(got, grouped_product(a.double(), b.double(), offsets))


@pytest.mark.parametrize(("k", "gathers"), [(64, False), (37, True)], ids=["by choice", "an odd width"])
def test_rows_that_are_copied_first(device, k, gathers):
    offsets, x, b = offsets_of([70, 3]), random(50, k), random(2, k, 45, scale=k**-0.5)
    tokens = random_index(80, x)
    inputs = [tokens[:, None].expand(-1, k), b, offsets, x]
    (_, plan), (got,) = run(spec_of("m", gathered=(0,)), inputs, device, gathers=gathers)
    assert_rounded_from(got, grouped_product(rows_of(x, tokens).double(), b.double(), offsets))
    assert not plan.launches[-1].config.gathers


def test_the_tuners_check_sees_a_wrong_group():
    offsets = offsets_of([70, 3, 30, 20])
    inputs = [random(123, 200), random(4, 136, 200).mT, random(4, 136), random(123, 136), offsets]
    (problem, plan), _ = run(spec_of("m", with_bias_and_residual), inputs, "cpu")
    assert trial.agrees(problem, plan)
    views = list(problem.views)
    views[2] = View(2, BF16, (4, 136), (0, 1))  # every group gets the first one's bias
    assert not trial.agrees(
        problem, grouped_plan(GroupedProblem(problem.spec, tuple(views), problem.device), plan.launches[-1].config)
    )


@pytest.mark.parametrize("ragged", ["m", "k"])
@pytest.mark.parametrize(
    ("ends", "complaint"), [([50, 40, 130], "decrease"), ([-1, 5, 9], "decrease"), ([5, 131, 131], "past the end")]
)
def test_bad_offsets_assert(ragged, ends, complaint):
    a, offsets = random(130, 136), torch.tensor(ends, dtype=torch.int32)
    operands = [a, random(3, 136, 72)] if ragged == "m" else [a.T.expand(3, -1, -1), random(130, 72)]
    with pytest.raises(KernelFault, match=complaint):
        run(spec_of(ragged), [*operands, offsets], "cpu")


@pytest.mark.parametrize("ragged", ["m", "k"])
def test_bad_offsets_reach_no_stray_memory_even_past_the_assertion(ragged, monkeypatch):
    """A failed assertion stops a GPU's other blocks only some time later."""
    from torch_bufops.check import program, simulator

    monkeypatch.setitem(program._EFFECTS, "tt.assert", lambda op: lambda *_: None)
    monkeypatch.setattr(simulator, "_programs", {})
    a, offsets = random(130, 136), torch.tensor([2**31 - 1, -(2**31), 130, 0, 130, 0, 500], dtype=torch.int32)
    operands = [a, random(1, 136, 72).repeat(7, 1, 1)] if ragged == "m" else [a.T.expand(7, -1, -1), random(130, 72)]
    _, (got,) = run(spec_of(ragged), [*operands, offsets], "cpu")
    assert got.isfinite().all()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        ("torch.ops.bufops.grouped_gemm(a, b, ints([5, 3]))", "offsets of a grouped matmul decrease"),
        ("fused(lambda i: F.grouped_mm(a[i], b, offs=ints([1, 2])))(ints([0, 9]))", "index out of bounds"),
        ("fused(lambda i: torch.bmm(b[i], a[:2, :, None]))(ints([0, 2]))", "index out of bounds"),
    ],
    ids=["offsets", "rows", "weights"],
)
def test_bad_offsets_and_indices_assert_on_the_device(call, complaint):
    program = (
        "import functools, torch, torch.nn.functional as F, torch_bufops;"
        "a = torch.ones(9, 64, dtype=torch.bfloat16, device='cuda'); b = a.new_ones(2, 64, 64);"
        "ints = functools.partial(torch.tensor, dtype=torch.int32, device='cuda');"
        "fused = torch.compile(backend='bufops', options={'bufops.force': True});"
        f"{call}; torch.cuda.synchronize()"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode and complaint in done.stdout + done.stderr


@pytest.mark.slow
def test_the_tuner_times_gathering_copying_and_the_unfused_form(monkeypatch, tmp_path):
    timed = []

    def timer(calls, *_, **__):
        timed.extend(calls)
        for call in calls.values():
            call()
        return {name: 1.0 if getattr(name, "gathers", True) else 0.5 for name in calls}

    monkeypatch.setenv("BUFOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(timing, "timer_for", lambda device: timer)
    monkeypatch.setattr("torch_bufops.kernels.grouped.template.WIDE_ENOUGH_TO_COPY", 136)
    index, weights = torch.zeros(80, 1, dtype=torch.int32).expand(-1, 64), random(2, 64, 136)
    tensors = [index, *weights.chunk(2, -1), offsets_of([70, 3]), random(50, 64), random(80, 68)]
    spec = spec_of("m", lambda build: [build("mul", *map(build.accumulator, (0, 1)))], (0,), n_segments=2)
    problem = GroupedProblem(spec, tuple(View.of(*pair) for pair in enumerate(tensors)), torch.device("cpu"))
    template = GroupedTemplate(problem, tuning.Policy(), unfused_bytes=4096)
    assert not tuning.choose(template).gathers and tuning.time_against_baseline(template) == (0.5, 1.0)
    assert any(getattr(each, "gathers", False) for each in timed)


def test_a_grouped_spec_travels_as_text():
    spec = spec_of("m", with_bias_and_residual, gathered=(0, 3))
    assert parse(to_text(spec)) == spec and spec.operand_count == 7
    with pytest.raises(SpecError, match="gathered"):
        spec_of("m", with_bias_and_residual, gathered=(1,))
