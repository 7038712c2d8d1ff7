"""Ops that make, rearrange, reduce and multiply register tiles. A layout moves no value, so layouts are ignored."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .eight_bit_products import eight_bit_product
from .faults import FaultKind, KernelFault
from .formats import format_of
from .intrinsics import Function
from .ir import Op, integers

Combine = Callable[[Sequence[np.ndarray]], Sequence[np.ndarray]]  # the left operands, then the right ones


def _shape(op: Op) -> tuple[int, ...]:
    return op.types[-1].shape or ()


def _make_range(op: Op) -> Function:
    values = np.arange(int(op.attribute("start")), int(op.attribute("end")), dtype=np.int32)
    return lambda: values


def _broadcast(op: Op) -> Function:
    shape, held = _shape(op), format_of(op.types[-1]).held
    return lambda x: np.broadcast_to(np.asarray(x, held), shape)


def _reshape(op: Op) -> Function:
    shape = _shape(op)
    return lambda x: x.reshape(shape)


def _transpose(op: Op) -> Function:
    order = integers(op.attribute("order"))
    return lambda x: x.transpose(order)


def _split(op: Op) -> Function:
    if op.types[-1].shape is None:
        return lambda x: tuple(map(format_of(op.types[-1]).scalar, x))
    return lambda x: (x[..., 0], x[..., 1])


def _gather(op: Op) -> Function:
    axis = int(op.attribute("axis"))

    def gather(source: np.ndarray, indices: np.ndarray) -> np.ndarray:
        if indices.min() < 0 or indices.max() >= source.shape[axis]:
            raise KernelFault(FaultKind.OUT_OF_BOUNDS, f"gather index outside a dimension of {source.shape[axis]}")
        return np.take_along_axis(source, indices, axis)

    return gather


def _product_on_one_thread(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """OpenBLAS shares a product of more than 64^3 among spinning threads: 20 times slower on a busy machine."""
    if a.ndim != 2:
        return a @ b
    (height, depth), width = a.shape, b.shape[1]
    columns = min(width, 64)
    rows = min(height, max(64**3 // (depth * columns), 1))
    product = np.empty((height // rows, rows, width // columns, columns), a.dtype)
    panels = b.reshape(depth, -1, columns).swapaxes(0, 1)
    np.matmul(a.reshape(-1, 1, rows, depth), panels, out=product.swapaxes(1, 2))
    return product.reshape(height, width)


def matrix_product(op: Op) -> Function:
    """`a @ b + c` as a tensor core computes it, for `c` an array or None."""
    target = format_of(op.types[-1])
    if op.name == "ttng.warp_group_dot" and op.types[0].element.startswith("f8"):
        return eight_bit_product(op)
    is_tf32 = op.types[0].element == "f32" and op.attribute("inputPrecision") in ("0", "tf32")

    def multiply(a: np.ndarray, b: np.ndarray, c: np.ndarray | None) -> np.ndarray:
        if is_tf32:
            a, b = ((x.view(np.uint32) & 0xFFFFE000).view(np.float32) for x in (a, b))
        # NumPy's integer product is slow, and float64 holds these sums exactly.
        product = (
            _product_on_one_thread(a, b) if target.is_float else np.matmul(a, b, dtype=np.float64).astype(np.int64)
        )
        if c is not None:
            product += c
        return target.round(product)

    return multiply


BUILDERS: dict[str, Callable[[Op], Function]] = {
    "tt.make_range": _make_range,
    "tt.splat": _broadcast,
    "tt.broadcast": _broadcast,
    "tt.unsplat": lambda op: lambda x: format_of(op.types[0]).scalar(x.flat[0]),
    "tt.expand_dims": _reshape,
    "tt.reshape": _reshape,
    "tt.trans": _transpose,
    "tt.split": _split,
    "tt.join": lambda op: lambda a, b: np.stack((a, b), -1),
    "tt.cat": lambda op: lambda a, b: np.concatenate((a, b)),
    "tt.gather": _gather,
    "tt.dot": matrix_product,
    "ttg.convert_layout": lambda op: lambda x: x,
    "ub.poison": lambda op: lambda: _poison(op),
}


def _poison(op: Op) -> Any:
    target = format_of(op.types[-1])
    values = target.decode(np.full(_shape(op), np.iinfo(target.raw).max, target.raw))
    return target.scalar(values) if op.types[-1].shape is None else values


def reduce(op: Op, combine: Combine, tiles: Sequence[np.ndarray]) -> Sequence[Any]:
    """Combines neighbours pairwise. Dimensions are powers of two."""
    tiles = [np.moveaxis(tile, int(op.attribute("axis")), 0) for tile in tiles]
    while len(tiles[0]) > 1:
        tiles = combine([tile[0::2] for tile in tiles] + [tile[1::2] for tile in tiles])
    return [tile[0] if tile.ndim > 1 or tile.dtype.kind == "f" else tile[0].item() for tile in tiles]


def scan(op: Op, combine: Combine, tiles: Sequence[np.ndarray]) -> Sequence[Any]:
    axis, direction = int(op.attribute("axis")), -1 if op.attribute("reverse") == "true" else 1
    tiles = [np.moveaxis(tile, axis, 0)[::direction] for tile in tiles]
    distance = 1
    while distance < len(tiles[0]):
        tails = combine([tile[:-distance] for tile in tiles] + [tile[distance:] for tile in tiles])
        tiles = [np.concatenate((tile[:distance], tail)) for tile, tail in zip(tiles, tails, strict=True)]
        distance *= 2
    return [np.moveaxis(tile[::direction], 0, axis) for tile in tiles]
