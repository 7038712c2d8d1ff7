"""Our plain GEMM, forced, against cuBLAS."""

from statistics import geometric_mean

import pytest
import timing
import torch
from compiling import compiled, ours, random

LARGE = [
    (4096, 4096, 4096),
    (8192, 8192, 8192),
    (16384, 3072, 768),
    (16384, 768, 3072),
    (8192, 8192, 2048),
    (8192, 2048, 8192),
    (2048, 2048, 2048),
]
SMALL = [(1024, 1024, 1024), (256, 4096, 4096)]
CASES = [
    *(("NT", shape, 0.99) for shape in LARGE),
    *((layout, shape, 0.97) for layout in ("NN", "TN") for shape in LARGE),
    ("TN", (768, 3072, 16384), 0.97),
    *(("NT", shape, 0.90) for shape in SMALL),
]


def product(a, b):
    return a @ b


@pytest.fixture(scope="module")
def large_nt_ratios(request):
    yield (ratios := [])
    if len(ratios) == len(LARGE):
        reporter = request.config.pluginmanager.get_plugin("terminalreporter")
        reporter.line(f"\ngeomean of the large NT shapes: {geometric_mean(ratios):.3f} (target 1.05)")


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0]}-{'x'.join(map(str, case[1]))}")
def test_gemm(contest, case, large_nt_ratios):
    layout, (m, n, k), target = case
    a = random(m, k) if layout[0] == "N" else random(k, m).T
    b = random(k, n, scale=k**-0.5) if layout[1] == "N" else random(n, k, scale=k**-0.5).T
    repeats = 16 if (m, n, k) in SMALL else 4  # a graph must outlast its own launch
    ratio = contest(ours(product, a, b, force=True), {"cublas": lambda: a @ b}, target, repeats)
    if layout == "NT" and (m, n, k) in LARGE:
        large_nt_ratios.append(ratio)


def test_host_time(contest):
    """The cost of one more launch in a compiled graph, output allocation included, against one `torch.mm`."""
    launches = 64

    def chain(x, w, bias):
        for _ in range(launches):
            x = torch.addmm(bias, x, w).tanh()
        return x

    x, w, bias = random(64, 64), random(64, 64, scale=0.125), random(64)
    fused = compiled(chain, x, w, bias, backend="bufops", options={"bufops.strict": True})
    contenders = {"bufops": fused, "torch.mm": lambda: [torch.mm(x, w) for _ in range(launches)]}
    fused()
    contest.race(contenders, 1.0, repeats=launches, clock=timing.host_ms, turn_ms=3)
