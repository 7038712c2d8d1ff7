"""Calls of the four public operators, each with the same function written in plain PyTorch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from support.kernels import random

import torch_bufops  # noqa: F401

bufops = torch.ops.bufops
CLASSES = 203


def gemm_by_hand(a, b, bias=0, residual=0, *, activation="none", alpha=1.0):
    return {"none": lambda x: x, "gelu": F.gelu}[activation](alpha * (a @ b) + bias) + residual


def softmax_by_hand(a, b, bias=0, *, scale=1.0):
    return (scale * (a @ b) + bias).softmax(-1)


def loss_by_hand(x, weight, target, bias=None, **options):
    logits = F.linear(x, weight, bias).to(torch.promote_types(x.dtype, torch.float32))
    losses = F.cross_entropy(logits.flatten(0, -2), target.flatten(), **options)
    return losses.view(target.shape) if losses.dim() else losses


def attention_by_hand(q, k, v, mask=None, *, is_causal=False):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    if is_causal:
        mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device).tril()
    scores = q @ k.mT * q.shape[-1] ** -0.5
    return (scores if mask is None else scores.masked_fill(~mask, -torch.inf)).softmax(-1) @ v


def labels(*shape, device, **_):
    target = torch.randint(CLASSES, shape)
    return target.masked_fill(target % 4 == 0, -100).to(device)


def visible(*shape, device, **_):
    return (torch.rand(shape) < 0.7).index_fill(-1, torch.tensor(0), True).to(device)


@dataclass(frozen=True)
class Case:
    op: Callable
    by_hand: Callable
    shapes: tuple  # a shape, or a function that makes a tensor followed by its shape
    kernel: str

    def arguments(self, device="cpu", dtype=torch.bfloat16, grad=False, batches=None):
        """`batches` has leading sizes for each argument."""
        result = []
        for shape, batch in zip(self.shapes, batches or [()] * len(self.shapes), strict=True):
            make, *sizes = shape if callable(shape[0]) else (random, *shape)
            result.append(make(*batch, *sizes, device=device, dtype=dtype, grad=grad))
        return result


def case(op, by_hand, *shapes, kernel, **options):
    return Case(partial(op, **options), partial(by_hand, **options), shapes, kernel)


gemm = partial(case, bufops.gemm, gemm_by_hand, kernel="bufops_gemm")
softmax = partial(case, bufops.gemm_softmax, softmax_by_hand, kernel="bufops_gemm_softmax", scale=0.25)
attention = partial(case, bufops.attention, attention_by_hand, kernel="bufops_attention")
LAYER = (2, 6, 32), (CLASSES, 32), (labels, 2, 6), (CLASSES,)  # so few tokens that the logits are kept
MANY_TOKENS = (2, 20, 32), (CLASSES, 32), (labels, 2, 20), (CLASSES,)
loss = partial(case, bufops.linear_cross_entropy, loss_by_hand, *LAYER, kernel="bufops_cross_entropy_logits")
long_loss = partial(case, *loss.args[:2], *MANY_TOKENS, **loss.keywords)
QKV = (2, 4, 10, 64), (2, 2, 12, 64), (2, 2, 12, 64)

# The first four are of the kernels that the operators' own tests compile.
CASES = {
    "gemm": gemm((2, 20, 32), (32, 48), (48,), (2, 20, 48), activation="gelu", alpha=0.25),
    "gemm_softmax": softmax((2, 35, 32), (2, 32, 40), (40,)),
    "linear_cross_entropy": loss(),
    "attention": attention(*QKV, is_causal=True),
    "gemm of matrices": gemm((20, 32), (32, 48), (20, 1)),
    "gemm of batches": gemm((2, 20, 32), (2, 32, 48), (2, 1, 48), (20, 48)),
    "gemm_softmax with one matrix": softmax((2, 6, 32), (32, 40), (6, 40)),
    "summed loss": loss(reduction="sum", label_smoothing=0.1),
    "loss for each token": long_loss(reduction="none"),
    "loss of many tokens": long_loss(),
    "attention with padding": attention(*QKV, (visible, 2, 1, 1, 12)),
    "attention with one mask": attention(*QKV, (visible, 10, 12)),
}
OPERATORS = list(CASES)[:4]
