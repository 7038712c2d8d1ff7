"""`bufops::_fused_attention`: any recipe as one differentiable operator, for the backend and the public operator."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ..kernels.attention.call import attend
from ..kernels.attention.problem import Operands
from ..kernels.attention.summarize import summarize
from ..runtime.native import operators
from ..toolchain.autograd import Derivative, needs_derivative, redispatch
from ..toolchain.torch_private import below_autograd
from .batching import batched_attention, register_batching
from .derivatives import final_derivative
from .fused import library

Tensor = torch.Tensor
fused_attention = operators._fused_attention.default
fused_attention_backward = operators._fused_attention_backward.default
summarize_mask = operators._summarize_mask.default


def in_order(tensor: Tensor, order: Sequence[int]) -> Tensor:
    """`tensor`, dense in memory with its dimensions in `order`, outermost first."""
    return tensor.permute(*order).contiguous().permute(*map(list(order).index, range(len(order))))


def allocate(like: Tensor, size: int, heads_inner: bool) -> Tensor:
    batches, heads, length, _ = like.shape
    shape = (batches, heads, length, size)
    if not heads_inner:
        return like.new_empty(shape)
    row = max(size, 1)
    return like.new_empty_strided(shape, (max(length, 1) * max(heads, 1) * row, row, max(heads, 1) * row, 1))


def forward_operands(
    q: Tensor, k: Tensor, v: Tensor, mask: Sequence[Tensor | None], inputs: Sequence[Tensor] | None, heads_inner: bool
) -> Operands[Tensor]:
    statistics = q.new_empty((*q.shape[:2], 2, q.shape[2]), dtype=torch.float32)
    given = tuple(each for each in mask if each is not None)
    return Operands(q, k, v, allocate(q, v.shape[3], heads_inner), statistics, (), given, tuple(inputs or ()))


def _forward(
    q: Tensor, k: Tensor, v: Tensor, mask: Any, summary: Any, inputs: Any, recipe: str, heads_inner: bool, _: str
) -> tuple[Tensor, Tensor]:
    tensors = forward_operands(q, k, v, (mask, summary), inputs, heads_inner)
    attend(recipe, tensors)
    return tensors.out, tensors.statistics


def _backward(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, statistics: Tensor, *rest: Any) -> Any:
    *mask, inputs, recipe, heads_inner = rest
    results = tuple(allocate(each, each.shape[3], heads_inner) for each in (q, k, v))
    given = tuple(each for each in mask if each is not None)
    gradients = (gradient, *results)
    attend(recipe, Operands(q, k, v, out, statistics.contiguous(), gradients, given, tuple(inputs or ())))
    return results


class _Attention(Derivative):
    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor, *sides: Tensor | None) -> Any:
        result, statistics = redispatch(fused_attention, q, k, v, *sides[:2], sides[2:], *options)
        ctx.options = options
        ctx.save_for_backward(q, k, v, result, statistics, *sides)
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        return result, statistics

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        if any(ctx.needs_input_grad[4:]):  # only an outer level of torch.func can want this unnoticed
            raise RuntimeError("bufops.attention: attn_mask has no gradient outside the innermost torch.func.grad")
        saved, (recipe, heads_inner, _unused) = ctx.saved_tensors, ctx.options
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        results = fused_attention_backward(gradient, *saved[:7], saved[7:], recipe, heads_inner)
        return None, *results, *(None for _ in saved[5:])


def _with_autograd(q: Tensor, k: Tensor, v: Tensor, mask: Any, summary: Any, inputs: Any, *options: Any) -> Any:
    if needs_derivative(q, k, v, mask):
        return _Attention.apply(options, q, k, v, mask, summary, *inputs)
    with below_autograd():
        return fused_attention(q, k, v, mask, summary, inputs, *options)


library.impl("_fused_attention", _forward, "CompositeExplicitAutograd")
library.impl("_fused_attention", _with_autograd, "Autograd")
library.impl("_fused_attention_backward", _backward, "CompositeExplicitAutograd")
library.impl("_fused_attention_backward", partial(final_derivative, "attention", fused_attention_backward), "Autograd")
library.impl("_summarize_mask", summarize, "CompositeExplicitAutograd")
for _op in (fused_attention, fused_attention_backward, summarize_mask):
    register_batching(_op, batched_attention)
