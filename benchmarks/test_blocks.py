"""Feed-forward blocks, forward and backward, with default settings, against Inductor."""

import pytest
import torch.nn.functional as F
from compiling import compiled, ours, random, weight, with_backward


def gelu_block(x, up, up_bias, down, down_bias):
    return x + F.linear(F.gelu(F.linear(x, up, up_bias)), down, down_bias)


def swiglu_block(x, gain, gate, up, down):
    normed = F.rms_norm(x, gain.shape, gain, 1e-5)
    return x + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


CASES = {
    gelu_block: (1.18, lambda: (random(16384, 768), weight(3072, 768), random(3072), weight(768, 3072), random(768))),
    swiglu_block: (
        1.04,
        lambda: (random(16384, 2048), random(2048), weight(8192, 2048), weight(8192, 2048), weight(2048, 8192)),
    ),
}


@pytest.mark.parametrize("fn", CASES)
def test_block(contest, fn):
    target, make_arguments = CASES[fn]
    args = [each.requires_grad_() for each in make_arguments()]
    contest(with_backward(ours(fn, *args)), {"inductor": with_backward(compiled(fn, *args))}, target, repeats=1)
