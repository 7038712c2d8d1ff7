"""`bufops::_fused_attention`: any recipe as one differentiable operator, for the backend and the public operator."""

from collections.abc import Sequence
from typing import Any

import torch

from ..runtime.attention.call import attend
from ..runtime.attention.problem import Operands
from ..runtime.attention.summary import summarize
from ..runtime.native import operators
from ..toolchain.torch_private import below_autograd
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


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(options: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor, *sides: Tensor | None) -> Any:
        with below_autograd():
            return fused_attention(q, k, v, *sides[:2], sides[2:], *options)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.options = inputs[0]
        ctx.save_for_backward(*inputs[1:4], *output, *inputs[4:])
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        saved, (recipe, heads_inner, orders) = ctx.saved_tensors, ctx.options
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        results = list(fused_attention_backward(gradient, *saved[:7], saved[7:], recipe, heads_inner))
        # The backend asks for the layouts that the code it replaced gave, where a user could see them.
        for index, order in enumerate(orders.split(",")):
            if order:
                results[index] = in_order(results[index], [int(axis) for axis in order])
        return None, *results, *(None for _ in saved[5:])


def _with_autograd(q: Tensor, k: Tensor, v: Tensor, mask: Any, summary: Any, inputs: Any, *options: Any) -> Any:
    if torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return _Attention.apply(options, q, k, v, mask, summary, *inputs)
    with below_autograd():
        return fused_attention(q, k, v, mask, summary, inputs, *options)


library.impl("_fused_attention", _forward, "CompositeExplicitAutograd")
library.impl("_fused_attention", _with_autograd, "Autograd")
library.impl("_fused_attention_backward", _backward, "CompositeExplicitAutograd")
library.impl("_summarize_mask", summarize, "CompositeExplicitAutograd")
