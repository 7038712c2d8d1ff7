"""How a kernel reaches the tensors beside its matmul's operands: by TMA, or through pointers."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..epilogue.spec import SPANS
from ..runtime.launch import Pointer, Wide
from ..runtime.views import View
from ..toolchain.descriptors import TMA_ALIGNMENT


@dataclass(frozen=True)
class Access:
    """How the epilogue reaches one tensor."""

    itemsize: int
    by_tma: bool
    has_rows: bool
    has_columns: bool
    vectorized: bool  # each aligned run of 8 columns is contiguous, and starts on a multiple of 8 elements
    grouped: str = ""  # "m" or "n": the axis along which it holds one value for each group
    contiguous: bool = False  # along a whole row, aligned or not
    head: int = 0  # where the columns come in parts: the largest power of two that divides the innermost
    by_value: bool = False  # a number among the launch's arguments
    gathered: bool = False  # an index says which of its rows stands for each row
    halved: bool = False  # it holds the first of each pair of columns
    applied: bool = False  # a factor that the main loop has applied already, and that the epilogue reads as 1

    @property
    def is_table(self) -> bool:
        """Whether it differs by row and by column, and yet is read through pointers, as RoPE's cosines are."""
        return self.has_rows and self.has_columns and not self.by_tma


@dataclass(frozen=True)
class Passed:
    """One of a spec's numbers, in the place of an input."""

    number: float
    access = Access(4, False, False, False, False, by_value=True)
    tma_view = None

    def by_pointer(self) -> tuple[Any, ...]:
        return (self.number,)


@dataclass(frozen=True)
class Reached:
    """An epilogue tensor, and the ways in which a kernel can reach it."""

    view: View
    axes: str
    stored: bool = False
    grouped: str = ""  # the axis along which it holds one value for each group
    index: View | None = None  # if `view` is a table: the int32 row of it for each row, or -1 for zeros
    halved: bool = False

    @cached_property
    def tma_view(self) -> View | None:
        if self.index or self.halved:
            return None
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
        special = {"gathered": bool(self.index), "halved": self.halved}
        return Access(self.view.dtype.itemsize, by_tma, *along, vectorized, self.grouped, contiguous, head, **special)

    def by_pointer(self) -> tuple[Any, ...]:
        """The argument that kernels/pointers.py reads."""
        dimensions = list(zip(self.axes, self.view.shape, self.view.strides, strict=True))
        parts = (tuple((size, Wide(step)) for axis, size, step in dimensions if axis == letter) for letter in "bmn")
        index = [(Pointer(self.index, False), self.index.strides[0])] if self.index else []
        return Pointer(self.view, self.access.vectorized), *parts, *index
