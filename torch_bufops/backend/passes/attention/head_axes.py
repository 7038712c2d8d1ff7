"""Grouped queries that are written with five axes: [batch, key head, member of its group, length, head size]."""

from dataclasses import dataclass
from typing import Any

import torch

from ....epilogue.builder import Unsupported
from ...dynamo import Build, Value
from ...dynamo.steps import comparable
from .found import Found

aten = torch.ops.aten
RANK = 5


@dataclass(frozen=True)
class HeadAxes:
    """Axes 1 and 2 of the tensors that have five. The kernel takes them as one, in which a group's heads are a run."""

    sizes: tuple[Any, ...] = ()
    swapped: bool = False  # the member comes before the key head

    @classmethod
    def of(cls, found: Found) -> "HeadAxes":
        result = [found.result.example.shape[found.result_axes.index(axis)] for axis in range(found.result.rank)]
        batches = [found.products.example.shape[:-2], found.frame.example.shape[:-2], result[:-2]]
        most = max(*map(len, batches), *(len(operand.axes) - 2 for operand in found.operands))
        if most < RANK - 2:
            return cls()
        if most > RANK - 2 or found.is_call:
            raise Unsupported("it has too many batch axes")
        batch, *sizes = max(batches, key=len)
        swapped = any(_lacks(each, 1, sizes) and not _lacks(each, 2, sizes) for each in _key_shapes(found))
        allowed = [(batch, *sizes)] if swapped else [(batch, *sizes), (batch, sizes[0] * sizes[1])]
        if not set(map(comparable, batches)) <= set(map(comparable, allowed)):
            raise Unsupported("it regroups three batch axes")
        if swapped and any(_lacks(each, 2, sizes) and not _lacks(each, 1, sizes) for each in _key_shapes(found)):
            raise Unsupported("its keys and values are shared along different axes")
        return cls(tuple(sizes), swapped)

    def merged_sizes(self, scores: Value) -> tuple[Any, ...]:
        """Of the batch axes."""
        shape = scores.example.shape
        return (shape[0], shape[1] * shape[2]) if scores.rank == RANK else tuple(shape[:-2])

    def merged(self, build: Build, value: Value) -> Value:
        return build(aten.flatten.using_ints, self._ordered(build, value), 1, 2) if value.rank == RANK else value

    def merged_side(self, build: Build, value: Value) -> Value:
        """A side has either one head or all of them."""
        if value.shape[1:3] != (1, 1):
            value = build(aten.expand.default, value, [-1, *self.sizes, -1, -1])
        return self.merged(build, value)

    def split(self, build: Build, value: Value) -> Value:
        sizes = self.sizes[::-1] if self.swapped else self.sizes
        return self._ordered(build, build(aten.unflatten.int, value, 1, list(sizes)))

    def _ordered(self, build: Build, value: Value) -> Value:
        return build(aten.transpose.int, value, 1, 2) if self.swapped else value


def _key_shapes(found: Found) -> list[list[Any]]:
    """Of the keys and the values, if they have five axes."""
    operands = (each for each in found.operands[1:] if len(each.axes) == RANK)
    return [[1 if axis is None else each.value.shape[axis] for axis in each.axes] for each in operands]


def _lacks(shape: list[Any], axis: int, sizes: list[Any]) -> bool:
    return shape[axis] != comparable(sizes)[axis - 1]
