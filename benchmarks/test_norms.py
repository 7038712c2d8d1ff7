"""Norms that no matmul takes in, with default settings, against Inductor."""

import pytest
import torch
import torch.nn.functional as F
from compiling import compiled, ours, random, with_backward


def modulated(x, update, conditions):
    gate, scale, shift = conditions[:, None].chunk(3, -1)
    x = x + gate * update
    return F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


def head_norm_and_rope(q, gain, cos, sin):
    q = F.rms_norm(q, gain.shape, gain, 1e-6)
    lower, upper = q.chunk(2, -1)
    return q * cos + torch.cat((-upper, lower), -1) * sin


def norm_across_heads_and_rope(q, gain, cos, sin):
    q = F.rms_norm(q.flatten(2), gain.shape, gain, 1e-6).view(q.shape)
    return q * cos + torch.stack((-q[..., 1::2], q[..., ::2]), -1).flatten(-2) * sin


def arguments(fn, shape, trains):
    if fn is modulated:
        return [random(*each, grad=trains) for each in (shape, shape, (shape[0], 3 * shape[2]))]
    _, length, heads, size = shape
    gain = random(size if fn is head_norm_and_rope else heads * size, grad=trains)
    return random(*shape, grad=trains), gain, *(random(length, 1, size) for _ in range(2))


CASES = [
    (modulated, (2, 700, 2240)),
    (modulated, (96, 256, 1152)),
    (head_norm_and_rope, (1, 1500, 16, 64)),
    (head_norm_and_rope, (4, 4096, 32, 128)),
    (norm_across_heads_and_rope, (1, 20000, 24, 128)),
]


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize(("fn", "shape"), CASES, ids=[f"{fn.__name__}-{'x'.join(map(str, at))}" for fn, at in CASES])
def test_norm(contest, fn, shape, mode):
    args = arguments(fn, shape, mode == "train")
    call, peer = (with_backward(each) if mode == "train" else each for each in (ours(fn, *args), compiled(fn, *args)))
    contest(call, {"inductor": peer}, 1.0)
