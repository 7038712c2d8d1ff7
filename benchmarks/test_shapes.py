"""Seeded matmuls of all sizes with common epilogues, against Inductor. No CUDA graph hides the cost of a launch."""

from random import Random

import pytest
import torch.nn.functional as F
from compiling import compiled, random, weight
from support import judge

from torch_bufops.backend.report.sites import recording
from torch_bufops.toolchain.inductor import every_pass_runs

WIDTHS = [64, 96, 128, 256, 384, 512, 640, 768, 1000, 1024, 1536, 2048, 2304, 3072, 4096, 5120, 8192, 11008]


def bare(x, w, bias, stream):
    return F.linear(x, w)


def bias_relu(x, w, bias, stream):
    return F.linear(x, w, bias).relu()


def bias_gelu(x, w, bias, stream):
    return F.gelu(F.linear(x, w, bias))


def residual(x, w, bias, stream):
    return stream + F.linear(x, w, bias)


def packed_gate(x, w, bias, stream):
    gate, up = F.linear(x, w).chunk(2, -1)
    return F.silu(gate) * up


def softmax(x, w, bias, stream):
    return F.linear(x, w).softmax(-1)


@pytest.mark.parametrize("seed", range(200))
def test_shape(contest, seed):
    choose = Random(seed)
    fn = choose.choice([bare, bias_relu, bias_gelu, residual, packed_gate, softmax])
    m = (1, 65536)[seed] if seed < 2 else round(2 ** choose.uniform(0, 16))
    n, k = choose.choice(WIDTHS), choose.choice(WIDTHS)
    args = random(m, k), weight(n, k), random(n), random(m, n)
    # Leaving a shape to Inductor is a fair answer here.
    calls = {backend: compiled(fn, *args, backend=backend) for backend in ("bufops", "inductor")}
    with recording() as record, every_pass_runs():
        judge.verdict(fn.__name__, calls["bufops"](), fn, args)
        calls["inductor"]()
    details = {"case": f"{fn.__name__} {m}x{n}x{k}", "fused": [site.tiling for site in record.sites if site.fused]}
    contest.measure(calls, 0.97, details=details)
