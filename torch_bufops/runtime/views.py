"""Tensors without their data. Plans are made from these, so one plan serves every call of the same geometry."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch

from ..toolchain.descriptors import TMA_ALIGNMENT

ALIGNED_COLUMNS = TMA_ALIGNMENT // 2  # of a 16-bit matrix


@dataclass(frozen=True)
class View:
    source: int  # which of a call's tensors
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    misalignment: int = 0  # of the source's address, in bytes
    offset: int = 0  # from the source's address, in elements

    @classmethod
    def of(cls, source: int, tensor: torch.Tensor) -> "View":
        return cls(source, tensor.dtype, tuple(tensor.shape), tensor.stride(), tensor.data_ptr() % TMA_ALIGNMENT)

    @classmethod
    def dense(cls, source: int, dtype: torch.dtype, shape: Sequence[int], row_multiple: int = 1) -> "View":
        padded = (*shape[:-1], round_up(shape[-1], row_multiple))
        return cls(source, dtype, tuple(shape), tuple(math.prod(padded[axis + 1 :]) for axis in range(len(shape))))

    @property
    def aligned(self) -> bool:
        return (self.misalignment + self.offset * self.dtype.itemsize) % TMA_ALIGNMENT == 0

    @property
    def span(self) -> int:
        """Elements from the first to the last."""
        return all(self.shape) * (
            1 + sum((size - 1) * step for size, step in zip(self.shape, self.strides, strict=True))
        )

    @property
    def span_bytes(self) -> int:
        return self.span * self.dtype.itemsize

    def transposed(self) -> "View":
        order = (*range(len(self.shape) - 2), -1, -2)
        return replace(self, shape=tuple(self.shape[i] for i in order), strides=tuple(self.strides[i] for i in order))

    def column_parts(self, count: int) -> list["View"]:
        width = self.shape[-1] // count
        starts = (self.offset + part * width * self.strides[-1] for part in range(count))
        return [replace(self, shape=(*self.shape[:-1], width), offset=start) for start in starts]

    def without_broadcast_batch(self) -> "View":
        repeats = len(self.shape) == 3 and self.strides[0] == 0
        return replace(self, shape=self.shape[1:], strides=self.strides[1:]) if repeats else self

    def for_tma(self) -> "View | None":
        """The same elements with strides that TMA accepts, if there are such."""
        view, unit = self.without_broadcast_batch(), TMA_ALIGNMENT // self.dtype.itemsize
        # The stride of a dimension of size 1 is arbitrary.
        spare = View.dense(0, view.dtype, view.shape, unit).strides
        strides = tuple(
            step if size > 1 else other for size, step, other in zip(view.shape, view.strides, spare, strict=True)
        )
        usable = strides[-1] == 1 and all(step > 0 and step % unit == 0 for step in strides[:-1])
        return replace(view, strides=strides) if usable and view.aligned and view.dtype.itemsize <= 4 else None

    def tensor(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        source = tensors[self.source]
        return source.as_strided(self.shape, self.strides, int(source.storage_offset()) + self.offset)

    def allocate(self, device: torch.device) -> torch.Tensor:
        """A new, uninitialized source tensor of this geometry."""
        skip = self.misalignment // self.dtype.itemsize
        return torch.empty(skip + self.span, dtype=self.dtype, device=device).as_strided(self.shape, self.strides, skip)

    def flat(self, tensor: torch.Tensor) -> torch.Tensor:
        """All the memory that `tensor`, a source of this geometry, spans."""
        return tensor.as_strided((self.span,), (1,))

    def clone(self, tensors: Sequence[torch.Tensor]) -> torch.Tensor:
        """A copy of the source with the same strides and alignment."""
        source = tensors[self.source]
        copy = self.allocate(source.device)
        self.flat(copy).copy_(self.flat(source))
        return copy


def ceil_div(number: int, divisor: int) -> int:
    return -(-number // divisor)


def round_up(number: int, multiple: int) -> int:
    return ceil_div(number, multiple) * multiple
