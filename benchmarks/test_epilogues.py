"""Fused epilogues, with default settings, against the faster of Inductor and max-autotune."""

import pytest
import torch.nn.functional as F
from compiling import compiled, ours, random, weight


def bias_gelu(x, w, bias):
    return F.gelu(F.linear(x, w, bias))


def swiglu(x, gate, up):
    return F.silu(F.linear(x, gate)) * F.linear(x, up)


def residual(x, w, y):
    return y + F.linear(x, w)


CASES = {
    bias_gelu: (1.55, lambda: (random(16384, 768), weight(3072, 768), random(3072))),
    swiglu: (1.17, lambda: (random(8192, 2048), weight(8192, 2048), weight(8192, 2048))),
    residual: (1.15, lambda: (random(8192, 2048), weight(2048, 2048), random(8192, 2048))),
}


@pytest.mark.parametrize("fn", CASES)
def test_epilogue(contest, fn):
    target, make_arguments = CASES[fn]
    args = make_arguments()
    peers = {"inductor": compiled(fn, *args), "max-autotune": compiled(fn, *args, mode="max-autotune-no-cudagraphs")}
    contest(ours(fn, *args), peers, target)
