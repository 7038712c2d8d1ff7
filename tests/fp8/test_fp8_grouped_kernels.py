"""The grouped GEMM on FP8 operands, below the backend: compiled for sm_90, simulated, and run where there is a GPU."""

from dataclasses import replace

import pytest
import torch
from support.fp8 import E4M3, E5M2, operand, scaled_grouped_mm_on_the_cpu, scaled_grouped_product, scales
from support.groups import BF16, offsets_of, rows_of, run_grouped

from torch_bufops.check import KernelFault
from torch_bufops.epilogue.builder import Builder
from torch_bufops.epilogue.fp8 import LINE, Fp8
from torch_bufops.epilogue.spec import SpecError
from torch_bufops.epilogue.text import parse, to_text
from torch_bufops.kernels.fp8.config import PROMOTING_TILINGS
from torch_bufops.kernels.gemm.cost_model import tilings_for
from torch_bufops.kernels.grouped import trial
from torch_bufops.kernels.grouped.template import SQUARE_FP8_TILING, GroupedTemplate
from torch_bufops.runtime import launch, timing, tuning

F32 = torch.float32
FAST, FULL = Fp8(E4M3, 0, LINE, LINE), Fp8(E4M3, 256, LINE, LINE)
FAST_TILINGS = [each for each in tilings_for(0, False, FAST) if each.depth == 128] + [SQUARE_FP8_TILING]
PINGPONG, SQUARE = FAST_TILINGS[0], PROMOTING_TILINGS[2]
EACH_LOOP = [(FAST, each) for each in FAST_TILINGS] + [(FULL, each) for each in PROMOTING_TILINGS]
ROWS, DEPTH = 601, 1008
BY_ROWS = {
    "uneven": [3, 0, 70, 129, 64, 0, 0, 256, 40],
    "one takes all": [0, ROWS, 0],
    "all empty": [0, 0],
    "many groups": [2] * 140,
}
BY_DEPTH = {
    "uneven": [16, 0, 80, 272, 128, 0, 400, 48],
    "one takes all": [0, DEPTH, 0],
    "all empty": [0, 0],
    "small last group": [976, 16, 16],
}


def cases(sizes, quick):
    """Each tiling on uneven groups, and each main loop on all the others."""
    every = [(*each, "uneven") for each in EACH_LOOP]
    every += [(*each, name) for each in ((FAST, PINGPONG), (FULL, SQUARE)) for name in list(sizes)[1:]]
    return [
        pytest.param(*each, marks=[] if each[:2] == quick and each[2] != "many groups" else pytest.mark.slow)
        for each in every
    ]


def named(value):
    return f"every {value.interval}" if isinstance(value, Fp8) else str(value)


def spec_of(ragged, fp8, gated=False, gathered=(), a_dtype=E4M3):
    build = Builder()
    of_a = build.input(F32, "bm" if ragged == "k" else "m")
    sums = [build("mul", build("mul", build.accumulator(j), of_a), build.input(F32, "bn")) for j in range(1 + gated)]
    result = build("sub", sums[0], build("mul", sums[1], 2)) if gated else sums[0]
    spec = build.finish("test", a_dtype, [(BF16, "bmn" if ragged == "k" else "mn", [result])], len(sums), fp8=fp8)
    return replace(spec, ragged=ragged, gathered=gathered)


def weights(groups, columns, depth, dtype=E4M3):
    return operand(groups * columns, depth, dtype).view(groups, columns, depth).mT


def poisoned(matrix, offsets):
    matrix[int(offsets[-1]) :] = torch.nan
    return matrix


def assert_right(got, exact):
    torch.testing.assert_close(got.double(), exact, rtol=2**-7, atol=0.005 * float(exact.abs().max()))


def assert_sound(plan):
    assert plan.fits and not plan.stages and all(map(launch.encode, plan.launches))
    assert "k32.f32.e4m3.e4m3" in plan.launches[-1].binary.text("ptx")


@pytest.mark.parametrize(("fp8", "tiling", "sizes"), cases(BY_ROWS, (FULL, SQUARE)), ids=named)
def test_ragged_rows(device, fp8, tiling, sizes):
    offsets, (n, k) = offsets_of(BY_ROWS[sizes]), (136, 336)
    a, b = poisoned(operand(ROWS, k), offsets), weights(len(offsets), n, k)
    inputs, spec = [a, b, scales(ROWS), scales(len(offsets), n), offsets], spec_of("m", fp8)
    (_, plan), (got,) = run_grouped(spec, inputs, device, tiling)
    assert_right(got, scaled_grouped_product(*inputs))
    assert_sound(plan)
    assert parse(to_text(spec)) == spec


@pytest.mark.parametrize(("fp8", "tiling", "sizes"), cases(BY_DEPTH, (FULL, SQUARE)), ids=named)
def test_ragged_depth(device, fp8, tiling, sizes):
    offsets, (m, n) = offsets_of(BY_DEPTH[sizes]), (136, 72)
    a, b = (poisoned(operand(lines, DEPTH).T, offsets) for lines in (m, n))
    rest = [b, scales(len(offsets), m), scales(len(offsets), n), offsets]
    (problem, plan), (got,) = run_grouped(spec_of("k", fp8), [a.T.expand(len(offsets), -1, -1), *rest], device, tiling)
    assert_right(got, scaled_grouped_product(a.T, *rest))
    assert_sound(plan)
    assert sizes != "uneven" or trial.agrees(problem, plan)


@pytest.mark.parametrize(("fp8", "tiling", "sizes"), cases({}, (FAST, PINGPONG)), ids=named)
def test_gathered_rows_under_a_gate(device, fp8, tiling, sizes):
    offsets, (n, k) = offsets_of(BY_ROWS[sizes]), (136, 336)
    x, packed, of_a, of_b = operand(50, k), weights(9, 2 * n, k), scales(ROWS), scales(9, 2 * n)
    tokens = torch.randint(-1, len(x), (ROWS,), dtype=torch.int32)
    inputs = [tokens[:, None].expand(-1, k), *packed.chunk(2, -1), of_a, *of_b.chunk(2, -1), offsets, x]
    (problem, plan), (got,) = run_grouped(spec_of("m", fp8, gated=True, gathered=(0,)), inputs, device, tiling)
    first, second = scaled_grouped_product(rows_of(x.double(), tokens), packed, of_a, of_b, offsets).chunk(2, -1)
    assert_right(got, first - 2 * second)
    assert_sound(plan)
    assert plan.launches[-1].config.gathers and trial.agrees(problem, plan)


@pytest.mark.slow
@pytest.mark.parametrize("total", [0, 16, 240, 256])
def test_a_short_ragged_depth_that_lies_outermost(device, total):
    offsets = offsets_of([total // 32 * 16, total - total // 32 * 16])
    a, rest = operand(total, 136).T, [operand(total, 72), scales(2, 136), scales(2, 72), offsets]
    _, (got,) = run_grouped(spec_of("k", FULL), [a.expand(2, -1, -1), *rest], device, SQUARE)
    assert_right(got, scaled_grouped_product(a, *rest))


@pytest.mark.slow
@pytest.mark.parametrize(("k", "gathers"), [(144, True), (144, False), (40, True)])
def test_other_formats_and_operands_that_are_copied_first(device, k, gathers):
    offsets, x, b = offsets_of([70, 3]), operand(50, k, E5M2), weights(2, 45, k).contiguous()
    tokens, rest = torch.randint(-1, len(x), (80,), dtype=torch.int32), [b, scales(80), scales(2, 45), offsets]
    spec = spec_of("m", FAST, gathered=(0,), a_dtype=E5M2)
    (_, plan), (got,) = run_grouped(spec, [tokens[:, None].expand(-1, k), *rest, x], device, PINGPONG, gathers)
    assert_right(got, scaled_grouped_product(rows_of(x.double(), tokens), *rest))
    assert len(plan.stages) == 2 - (gathers and k == 144)


def depth_inputs(ends):
    a, b, count = operand(136, 256), operand(72, 256).T, len(ends)
    return [a.expand(count, -1, -1), b, scales(count, 136), scales(count, 72), torch.tensor(ends, dtype=torch.int32)]


def test_offsets_along_k_must_be_multiples_of_16():
    with pytest.raises(KernelFault, match="no multiple of 16"):
        run_grouped(spec_of("k", FULL), depth_inputs([16, 40, 256]), "cpu", SQUARE)
    with pytest.raises(SpecError, match="gathered"):
        spec_of("k", FULL, gathered=(0,))


@pytest.mark.slow
def test_bad_offsets_fault_nowhere_past_the_assertion(monkeypatch):
    """A failed assertion stops a GPU's other blocks only some time later."""
    from torch_bufops.check import program, simulator

    monkeypatch.setitem(program._EFFECTS, "tt.assert", lambda op: lambda *_: None)
    monkeypatch.setattr(simulator, "_programs", {})
    _, (got,) = run_grouped(spec_of("k", FULL), depth_inputs([2**31 - 1, -(2**31), 7, 135, 9, 500]), "cpu", SQUARE)
    assert got.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize("ragged", ["m", "k"])
def test_the_tuner_races_pytorchs_grouped_matmul(monkeypatch, tmp_path, ragged):
    def timer(calls, *_, **__):
        for call in calls.values():
            call()
        return {name: 2.0 if isinstance(name, str) else 1.0 for name in calls}

    monkeypatch.setenv("BUFOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(timing, "timer_for", lambda device: timer)
    index, halves = torch.zeros(80, 1, dtype=torch.int32).expand(-1, 64), weights(2, 144, 64).chunk(2, -1)
    inputs = [index, *halves, scales(80), scales(2, 72), scales(2, 72), offsets_of([70, 3]), operand(50, 64)]
    spec = spec_of("m", FAST, gated=True, gathered=(0,)) if ragged == "m" else spec_of("k", FULL)
    inputs, tiling = (inputs, PINGPONG) if ragged == "m" else (depth_inputs([16, 256]), SQUARE)
    (problem, _), _ = run_grouped(spec, inputs, "cpu", tiling)
    with scaled_grouped_mm_on_the_cpu() as library:
        times = tuning.time_against_baseline(GroupedTemplate(problem, tuning.Policy(), unfused_bytes=4096))
    assert times == (1.0, 2.0) and library.called
