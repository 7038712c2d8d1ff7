"""`bufops::_fused_attention`: any variant as one differentiable operator, for the backend and the public operator."""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch

from ..kernels.attention.call import attend
from ..kernels.attention.problem import Operands
from ..kernels.attention.summarize import summarize
from ..kernels.attention.variant import parse_variant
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

_library = torch.library.Library("bufops", "FRAGMENT")
_library.define(
    "_packed_attention_backward(Tensor gradient, Tensor query, Tensor key, Tensor value, Tensor result, "
    "Tensor statistics, Tensor? mask, Tensor? summary, Tensor? seeds, Tensor[] inputs, str variant) -> Tensor"
)
packed_attention_backward = operators._packed_attention_backward.default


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
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Sequence[Tensor | None],
    inputs: Sequence[Tensor] | None,
    heads_inner: bool,
    sinks: Tensor | None = None,
    seeds: Tensor | None = None,
) -> Operands[Tensor]:
    out = allocate(q, v.shape[3], heads_inner)
    statistics = q.new_empty((*q.shape[:2], 2, q.shape[2]), dtype=torch.float32)
    return Operands(q, k, v, out, statistics, (), _given(*mask), tuple(inputs or ()), _given(sinks), _given(seeds))


def backward_operands(forward: Operands[Tensor], gradient: Tensor, heads_inner: bool) -> Operands[Tensor]:
    results = (allocate(each, each.shape[3], heads_inner) for each in forward[:3])
    of_sinks = (gradient.new_empty((*gradient.shape[:3], 1), dtype=torch.float32) for _ in forward.sinks)
    return forward._replace(gradients=(gradient, *results), sinks=(*forward.sinks, *of_sinks))


def with_bias_gradient(tensors: Operands[Tensor], variant: str, learned: int) -> tuple[str, Operands[Tensor]]:
    """The variant and operands of a backward pass that also finds the gradient of the input with this number."""
    skips_blocks = parse_variant(variant).has_window or tensors.mask
    new = tensors.inputs[learned].new_zeros if skips_blocks else tensors.inputs[learned].new_empty
    return _learning(variant, learned), tensors._replace(of_bias=(new((*tensors.q.shape[:3], tensors.k.shape[2])),))


@lru_cache(maxsize=1024)
def _learning(variant: str, learned: int) -> str:
    return str(replace(parse_variant(variant), learned=learned))


def _given(*tensors: Tensor | None) -> tuple[Tensor, ...]:
    return tuple(each for each in tensors if each is not None)


def _forward(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    *mask, sinks, seeds, inputs, variant, heads_inner = rest
    tensors = forward_operands(q, k, v, mask, inputs, heads_inner, sinks, seeds)
    attend(variant, tensors)
    return tensors.out, tensors.statistics


def _backward(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, statistics: Tensor, *rest: Any) -> Any:
    *mask, sinks, seeds, inputs, variant, heads_inner, learned = rest
    sides = _given(*mask), tuple(inputs or ()), _given(sinks), _given(seeds)
    forward = Operands(q, k, v, out, statistics.contiguous(), (), *sides)
    tensors = backward_operands(forward, gradient, heads_inner)
    if learned is not None:
        variant, tensors = with_bias_gradient(tensors, variant, learned)
    attend(variant, tensors)
    optional = tensors.sinks[1:], tensors.of_bias
    return *tensors.gradients[1:], *(each[0] if each else statistics.new_empty((*q.shape[:3], 0)) for each in optional)


def _allocate_packed(_: Tensor, q: Tensor, *_rest: Any) -> Tensor:
    batches, heads, length, size = q.shape
    return q.new_empty(batches, length, 3, heads, size)


def _packed_backward(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, *rest: Any) -> Tensor:
    """For q, k and v of one shape. Their gradients lie side by side for each token, as one projection made them."""
    statistics, *mask, seeds, inputs, variant = rest
    packed = _allocate_packed(gradient, q)
    gradients = gradient, *packed.permute(2, 0, 3, 1, 4)
    sides = _given(*mask), tuple(inputs or ()), (), _given(seeds)
    attend(variant, Operands(q, k, v, out, statistics.contiguous(), gradients, *sides))
    return packed


class _Attention(Derivative):
    """`sides` are the mask, its summary, the sinks and the seeds, and then the inputs of the score function."""

    @staticmethod
    def forward(ctx: Any, options: tuple[Any, ...], q: Tensor, k: Tensor, v: Tensor, *sides: Tensor | None) -> Any:
        result, statistics = redispatch(fused_attention, q, k, v, *sides[:4], sides[4:], *options)
        ctx.options = options
        ctx.save_for_backward(q, k, v, result, statistics, *sides)
        ctx.mark_non_differentiable(statistics)
        ctx.set_materialize_grads(False)
        return result, statistics

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
        wants_mask, _summary, wants_sinks, _seeds, *wants_inputs = ctx.needs_input_grad[4:]
        learned = [index for index, wanted in enumerate(wants_inputs) if wanted]
        if wants_mask or len(learned) > 1:  # only an outer level of torch.func can want this unnoticed
            raise RuntimeError("bufops.attention: attn_mask has no gradient outside the innermost torch.func.grad")
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        q, k, v, result, statistics, mask, summary, sinks, seeds, *inputs = ctx.saved_tensors
        *results, of_rows, of_scores = fused_attention_backward(
            gradient,
            q,
            k,
            v,
            result,
            statistics,
            mask,
            summary,
            sinks,
            seeds,
            inputs,
            *ctx.options,
            next(iter(learned), None),
        )
        of_sinks = of_rows.sum_to_size(sinks.shape).to(sinks.dtype) if wants_sinks else None
        of_inputs = (of_scores.sum_to_size(each.shape) if at in learned else None for at, each in enumerate(inputs))
        return None, *results, None, None, of_sinks, None, *of_inputs


def _with_autograd(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> Any:
    mask, summary, sinks, seeds, inputs, *options = rest
    if needs_derivative(q, k, v, mask, sinks, *inputs):
        return _Attention.apply(tuple(options), q, k, v, mask, summary, sinks, seeds, *inputs)
    with below_autograd():
        return fused_attention(q, k, v, *rest)


library.impl("_fused_attention", _forward, "CompositeExplicitAutograd")
library.impl("_fused_attention", _with_autograd, "Autograd")
library.impl("_fused_attention_backward", _backward, "CompositeExplicitAutograd")
library.impl("_fused_attention_backward", partial(final_derivative, "attention", fused_attention_backward), "Autograd")
_library.impl("_packed_attention_backward", _packed_backward, "CompositeExplicitAutograd")
_library.impl("_packed_attention_backward", _allocate_packed, "Meta")
library.impl("_summarize_mask", summarize, "CompositeExplicitAutograd")
for _op in (fused_attention, fused_attention_backward, summarize_mask):
    register_batching(_op, batched_attention)
