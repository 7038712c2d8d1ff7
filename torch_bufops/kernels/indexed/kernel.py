"""The device code. No two rows share a weight, so the tensor cores would not help.

A block multiplies one row by a few columns, with plain loads. Many blocks to a multiprocessor keep the memory busy.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ..pointers import Extent, load_tile, place_of, store_group, store_tile
from .config import epilogue_layout, weight_layout


class Operand(NamedTuple):
    pointer: Any
    strides: tuple[int, ...]


class Arguments(NamedTuple):
    a: Operand
    tables: tuple[Operand, ...]  # [groups, K, N], for each N segment
    index: Operand
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    groups: int
    depth: int
    extent: Extent


@gluon.jit
def _whole_runs(count: gl.tensor, IS_SO: gl.constexpr) -> gl.tensor:
    """Changes nothing, but proves to the compiler that loads of 16 bytes are aligned."""
    return count // 8 * 8 if IS_SO else count


@gluon.jit
def _offsets(positions: gl.tensor, stride: gl.tensor, IS_INNER: gl.constexpr, IS_ALIGNED: gl.constexpr) -> gl.tensor:
    return positions if IS_INNER and IS_ALIGNED else positions * _whole_runs(stride, IS_ALIGNED)


@gluon.jit
def _depths(arguments: Arguments, step: gl.tensor, CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """A step's places along K, and which of them exist."""
    ks = step * CONFIG.depth + gl.arange(0, CONFIG.depth, gl.SliceLayout(0, weight_layout(CONFIG)))[None, :]
    return ks, ks < _whole_runs(arguments.depth, CONFIG.a_aligned or (CONFIG.b_aligned and CONFIG.b_transposed))


@gluon.jit
def _load_weights(arguments: Arguments, origin: gl.tuple, step: gl.tensor, CONFIG: gl.constexpr) -> gl.tuple:
    ALONG_K: gl.constexpr = CONFIG.b_transposed
    group, _, column = origin
    ks, exists = _depths(arguments, step, CONFIG)
    columns = column + gl.arange(0, CONFIG.width, gl.SliceLayout(1, weight_layout(CONFIG)))[:, None]
    exists &= columns < _whole_runs(arguments.extent.columns, CONFIG.b_aligned and not ALONG_K)
    weights = ()
    for segment in gl.static_range(CONFIG.n_segments):
        pointer, strides = arguments.tables[segment]
        pointer += group * _whole_runs(strides[0], CONFIG.b_aligned)
        pointer += _offsets(columns, strides[2], not ALONG_K, CONFIG.b_aligned)
        pointer += _offsets(ks, strides[1], ALONG_K, CONFIG.b_aligned)
        weights += (gl.load(pointer, exists, 0.0, eviction_policy="evict_first"),)
    return weights


@gluon.jit
def _multiply(
    arguments: Arguments, row: gl.tensor, step: gl.tensor, weights: gl.tuple, CONFIG: gl.constexpr
) -> gl.tuple:
    ks, exists = _depths(arguments, step, CONFIG)
    pointer, strides = arguments.a
    pointer += row * _whole_runs(strides[0], CONFIG.a_aligned)
    values = gl.load(pointer + _offsets(ks, strides[1], True, CONFIG.a_aligned), exists, 0.0).to(gl.float32)
    return [gl.sum(each.to(gl.float32) * values, 1) for each in weights]


@gluon.jit
def indexed_gemv(arguments: Arguments, CONFIG: gl.constexpr, EPILOGUE: gl.constexpr) -> None:
    """Neighbouring blocks take the same columns, so rows that chose one weight find it in L2."""
    LAYOUT: gl.constexpr = epilogue_layout(CONFIG)
    TILE: gl.constexpr = (1, CONFIG.width)
    extent = arguments.extent
    row, column = gl.program_id(0) % extent.rows, gl.program_id(0) // extent.rows * CONFIG.width
    if not CONFIG.early:
        bl.follow_previous_kernel(after=(row, column))
    # The graph asserts that the index is in range. The clamp only guards memory.
    group = gl.load(arguments.index.pointer + row * arguments.index.strides[0]).to(gl.int32)
    origin = (gl.minimum(gl.maximum(group, 0), arguments.groups - 1), row, column)
    weights = _load_weights(arguments, origin, 0, CONFIG)
    if CONFIG.early:
        bl.follow_previous_kernel()
    inputs = ()
    for i in gl.static_range(len(arguments.inputs)):
        inputs += (load_tile(arguments.inputs[i], extent, origin, TILE, LAYOUT, CONFIG.inputs[i]),)
    totals = _multiply(arguments, row, 0, weights, CONFIG)
    for step in range(1, gl.cdiv(arguments.depth, CONFIG.depth)):
        terms, added = _multiply(arguments, row, step, _load_weights(arguments, origin, step, CONFIG), CONFIG), ()
        for segment in gl.static_range(CONFIG.n_segments):
            added += (totals[segment] + terms[segment],)
        totals = added
    sums = [gl.convert_layout(total.reshape(TILE), LAYOUT) for total in totals]
    results = EPILOGUE(sums, inputs, place_of(extent, origin, TILE, LAYOUT, CONFIG))
    for i in gl.static_range(len(results)):
        if CONFIG.outputs[i].grouped != "":
            store_group(arguments.outputs[i], extent, origin, results[i], TILE, CONFIG.outputs[i])
        else:
            store_tile(arguments.outputs[i], extent, origin, results[i], CONFIG.outputs[i])
