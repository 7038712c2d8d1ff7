"""`bufops::_logit_gradients`: the backward pass of a linear layer and its cross-entropy, from logits that were kept."""

from functools import partial
from typing import Any

import torch

from ..kernels.gemm.call import kernel_for
from ..runtime.native import operators
from ..runtime.views import ALIGNED_COLUMNS
from ..toolchain.torch_private import watch_for_writes
from .derivatives import final_derivative
from .fused import library, run_epilogue
from .loss_steps import Form, gradient_spec, padded_logits, product_spec
from .products import policy
from .token_losses import CHUNK_TOKENS, by_columns, is_column_major

Tensor = torch.Tensor
logit_gradients = operators._logit_gradients.default


def _run(
    x: Tensor,
    weight: Tensor,
    logits: Tensor,
    rows: list[Tensor],
    addend: Tensor | None,
    wanted: list[bool],
    dynamic: bool,
) -> tuple[Tensor, ...]:
    """`rows` are each token's largest logit, total, weight and label. `addend` is a further gradient of the logits."""
    (top, total, weights, labels), classes = rows, logits.shape[1]
    padded = padded_logits(logits, classes)
    gradient, whole = padded[:, :classes], classes // ALIGNED_COLUMNS * ALIGNED_COLUMNS
    spec = gradient_spec(Form(logits.dtype, classes), addend is not None)
    terms = top, weights / total, weights
    # Apart from the last few, the columns can be stored 16 bytes at a time.
    for columns in (slice(0, whole), slice(whole, classes)):
        addends = [] if addend is None else [addend[:, columns]]
        tensors = logits[:, columns], *terms, (labels - columns.start).int(), *addends, gradient[:, columns]
        run_epilogue(spec, policy("m" * dynamic), *tensors)

    def product(a: Tensor, b: Tensor, like: Tensor, wants: bool, varying: str) -> Tensor:
        result = like.new_empty(like.shape if wants else 0)
        if wants:
            kernel = kernel_for(product_spec(a.dtype, like.dtype, add=False), policy(varying * dynamic))
            kernel(a, b.to(a.dtype), total.new_ones(()), result)
        return result

    of_bias = padded.sum(0, dtype=torch.float32)[:classes] if wanted[2] else total.new_empty(0)
    return product(gradient, weight, x, wanted[0], "m"), product(gradient.T, x, weight, wanted[1], "k"), of_bias


class KeptLogits(torch.autograd.Function):
    """Ties a loss and its logits, both computed without autograd, to the layer's operands.

    A compiled backward would be handed a whole matrix of zeros for logits that nobody differentiates. This one is not.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
        loss, logits, shown, top, total, target, ctx.settings = rest
        ctx.set_materialize_grads(False)
        # Eager saves no logits, so the caller may write to them. Backward then computes them again.
        ctx.save_for_backward(x, weight, bias, logits.data, top, total, target)
        ctx.logits_changed = watch_for_writes(logits)
        return loss.detach(), shown.detach()

    @staticmethod
    def backward(ctx: Any, of_loss: Tensor | None, of_logits: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight, bias, logits, top, total, target = ctx.saved_tensors
        ignore_index, reduction, dynamic = ctx.settings
        wanted, labels, matrix = ctx.needs_input_grad[:3], target.reshape(-1), (len(top), logits.shape[-1])
        if of_loss is None and of_logits is None:
            return (None,) * len(ctx.needs_input_grad)
        gradients: list[Any]
        of_logits = None if of_logits is None else of_logits.to(logits.dtype)
        if of_loss is None:
            gradients = _plain_gradients(x, weight, of_logits, wanted)
        else:
            if ctx.logits_changed():
                logits, top, total = _logits_again(x, weight, bias)
            counts, upstream = labels != ignore_index, of_loss.reshape(-1).float()
            weights = torch.where(counts, upstream / counts.sum() if reduction == "mean" else upstream, 0)
            addend = None if of_logits is None else of_logits.reshape(matrix)
            operands = x.reshape(len(top), x.shape[-1]), weight, logits.reshape(matrix)
            rows = [top.reshape(-1), total.reshape(-1), weights, labels]
            of_x, *others = logit_gradients(*operands, rows, addend, list(wanted), dynamic)
            gradients = [of_x.view(x.shape) if wanted[0] else None, *others]
        gradients[1] = wanted[1] and by_columns(gradients[1], is_column_major(weight))
        return *(each if wants else None for each, wants in zip(gradients, wanted, strict=True)), *[None] * 7


def attach_backward(
    x: Tensor,
    weight: Tensor,
    bias: Any,
    loss: Tensor,
    logits: Tensor,
    shown: Tensor,
    top: Tensor,
    total: Tensor,
    target: Tensor,
    settings: Any,
) -> tuple[Tensor, Tensor]:
    """`KeptLogits` as a function, which a graph can name. The caller gets `shown`: the logits, or a wider copy."""
    return KeptLogits.apply(x, weight, bias, loss, logits, shown, top, total, target, settings)


def _logits_again(x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """With their rows' statistics, since another kernel may round them differently."""
    with torch.autocast(x.device.type, enabled=False):
        logits = torch.nn.functional.linear(x, weight, bias).flatten(0, -2)
    top = logits.amax(-1, keepdim=True).float()
    chunks = zip(logits.split(CHUNK_TOKENS), top.split(CHUNK_TOKENS), strict=True)
    return logits, top, torch.cat([(rows - own).exp_().sum(-1) for rows, own in chunks])


def _plain_gradients(x: Tensor, weight: Tensor, of_logits: Any, wanted: Any) -> list[Any]:
    rows, dtype = of_logits.reshape(-1, len(weight)), of_logits.dtype
    return [
        wanted[0] and of_logits @ weight.to(dtype),
        wanted[1] and rows.T @ x.reshape(len(rows), x.shape[-1]).to(dtype),
        wanted[2] and rows.sum(0),
    ]


library.impl("_logit_gradients", _run, "CompositeExplicitAutograd")
library.impl("_logit_gradients", partial(final_derivative, "linear_cross_entropy", logit_gradients), "Autograd")
