"""The kernel's four-dimensional operands, made from the graph's tensors by views."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ....epilogue.builder import Unsupported
from ...dynamo import Build, Value
from ...dynamo.steps import comparable
from ..masks.grouped_queries import NATURAL, unrepeated
from .found import Found, Side
from .head_axes import HeadAxes
from .products import Oriented

aten = torch.ops.aten
RANK = 4


def ungrouped(found: Found) -> Found:
    """`found`, with its keys and values as they were before being repeated for each query head, if they were."""
    q, k, v = found.operands
    axes = tuple(axis for axis in k.axes if axis is not None)
    if not len(axes) == len(k.axes) == RANK or v.axes != NATURAL or found.batch != found.products.shape[:-2]:
        return found
    if not (originals := unrepeated(found.rewrite, k.value, v.value, axes)):
        return found
    return replace(found, operands=(q, Oriented(originals[0], NATURAL), Oriented(originals[1], NATURAL)))


def attending(found: Found) -> list[Value]:
    """q, k and v as [batch, heads, length, head size], in the result's dtype."""
    build, dtype, heads = found.rewrite, found.dtype, HeadAxes.of(found)
    batch, grouping = heads.merged_sizes(found.frame), heads.merged_sizes(found.products)
    tensors = [heads.merged(build, operand.view(build)) for operand in found.operands]
    tensors = [each if each.dtype == dtype else build(aten.to.dtype, each, dtype) for each in tensors]
    q, k, v = (_with_rank(build, each if each.rank == len(batch) + 2 else _regrouped(found, each)) for each in tensors)
    if not _agree(q.example.shape[:2], (1, 1, *batch)[-2:]):
        raise Unsupported("its queries are broadcast over its batch axes")
    if not _agree([*k.example.shape[1:3], q.example.shape[3]], [*v.example.shape[1:3], k.example.shape[3]]):
        raise Unsupported("its keys and values differ in their heads or length, or its queries and keys in size")
    if k.shape[:2] != q.shape[:2] and comparable(batch) != comparable(grouping):
        raise Unsupported("it regroups batch axes that the keys broadcast")
    if {k.shape[0], v.shape[0]} - {1, q.shape[0]}:
        raise Unsupported("it regroups the batch axes between its products")
    if k.shape[0] != q.shape[0] or v.shape[0] != q.shape[0]:
        k, v = (build(aten.expand.default, each, [q.example.shape[0], -1, -1, -1]) for each in (k, v))
    return [q, k, v]


def beside_scores(found: Found, side: Side) -> Value:
    """A mask or an input of the score function, as it broadcasts against [batch, heads, query, key]."""
    once, value, device = found.rewrite.once, side.value, found.result.example.device
    if side.folded and len(found.batch) == 2 and value.rank == 3 and value.shape[0] != 1:
        value = once(aten.unflatten.int, value, 0, list(found.frame.example.shape[:2]))
    if len(found.batch) == 3:
        value = HeadAxes.of(found).merged_side(once, _with_rank(once, value, RANK + 1))
    if value.example.device != device:
        value = once(aten._to_copy.default, value, device=device)
    return _with_rank(once, value)


def as_result(found: Found, result: Value) -> Value:
    """The kernel's result with the axes and type of the value that it replaces."""
    build, axes = found.rewrite, list(found.result_axes)
    natural = [found.result.example.shape[axes.index(axis)] for axis in range(len(axes))]
    if len(natural) > RANK:
        result = HeadAxes.of(found).split(build, result)
    result = result if result.shape == comparable(natural) else build(aten.reshape.default, result, natural)
    result = result if result.dtype == found.result.dtype else build(aten.to.dtype, result, found.result.dtype)
    return result if axes == sorted(axes) else build(aten.permute.default, result, axes)


def _agree(sizes: Sequence[Any], others: Sequence[Any]) -> bool:
    """Equal sizes can have different symbols, as a cache's past keys and values do. The graph then gets a guard."""
    return all(guard_or_false(size == other) for size, other in zip(sizes, others, strict=True))


def _with_rank(build: Build, value: Value, rank: int = RANK) -> Value:
    while value.rank < rank:
        value = build(aten.unsqueeze.default, value, 0)
    return value


def _regrouped(found: Found, value: Value) -> Value:
    """[batch * heads] as [batch, heads], or the reverse."""
    own, wanted = value.example.shape, found.frame.example.shape[:-2]
    if len(set(comparable([math.prod(own[:-2]), math.prod(wanted)]))) > 1:
        raise Unsupported("it regroups batch axes that an operand broadcasts")
    return found.rewrite(aten.reshape.default, value, [*wanted, *own[-2:]])
