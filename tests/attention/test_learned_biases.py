"""The gradient of a bias on the scores, as in T5 and Swin."""

import pytest
import torch
from attention_support import INF, check_compiled, positions, qkv, sdpa
from support import judge
from support.graphs import kernels_by_definition, outline, rewrites_only
from support.kernels import random

slow = pytest.mark.slow


def as_in_t5(q, k, v, table):
    i, j = positions(q, k)
    bias = torch.nn.functional.embedding((j - i).clamp(-8, 7) + 8, table).permute(2, 0, 1)[None]
    return ((q @ k.mT / 8 + bias.masked_fill(j > i, -INF)).float().softmax(-1).to(v.dtype)) @ v


def as_in_swin(q, k, v, bias):
    i, j = positions(q, k)
    shifted = torch.where(i // 50 == j // 50, 0.0, -100.0).to(q.dtype)
    return (q @ k.mT / 8 + bias[None] + shifted).softmax(-1) @ v


def called(q, k, v, bias):
    return sdpa(q, k, v, bias)


def capped_and_causal(q, k, v, bias):
    i, j = positions(q, k)
    return (torch.tanh((q @ k.mT / 8 + bias) / 4) * 4).masked_fill(j > i, -INF).softmax(-1) @ v


def padded(q, k, v, bias):
    hidden = v[:, :1, None, :, 0] > 1
    return (q @ k.mT / 8 + bias).masked_fill(hidden | (positions(q, k)[1] > 100), -INF).softmax(-1) @ v


def tempered(q, k, v, temperature):
    return (q @ k.mT / 8 * temperature).softmax(-1) @ v


CASES = [
    (as_in_swin, (2, 150, 200)),
    (as_in_t5, (16, 2)),
    (called, (2, 150, 200)),
    (capped_and_causal, (2, 1, 150, 200)),
    (padded, (150, 200)),
    (tempered, (2, 150, 1)),
]


@pytest.mark.parametrize(("fn", "shape"), CASES[:3])
def test_the_rewrite(fn, shape, monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    with kernels_by_definition(), rewrites_only() as graphs:
        judge.check("bufops", fn, (*qkv("cpu", 150, 200, batch=2, grad=True), random(*shape, grad=True)))
    assert "_fused_attention_backward" in outline(graphs[-1])


@slow
@pytest.mark.parametrize(("fn", "shape"), CASES)
def test_gradient(device, fn, shape):
    check_compiled(fn, (*qkv(device, 150, 200, batch=2, grad=True), random(*shape, device=device, grad=True)))


@slow
def test_only_the_bias_learns_with_odd_and_few_keys(device):
    """On a GPU, eager's own backward raises for such a call, so there the attention is written out."""
    fn, shape = (called, (1, 2, 49, 49)) if device == "cpu" else (as_in_swin, (2, 49, 49))
    check_compiled(fn, (*qkv(device, 49, batch=3), random(*shape, device=device, grad=True)))
