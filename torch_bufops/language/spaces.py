"""Address spaces, and the types of the buffers in them."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from triton.experimental.gluon import language as gl

from ..toolchain.descriptors import TMA_ALIGNMENT, swizzled_layout
from ..toolchain.frontend import to_python

SWIZZLE_ROWS = 8
TMA_BOX = 256  # Triton stores a wider unswizzled tile as panels of this many columns


@dataclass(frozen=True)
class address_space(ABC):
    """One way to arrange a tile in shared memory. Subclass it to add another."""

    name: str
    row_major: ClassVar[bool] = False  # whether each row directly follows the one before

    @abstractmethod
    def layout(self, dtype: Any, tile: tuple[int, ...]) -> Any:
        """Gluon's shared layout for a tile of this shape."""

    def smallest_cut(self, dtype: Any, tile: tuple[int, ...]) -> tuple[int, ...]:
        """The rows and columns of the smallest view of such a tile."""
        return tile

    def __str__(self) -> str:
        return self.name


class _Swizzled(address_space):
    def layout(self, dtype: Any, tile: tuple[int, ...]) -> Any:
        return swizzled_layout(dtype, tile)

    def smallest_cut(self, dtype: Any, tile: tuple[int, ...]) -> tuple[int, ...]:
        return SWIZZLE_ROWS, 8 * self.layout(dtype, tile).swizzle_byte_width // dtype.primitive_bitwidth


class _Plain(address_space):
    row_major = True

    def layout(self, dtype: Any, tile: tuple[int, ...]) -> Any:
        """Both are row-major. TMA accepts only the first, which does not exist for every shape."""
        if tile[-1] * dtype.primitive_bitwidth >= 8 * TMA_ALIGNMENT and not _is_panelled(tile):
            return gl.NVMMASharedLayout(0, dtype.primitive_bitwidth, rank=len(tile))
        return gl.SwizzledSharedLayout(1, 1, 1, list(reversed(range(len(tile)))))

    def smallest_cut(self, dtype: Any, tile: tuple[int, ...]) -> tuple[int, ...]:
        return 1, 1


SWIZZLED: address_space = _Swizzled("swizzled")
PLAIN: address_space = _Plain("plain")


def default_space(dtype: Any, tile: tuple[int, int]) -> address_space:
    """Swizzled, unless the tile is too small for any swizzle."""
    if not is_power_of_two(tile[0]):
        return PLAIN if tile[0] < SWIZZLE_ROWS else SWIZZLED
    return SWIZZLED if swizzled_layout(dtype, tile).swizzle_byte_width or _is_panelled(tile) else PLAIN


@dataclass(frozen=True)
class buffer_type:
    """What is known of a buffer at compile time. The last two dimensions are a tile; the others count slots."""

    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements, before swizzling
    space: address_space = SWIZZLED

    def __post_init__(self) -> None:
        vars(self).update({name: to_python(value) for name, value in vars(self).items()})

    @property
    def nbytes(self) -> int:
        return self.bytes_of(math.prod(self.shape))

    def bytes_of(self, elements: int) -> int:
        return elements * self.dtype.primitive_bitwidth // 8

    def __str__(self) -> str:
        return f"buffer<{'x'.join(map(str, self.shape))}x{self.dtype}, strides={list(self.strides)}, {self.space}>"


def is_power_of_two(number: int) -> bool:
    return number > 0 and not number & (number - 1)


def _is_panelled(tile: tuple[int, ...]) -> bool:
    return tile[-1] > TMA_BOX and math.prod(tile[:-1]) > 1
