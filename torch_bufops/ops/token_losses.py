"""`bufops::_token_losses`: each token's cross-entropy and the gradients of their weighted sum, by chunks of tokens.

Only one chunk's logits exist at once. They become their own gradient in place, so nothing is computed twice.
"""

from functools import cache
from typing import Any

import torch

from ..runtime.native import operators
from .fused import library
from .loss_steps import Form, ThroughAten, ThroughKernels, padded_logits
from .products import policy, runs_kernels

Tensor = torch.Tensor
token_losses = operators._token_losses.default

CHUNK_TOKENS = 4096  # enough K for the weight gradient to hide the traffic of its fp32 sum
PEAK_WEIGHT = 2.0**14  # lifts small probabilities out of fp16's subnormals while a gradient is in 16 bits


def chunks_save_memory(tokens: int, width: int) -> bool:
    """Whether chunks repay the fp32 sum that they need for the weight's gradient.

    For each class, all tokens at once take 2 * (tokens + width) bytes. Chunks take 4 * width, and beside that either a
    chunk's logits, with a quarter more for their statistics, or the 16-bit gradient.
    """
    return tokens >= width + max(CHUNK_TOKENS * 5 // 4, width)


def _run(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    token_weights: Tensor | None,
    wanted: list[bool],
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
    wide: list[bool],
    keep_logits: bool,
    *,
    simulate: bool = False,
) -> tuple[Tensor, ...]:
    """Returns the losses, the gradients of x, weight and bias, and the padded logits with their rows' statistics.

    `wide` says whether the first two gradients are in fp32 or in the operands' dtype. What is not wanted is empty.
    """
    form, (tokens, width) = Form(x.dtype, len(weight), bias is not None, smoothing, softcap), x.shape
    has_kernels = runs_kernels("linear_cross_entropy", x, simulate) and width > 0
    is_whole = keep_logits or (wanted[1] and not wide[1] and not chunks_save_memory(tokens, width))
    chunk = max(tokens, 1) if is_whole else CHUNK_TOKENS

    def allocate(is_wanted: bool, shape: Any, is_wide: bool) -> Tensor:
        return x.new_empty(shape if is_wanted else 0, dtype=form.wide if is_wide else x.dtype)

    @cache
    def of_weight() -> Tensor:
        """Allocated at its first use, when the first chunk's statistics have been freed."""
        return allocate(wanted[1], weight.shape, wide[1] or tokens > chunk)

    losses, of_x = allocate(True, tokens, True), allocate(wanted[0], x.shape, wide[0])
    of_bias, statistics = allocate(wanted[2], form.classes, True).zero_(), allocate(keep_logits, (2, tokens), True)
    buffer = padded_logits(x[:chunk], form.classes)
    counts = target != ignore_index
    labels = _checked_labels(target, counts, form.classes)
    weights, unit = _normalized(counts, token_weights, form.wide) if any(wanted) and tokens else (losses, losses)
    with torch.autocast(x.device.type, enabled=False):
        for start in range(0, tokens, chunk):
            rows, padded = slice(start, start + chunk), buffer[: tokens - start]
            # Whole chunks recur exactly, and are tuned for their size; any other size varies with the batch.
            varying = "" if len(padded) == CHUNK_TOKENS else "mk"
            steps = ThroughKernels(form, policy(varying)) if has_kernels else ThroughAten(form)
            top, total, score_sum = steps.logits(x[rows], weight, bias, padded)
            logits = padded[:, : form.classes]
            gap = top - form.scores(logits[torch.arange(len(logits), device=x.device), labels[rows]])
            gap = (1 - smoothing) * gap + smoothing * (top - score_sum / form.classes) if smoothing else gap
            torch.add(gap, total.log(), out=losses[rows])
            if keep_logits:
                torch.stack((top, total), out=statistics)
            if any(wanted):
                steps.differentiate(padded, top, total, labels[rows], weights[rows], out=padded)
            if wanted[0]:
                steps.multiply(logits, weight, unit, of_x[rows], add=False)
            if wanted[1]:
                steps.multiply(logits.T, x[rows], unit, of_weight(), add=start > 0)
            if wanted[2]:
                of_bias += logits.sum(0, dtype=form.wide) * unit
            del padded, logits
    buffer = buffer if keep_logits else x.new_empty(0)  # frees the logits before the cast below
    summed = (of_weight() if tokens else of_weight().zero_()).to(form.wide if wide[1] else x.dtype)
    return losses.masked_fill_(~counts, 0), of_x, summed, of_bias, buffer, statistics


def _checked_labels(target: Tensor, counts: Tensor, classes: int) -> Tensor:
    """The labels as indices. To name a wrong one on a GPU we would have to wait for it, so indexing asserts there."""
    labels = torch.where(counts, target, 0)
    if labels.is_cpu and len(wrong := labels[(labels < 0) | (labels >= classes)]):
        raise IndexError(
            f"bufops.linear_cross_entropy: target {int(wrong[0])} is out of bounds; "
            f"pass a class from 0 to {classes - 1}, or make it the ignore_index"
        )
    return labels.masked_fill_(labels < 0, classes)  # a negative index would count from the end


def _normalized(counts: Tensor, token_weights: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each token's weight in units that bring the largest up to PEAK_WEIGHT, and that unit.

    Weights are never scaled down, so a huge, infinite or NaN one costs the other rows nothing.
    """
    weights = counts.to(dtype) if token_weights is None else torch.where(counts, token_weights.to(dtype), 0)
    unit = weights.abs().amax().nan_to_num(PEAK_WEIGHT).clamp(2.0**-100, PEAK_WEIGHT) / PEAK_WEIGHT
    return weights.div_(unit), unit


def is_column_major(weight: Tensor) -> bool:
    return weight.stride(0) == 1 and weight.stride(1) != 1


def by_columns(gradient: Tensor, wanted: bool) -> Tensor:
    """Eager lays the gradient of a column-major weight out like the weight."""
    return gradient.T.contiguous().T if wanted and gradient.dim() == 2 else gradient


library.impl("_token_losses", _run, "CompositeExplicitAutograd")
