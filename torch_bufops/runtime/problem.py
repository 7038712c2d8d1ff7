"""A spec together with the geometry of one call."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from ..epilogue.spec import SPANS, Operand, Output, Spec
from ..kernels.config import Access
from ..toolchain.descriptors import TMA_ALIGNMENT
from .launch import Pointer, Wide
from .views import View

_GROUPED = {"mn": "", "gm": "n", "gn": "m"}
INDEX_LIMIT = 2**31 - 2**10  # TMA coordinates are 32-bit, and a tile may hang over the edge


@dataclass(frozen=True)
class Reached:
    """An epilogue tensor, and the ways in which a kernel can reach it."""

    view: View
    axes: str
    stored: bool = False
    grouped: str = ""  # the axis along which it holds one value for each group

    @cached_property
    def tma_view(self) -> View | None:
        # A TMA store rounds each row up to 16 bytes, which would overwrite whatever follows it.
        if self.stored and self.view.shape[-1] * self.view.dtype.itemsize % TMA_ALIGNMENT:
            return None
        return self.view.for_tma() if self.axes in ("mn", "bmn") and not self.grouped else None

    @cached_property
    def access(self) -> Access:
        shape, strides = self.view.shape, self.view.strides
        vectorized = (
            self.axes.endswith("n")
            and self.view.aligned
            and strides[-1] == 1
            and shape[-1] % 8 == 0
            and all(stride % 8 == 0 or size == 1 for size, stride in zip(shape[:-1], strides, strict=False))
        )
        by_tma = self.tma_view is not None
        head = math.gcd(shape[-1], max(SPANS)) if vectorized and self.axes.count("n") > 1 else 0
        along = "m" in self.axes, "n" in self.axes
        contiguous = self.axes.endswith("n") and self.axes.count("n") == 1 and strides[-1] == 1
        return Access(self.view.dtype.itemsize, by_tma, *along, vectorized, self.grouped, contiguous, head)

    def by_pointer(self) -> tuple[Any, ...]:
        """The argument that kernels/pointers.py reads."""
        dimensions = list(zip(self.axes, self.view.shape, self.view.strides, strict=True))
        parts = (tuple((size, Wide(step)) for axis, size, step in dimensions if axis == letter) for letter in "bmn")
        return Pointer(self.view, self.access.vectorized), *parts


@dataclass(frozen=True)
class Problem:
    spec: Spec
    views: tuple[View, ...]
    device: torch.device

    def __post_init__(self) -> None:
        if max(self.batches, self.rows, self.columns, *self.depths) > INDEX_LIMIT:
            raise ValueError(f"bufops: sizes {self.sizes} are too large; each must be at most {INDEX_LIMIT}")

    @property
    def a(self) -> tuple[View, ...]:
        return self.views[: self.spec.k_segments]

    @property
    def b(self) -> tuple[View, ...]:
        return self.views[self.spec.k_segments : self._first_input]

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
    def inputs(self) -> tuple[Reached, ...]:
        views = self.views[self._first_input : self.first_output]
        return tuple(Reached(_typed(view, kind), kind.axes) for view, kind in zip(views, self.spec.inputs, strict=True))

    @cached_property
    def outputs(self) -> tuple[Reached, ...]:
        """One for each of `spec.stored`."""
        pairs = zip(self.views[self.first_output :], self.spec.outputs, strict=True)
        return tuple(tile for view, kind in pairs for tile in _stored(_typed(view, kind), kind))

    def b_of(self, k_segment: int) -> tuple[View, ...]:
        return self.b[k_segment * self.spec.n_segments :][: self.spec.n_segments]

    @property
    def _first_input(self) -> int:
        return self.first_output - len(self.spec.inputs)


def _stored(view: View, kind: Output) -> list[Reached]:
    if kind.parts:
        places, sizes = [part.place for part in kind.parts], kind.part_sizes(view.shape)
        dense = View.dense(view.source, view.dtype, [sizes[places.index(place)] for place in sorted(places)])
        permuted = replace(view, shape=tuple(sizes), strides=tuple(dense.strides[place] for place in places))
        return [Reached(permuted, "".join(part.axis for part in kind.parts), True)]
    grouped = _GROUPED[kind.axes[-2:]]
    return [
        Reached(each, kind.axes.replace("g", grouped), True, grouped) for each in view.column_parts(len(kind.values))
    ]


def _typed(view: View, kind: Operand) -> View:
    if view.dtype != kind.dtype or len(view.shape) != len(kind.axes):
        raise ValueError(f"bufops: a {view.dtype} tensor of shape {view.shape} was passed for {kind}")
    return view
