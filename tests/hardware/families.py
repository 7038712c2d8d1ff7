"""A ragged call of each kind of kernel, long enough to wrap its rings. As a script, it makes each call once."""

import os
from functools import partial

import torch
import torch.nn.functional as F
from support import kernels

import torch_bufops  # noqa: F401

ops = torch.ops.bufops


def with_gradients(op, *args, **options):
    result = op(*args, **options)
    leaves = [each for each in args if each.requires_grad]
    return result.detach(), *torch.autograd.grad(result, leaves, torch.ones_like(result))


def block(x, up, bias, down):
    return x + F.linear(F.gelu(F.linear(x, up, bias)), down)


def normed(x, w, bias, gain):
    return F.layer_norm(F.linear(x, w, bias), gain.shape, gain)


def siblings(x, one, other):
    return torch.cat([F.linear(x, one).relu().flatten(), F.linear(x, other).flatten()])


def families(device):
    """By name, functions that return tuples of tensors."""
    random, leaf = partial(kernels.random, device=device, scale=0.3), partial(kernels.random, device=device, grad=True)
    labels, padding = torch.arange(200, device=device), torch.arange(700, device=device) < 550
    calls = {
        "gemm": (ops.gemm, leaf(4600, 328), leaf(328, 1032), random(1032), random(4600, 1032)),
        "split_k": (ops.gemm, leaf(72, 8200), random(8200, 136)),
        "unaligned": (ops.gemm, leaf(3, 70, 35), random(3, 35, 67)),
        "softmax": (ops.gemm_softmax, leaf(200, 72), random(72, 200)),
        "loss": (ops.linear_cross_entropy, leaf(200, 72), leaf(403, 72), labels),
        "attention": (partial(ops.attention, is_causal=True), *(leaf(2, 2, 700, 64) for _ in "qkv")),
        "masked_attention": (ops.attention, *(leaf(1, 2, 700, 128) for _ in "qkv"), padding),
        "backend": (torch.compile(block, backend="bufops"), leaf(200, 72), leaf(264, 72), leaf(264), leaf(72, 264)),
        "norm": (torch.compile(normed, backend="bufops"), leaf(2203, 72), random(328, 72), leaf(328), leaf(328)),
        "siblings": (torch.compile(siblings, backend="bufops"), leaf(200, 72), random(264, 72), random(72, 72)),
    }
    return {name: partial(with_gradients, *call) for name, call in calls.items()}


if __name__ == "__main__":
    os.environ["BUFOPS_FORCE"] = "1"
    torch.use_deterministic_algorithms(True, warn_only=True)  # timing under a sanitizer would take minutes
    for name, call in families("cuda").items():
        print(name, all(bool(each.isfinite().all()) for each in call()))
