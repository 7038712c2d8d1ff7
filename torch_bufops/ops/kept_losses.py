"""Each token's cross-entropy with its logits kept for backward, as suits few tokens: the gradients would be larger.

Backward's matmuls are PyTorch's own, so a compiler adds up the gradients of a shared weight as it does for plain code.
"""

from functools import partial
from typing import Any

import torch

from ..runtime.native import operators
from ..toolchain.autograd import Derivative
from ..toolchain.torch_private import below_autograd
from .derivatives import final_derivative
from .fused import library
from .loss_steps import Form, ThroughAten, ThroughKernels
from .products import policy, runs_kernels
from .token_losses import is_column_major, token_losses

Tensor = torch.Tensor
logit_slopes = operators._logit_slopes.default


def slopes_through_aten(
    logits: Tensor, statistics: Tensor, labels: Tensor, weights: Tensor, classes: int, *options: Any
) -> Tensor:
    """The gradient of padded logits. `options` are the smoothing and the cap."""
    top, total = statistics
    return ThroughAten(Form(logits.dtype, classes, False, *options)).slopes(logits, top, total, labels, weights)


def _slopes(logits: Tensor, statistics: Tensor, labels: Tensor, weights: Tensor, classes: int, *options: Any) -> Tensor:
    if not runs_kernels("linear_cross_entropy", logits):
        return slopes_through_aten(logits, statistics, labels, weights, classes, *options)
    steps, slopes = ThroughKernels(Form(logits.dtype, classes, False, *options), policy("mk")), torch.empty_like(logits)
    steps.differentiate(logits, *statistics, labels, weights, out=slopes)
    return slopes


class KeptLosses(Derivative):
    """For a matrix of hidden states. It saves only those of the caller's tensors that eager saves.

    The logits are a second result so that, once saved, they lead a second derivative to its error.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, target: Tensor, options: Any) -> Any:
        with below_autograd():
            results = token_losses(x, weight, target, bias, None, [False] * 3, *options, [False] * 2, True)
        (losses, *_, logits, statistics), (wants_x, wants_weight) = results, ctx.needs_input_grad[:2]
        ctx.save_for_backward(x if wants_weight else None, weight if wants_x else None, target, logits, statistics)
        ctx.options, ctx.classes, ctx.column_major = options, weight.shape[0], is_column_major(weight)
        ctx.set_materialize_grads(False)
        return losses, logits

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if upstream is None:
            return (None,) * 5
        (x, weight, target, logits, statistics), (ignore_index, *options) = ctx.saved_tensors, ctx.options
        weights = torch.where(target != ignore_index, upstream, 0)
        slopes = logit_slopes(logits, statistics, target, weights, ctx.classes, *options)[:, : ctx.classes]
        with torch.autocast(slopes.device.type, enabled=False):
            of_x = None if weight is None else slopes @ weight
            of_weight = None if x is None else (x.T @ slopes).T if ctx.column_major else slopes.T @ x
            return of_x, of_weight, slopes.sum(0) if ctx.needs_input_grad[2] else None, None, None


library.impl("_logit_slopes", _slopes, "CompositeExplicitAutograd")
library.impl("_logit_slopes", partial(final_derivative, "linear_cross_entropy", logit_slopes), "Autograd")
