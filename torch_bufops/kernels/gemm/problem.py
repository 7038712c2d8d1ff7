"""A spec together with the geometry of one call."""

import itertools
import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch

from ...epilogue.spec import Operand, Output, Spec
from ...runtime.views import View
from ..access import Passed, Reached

_GROUPED = {"mn": "", "gm": "n", "gn": "m"}
INDEX_LIMIT = 2**31 - 2**10  # TMA coordinates are 32-bit, and a tile may hang over the edge


@dataclass(frozen=True)
class Problem:
    spec: Spec
    views: tuple[View, ...]
    device: torch.device

    def __post_init__(self) -> None:
        if max(self.batches, self.rows, self.columns, *self.depths) > INDEX_LIMIT:
            raise ValueError(f"bufops: sizes {self.sizes} are too large; each must be at most {INDEX_LIMIT}")
        if any(each.span > INDEX_LIMIT for each in self.block_scales):
            raise ValueError(f"bufops: block scales span more than {INDEX_LIMIT} elements; make them contiguous")

    @property
    def a(self) -> tuple[View, ...]:
        return self.views[: self.spec.k_segments]

    @property
    def b(self) -> tuple[View, ...]:
        return self.views[self.spec.k_segments : self.spec.first_input]

    @property
    def batches(self) -> int:
        return self.a[0].shape[0] if len(self.a[0].shape) == 3 else 1

    @property
    def rows(self) -> int:
        return self.a[0].shape[-2]

    @property
    def columns(self) -> int:
        return self.b[0].shape[-1]

    @property
    def depths(self) -> tuple[int, ...]:
        return tuple(a.shape[-1] for a in self.a)

    @property
    def sizes(self) -> dict[str, int]:
        return {"b": self.batches, "m": self.rows, "n": self.columns, "k": sum(self.depths)}

    @property
    def flops(self) -> int:
        """Of one N segment."""
        return 2 * math.prod(self.sizes.values())

    @property
    def first_output(self) -> int:
        return self.spec.operand_count

    @cached_property
    def inputs(self) -> tuple[Reached | Passed, ...]:
        """Those of the generic spec."""
        return *self.input_tensors, *map(Passed, self.spec.numbers)

    @cached_property
    def input_tensors(self) -> tuple[Reached, ...]:
        views = self.views[self.spec.first_input : self.spec.offsets_position]
        return tuple(Reached(_typed(view, kind), kind.axes) for view, kind in zip(views, self.spec.inputs, strict=True))

    @cached_property
    def outputs(self) -> tuple[Reached, ...]:
        """One for each of `spec.stored`."""
        pairs = zip(self.views[self.first_output :], self.spec.outputs, strict=True)
        return tuple(tile for view, kind in pairs for tile in self._reach_output(view, kind))

    @property
    def block_scales(self) -> tuple[View, ...]:
        """Of `a` and of each `b`, all with K along the last axis."""
        views = (self.views[position] for position in self.spec.block_scale_positions)
        return tuple(view.transposed() if index else view for index, view in enumerate(views))

    def _reach_output(self, view: View, kind: Output) -> list[Reached]:
        """One that lies in a larger tensor may come with several dimensions for an axis."""
        if len(view.shape) <= len(kind.axes):
            return _stored(_typed(view, kind), kind)
        counts = itertools.accumulate(view.shape, operator.mul)
        axes = "".join("bmn"[(count > self.batches) + (count > self.batches * self.rows)] for count in counts)
        return [Reached(view, axes, stored=True)]

    def b_of(self, k_segment: int) -> tuple[View, ...]:
        return self.b[k_segment * self.spec.n_segments :][: self.spec.n_segments]


def tensor_ranges(problems: Sequence[Problem]) -> list[slice]:
    """Where each problem's tensors lie, in a list of those of all."""
    ends = itertools.accumulate((len(problem.views) for problem in problems), initial=0)
    return list(itertools.starmap(slice, itertools.pairwise(ends)))


def _stored(view: View, kind: Output) -> list[Reached]:
    if kind.parts:
        places, sizes = [part.place for part in kind.parts], kind.part_sizes(view.shape)
        dense = View.dense(view.source, view.dtype, [sizes[places.index(place)] for place in sorted(places)])
        permuted = replace(view, shape=tuple(sizes), strides=tuple(dense.strides[place] for place in places))
        return [Reached(permuted, "".join(part.axis for part in kind.parts), True)]
    if kind.axes.endswith("mp"):
        return [Reached(view, kind.axes.replace("p", "n"), True, halved=True)]
    grouped = _GROUPED[kind.axes[-2:]]
    return [
        Reached(each, kind.axes.replace("g", grouped), True, grouped) for each in view.column_parts(len(kind.values))
    ]


def _typed(view: View, kind: Operand) -> View:
    if view.dtype != kind.dtype or len(view.shape) != len(kind.axes):
        raise ValueError(f"bufops: a {view.dtype} tensor of shape {view.shape} was passed for {kind}")
    return view
