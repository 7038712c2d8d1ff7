"""Results and gradients keep the strides that eager gives them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend

from ...toolchain.sizes import hint_of
from .steps import INPUT, Context, Step, Value, comparable

aten = torch.ops.aten

TAKE_ANY_LAYOUT = {"transpose", "t", "permute", "reshape", "squeeze", "unsqueeze", "alias", "clone"}
_NEW_GRADIENT_LAYOUT = {"linear", "matmul", "einsum", "addmm", "mm", "bmm", "baddbmm", "convolution", "embedding"}


def reference_context(step: Step) -> Context:
    """Under a mask, cuDNN's attention differs from PyTorch's other kernels in its empty rows and its layouts.

    Those others define what eager gives.
    """
    modes = step.context.modes
    if step.name != "scaled_dot_product_attention" or step["attn_mask"] is None or modes.names_sdpa_kernels:
        return step.context
    others = tuple(each for each in modes.sdpa_backends if each != SDPBackend.CUDNN_ATTENTION)
    return dataclasses.replace(step.context, modes=dataclasses.replace(modes, sdpa_backends=others))


def memory_order(tensor: torch.Tensor) -> list[int]:
    """Its axes, the outermost first."""
    sizes = comparable(tensor.shape)
    return sorted(range(tensor.dim()), key=lambda axis: (-hint_of(tensor.stride(axis)), sizes[axis] == 1))


def lie_alike(one: torch.Tensor, other: torch.Tensor, exactly: bool = False) -> bool:
    """Whether the same views work on both; or `exactly`, whether axes of size 1 have equal strides too."""
    triples = zip(*map(comparable, (one.shape, one.stride(), other.stride())), strict=True)
    return all(ours == theirs or (size == 1 and not exactly) for size, ours, theirs in triples)


def may_lie_alike(one: torch.Tensor, other: torch.Tensor) -> bool:
    """At the sizes of this call. Symbolic strides that are spelled differently can still turn out equal."""
    triples = zip(one.shape, one.stride(), other.stride(), strict=True)
    return all(hint_of(ours) == hint_of(theirs) or hint_of(size) == 1 for size, ours, theirs in triples)


def has_exact_example(value: Value) -> bool:
    """Attention's kernels, ours too, keep the query's stride along an axis of size 1, and their fake results do not."""
    return value.step.name != "scaled_dot_product_attention"


def in_order(build: Callable[..., Any], tensor: Any, order: list[int], change: Callable[[Any], Any]) -> Any:
    """`change`, applied to `tensor` with its axes in that order."""
    if order == sorted(order):
        return change(tensor)
    changed = change(build(aten.permute.default, tensor, order))
    return build(aten.permute.default, changed, [order.index(axis) for axis in sorted(order)])


def with_gradient_order(build: Callable[..., Value], value: Value, order: list[int]) -> Value:
    """A view of `value` whose gradient gets that order in memory, since the backward of `select` allocates anew."""
    return in_order(
        build, value, order, lambda each: build(aten.select.int, build(aten.unsqueeze.default, each, 0), 0, 0)
    )


def gradient_layout_shows(value: Value) -> bool:
    """Whether the strides of its gradient can last until that leaves the graph."""
    pending, seen = [value], {value}
    while pending:
        value = pending.pop()
        if value.requires_grad and value.rank > 1 and value.step.name not in _NEW_GRADIENT_LAYOUT:
            if value.step.name == INPUT:
                return True
            pending += [each for each in value.step.inputs if each not in seen]
            seen.update(value.step.inputs)
    return False
