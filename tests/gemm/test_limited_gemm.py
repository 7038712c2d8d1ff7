"""A GEMM that ends at a count on the device."""

import pytest
import torch
from support.kernels import kernels_run, random

from torch_bufops.kernels.gemm import limited_template
from torch_bufops.kernels.gemm.problem import Problem
from torch_bufops.ops.losses.steps import ChunkSum, Kernels, Steps, _sum_spec
from torch_bufops.runtime.template import Policy
from torch_bufops.runtime.views import View


def steps_for(count, device):
    return Steps(torch.arange(1, device=device), torch.tensor(count, dtype=torch.int32, device=device), Kernels.usual())


@pytest.mark.parametrize(
    ("count", "depth"), [(-5, 32), (70, 32), (900, 32), pytest.param(70, 12400, marks=pytest.mark.slow)]
)
def test_rows_beyond_the_count_are_left_alone(device, count, depth):
    a, b = random(800, depth, device=device).round(), random(depth, 40, device=device).round()
    result = torch.full((800, 40), torch.nan, device=device)
    with kernels_run(device) as names:
        steps_for(count, device).multiply("limited", a, b, result)
    assert ("bufops_limited_slices" in names) == (depth > 32)
    done = max(count, 0)
    assert torch.equal(result[:done], a[:done].float() @ b.float())
    assert result[done and done + 320 :].isnan().all()  # no tile is taller


def test_a_sum_over_chunks_ends_at_each_count_and_is_rounded_once(device):
    counts, result = [200, 64, 0, *[100] * 9], torch.empty(48, 32, dtype=torch.bfloat16, device=device)
    total, exact = ChunkSum(result, len(counts)), 0
    for count in counts:
        slopes, rows, end = random(256, 48, device=device), random(256, 32, device=device), -(-count // 64) * 64
        rows[end:] = torch.nan
        total.add(steps_for(count, device), slopes, rows)
        exact += slopes[:end].T.double() @ rows[:end].double()
    total.finish()
    assert (result - exact).abs().mean() <= 1.02 * (exact.bfloat16() - exact).abs().mean()


@pytest.mark.parametrize(("width", "expected"), [(2048, []), (4096, [False])])
def test_a_wide_heads_gradient_is_also_timed_on_a_cooperative_tile(monkeypatch, width, expected):
    monkeypatch.setattr(limited_template, "reusable_cache_bytes", lambda _: 50 * 2**20 // 4)  # an H100's
    slopes, rows = (torch.empty(4096, size, dtype=torch.bfloat16, device="meta") for size in (128256, width))
    parts = [slopes.new_empty(128256, width, dtype=dtype) for dtype in (torch.bfloat16, torch.int8)]
    tensors = slopes.T, rows, slopes.new_empty((), dtype=torch.int32), *parts, *parts
    spec = _sum_spec(torch.bfloat16, (torch.bfloat16, torch.int8), True)
    problem = Problem(spec, tuple(map(View.of, range(7), tensors)), torch.device("cpu"))
    template = limited_template.LimitedTemplate(problem, Policy(), axis="k")
    assert [choice.tiling.pingpong for choice in template.alternatives()] == expected
