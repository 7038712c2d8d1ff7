"""The backend's operators that quantize a matrix. They stand where autograd is done."""

import torch

from ..kernels.fp8 import cast_templates
from ..kernels.fp8.cast_templates import TILE
from ..kernels.fp8.recipe import ALIGNMENT, E4M3, GROUP_UNIT
from ..runtime.native import operators

Tensor = torch.Tensor

_library = torch.library.Library("bufops", "FRAGMENT")
# Reduced over their first axis, the two results are the largest magnitudes of the rows and of the columns.
_library.define("_tile_maxima(Tensor matrix) -> (Tensor, Tensor)")
# `matrix.T * column_factors`, padded to a multiple of 16 columns, and `matrix * row_factors`, or nothing if these are
# not given. Factors are float32 columns, and the matrix has a multiple of 16 columns.
_library.define(
    "_cast_both_ways(Tensor matrix, Tensor column_factors, Tensor? row_factors, ScalarType dtype) -> (Tensor, Tensor)"
)
# `recipe.quantized`, for a multiple of 16 columns, and at most MAX_ROW.
_library.define("_quantize_rows(Tensor matrix) -> (Tensor, Tensor)")
# `recipe.quantized_groups`, for a multiple of 16 columns. The first result has room for any offsets.
_library.define("_quantize_groups(Tensor matrix, Tensor? index, Tensor offsets) -> (Tensor, Tensor, Tensor)")
quantize_rows, quantize_groups = operators._quantize_rows.default, operators._quantize_groups.default
tile_maxima, cast_both_ways = operators._tile_maxima.default, operators._cast_both_ways.default


def padded(size: int) -> int:
    """To what FP8 matmuls take as their K."""
    return (size + ALIGNMENT - 1) // ALIGNMENT * ALIGNMENT


def _new_maxima(matrix: Tensor) -> tuple[Tensor, ...]:
    shapes = (((other + TILE - 1) // TILE, size) for size, other in (matrix.shape, matrix.shape[::-1]))
    return tuple(matrix.new_empty(shape, dtype=torch.float32) for shape in shapes)


def _find_maxima(matrix: Tensor) -> tuple[Tensor, ...]:
    cast_templates.find_maxima(matrix, *(results := _new_maxima(matrix)))
    return results


def _new_casts(matrix: Tensor, _: Tensor, row_factors: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, ...]:
    rows, columns = matrix.shape
    shapes = (columns, padded(rows)), (0 if row_factors is None else rows, columns)
    return tuple(matrix.new_empty(shape, dtype=dtype) for shape in shapes)


def _cast(matrix: Tensor, column_factors: Tensor, row_factors: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, ...]:
    transposed, straight = _new_casts(matrix, column_factors, row_factors, dtype)
    cast_templates.cast(matrix, column_factors, transposed, *(() if row_factors is None else (row_factors, straight)))
    return transposed, straight


def _new_rows(matrix: Tensor) -> tuple[Tensor, ...]:
    return matrix.new_empty(matrix.shape, dtype=E4M3), matrix.new_empty(matrix.shape[0], 1, dtype=torch.float32)


def _cast_rows(matrix: Tensor) -> tuple[Tensor, ...]:
    cast_templates.cast_rows(matrix, *(results := _new_rows(matrix)))
    return results


def _new_groups(matrix: Tensor, index: Tensor | None, offsets: Tensor) -> tuple[Tensor, ...]:
    rows, columns, groups = (matrix if index is None else index).shape[0], matrix.shape[1], offsets.shape[0]
    values = matrix.new_empty(columns, (rows // GROUP_UNIT + groups) * GROUP_UNIT, dtype=E4M3)
    return values, matrix.new_empty(groups, columns, dtype=torch.float32), offsets.new_empty(groups)


def _cast_groups(matrix: Tensor, index: Tensor | None, offsets: Tensor) -> tuple[Tensor, ...]:
    results = _new_groups(matrix, index, offsets)
    cast_templates.cast_groups(matrix, offsets, *results, *(() if index is None else (index,)))
    return results


for _op, _run, _fake in (
    (tile_maxima, _find_maxima, _new_maxima),
    (cast_both_ways, _cast, _new_casts),
    (quantize_rows, _cast_rows, _new_rows),
    (quantize_groups, _cast_groups, _new_groups),
):
    _library.impl(_op, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(_op, _fake, lib=_library)
