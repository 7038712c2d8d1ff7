"""Our plain GEMM, forced, against cuBLAS."""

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
# Layers of public models, at sizes that played no part in designing the tiles or the cost model.
HELD_OUT = [
    ("NT", (4096, 14336, 4096)),
    ("NT", (4096, 4096, 14336)),
    ("NT", (8192, 3584, 3584)),
    ("NT", (12608, 4096, 1024)),
    ("NT", (12000, 1280, 5120)),
    ("NT", (5000, 11008, 4096)),
    ("NN", (6144, 5120, 5120)),
    ("NN", (32768, 1152, 1152)),
    ("TN", (2304, 9216, 8192)),
    ("TN", (1536, 8960, 16384)),
]
LOWEST = 0.96  # for each large shape; the target for their geometric mean is 1.01


def product(a, b):
    return a @ b


def name_of(value):
    return value if isinstance(value, str) else "x".join(map(str, value))


def against_cublas(contest, layout, shape, target, repeats=4):
    m, n, k = shape
    a = random(m, k) if layout[0] == "N" else random(k, m).T
    b = random(k, n, scale=k**-0.5) if layout[1] == "N" else random(n, k, scale=k**-0.5).T
    contest(ours(product, a, b, force=True), {"cublas": lambda: a @ b}, target, repeats)


@pytest.mark.parametrize("shape", LARGE, ids=name_of)
@pytest.mark.parametrize("layout", ["NT", "NN", "TN"])
def test_gemm(contest, layout, shape):
    against_cublas(contest, layout, shape, LOWEST)


@pytest.mark.parametrize(("layout", "shape"), HELD_OUT, ids=name_of)
def test_held_out_gemm(contest, layout, shape):
    against_cublas(contest, layout, shape, LOWEST)


def test_split_k(contest):
    against_cublas(contest, "TN", (768, 3072, 16384), 0.97)


@pytest.mark.parametrize("shape", [(1024, 1024, 1024), (256, 4096, 4096)], ids=name_of)
def test_small_gemm(contest, shape):
    against_cublas(contest, "NT", shape, 0.95, repeats=16)  # a graph must outlast its own launch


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
    contest.measure(contenders, 1.0, repeats=launches, clock=timing.host_ms, interval_ms=3)
