"""A GEMM whose rows, or whose K, end at a count that stays on the device. It does no work beyond that count.

The count is the first input of its spec. It is rounded up to whole bands, and the operands must be valid that far.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ...toolchain.frontend import builtin
from .dense import Arguments, dense_gemm
from .finish import finish_slices
from .scheduler import BAND, Schedule

SLICED_WAVES = 3  # that the slices of the last wave may fill
LEAST_SLICE_STEPS = 48  # enough to dwarf the traffic of a partial sum
_WAVES, _LEAST_STEPS = gl.constexpr(SLICED_WAVES), gl.constexpr(LEAST_SLICE_STEPS)


@gluon.jit
def counted_rows(count: gl.tensor) -> gl.tensor:
    return gl.cdiv(gl.maximum(gl.load(count), 0), BAND) * BAND


@gluon.jit
def _limited(
    whole: Schedule, count: gl.tensor, blocks: gl.tensor, AXIS: gl.constexpr, CONFIG: gl.constexpr
) -> Schedule:
    """The host has cut nothing along K. The last wave's tiles are cut here, where that ends it a tenth sooner."""
    bl.follow_previous_kernel()  # which may write the count
    rows = counted_rows(count)
    if AXIS == "k":
        steps = gl.minimum(whole.steps, gl.cdiv(rows, CONFIG.tiling.depth))
        tiles = gl.where(steps > 0, whole.units, 0)
        return _with(whole, ("steps", "whole_tiles", "units"), (steps, tiles, tiles))
    else:
        tile_rows = gl.minimum(whole.tile_rows, gl.cdiv(rows, CONFIG.tiling.rows))
        tiles = tile_rows * whole.tile_columns
        if AXIS == "m":
            return _with(whole, ("tile_rows", "whole_tiles", "units"), (tile_rows, tiles, tiles))
        else:
            last = tiles % blocks
            slices = gl.minimum(_WAVES * blocks // gl.maximum(last, 1), whole.steps // _LEAST_STEPS)
            slice_steps = gl.cdiv(whole.steps, slices)
            sliced = gl.where(10 * gl.cdiv(last * slices, blocks) <= 9 * slices, last, 0)
            units = tiles - sliced + sliced * gl.cdiv(whole.steps, slice_steps)
            names: gl.constexpr = ("tile_rows", "whole_tiles", "sliced_tiles", "slice_steps", "units")
            return _with(whole, names, (tile_rows, tiles - sliced, sliced, slice_steps, units))


@builtin
def _with(fields: Any, names: Any, values: Any) -> Any:
    """`fields._replace`, for a named tuple in a kernel."""
    changed = dict(zip((getattr(each, "value", each) for each in names), values, strict=True))
    return gl.tuple([changed.get(name, getattr(fields, name)) for name in fields.type.fields], fields.type)


@gluon.jit
def limited_gemm(
    arguments: Arguments,
    side_inputs: bl.TilePrefetcher,
    AXIS: gl.constexpr,
    CONFIG: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """`AXIS` is m or k, or "sliced" for m with split-K."""
    schedule = _limited(arguments.schedule, arguments.inputs.pointers[0][0], gl.num_programs(0), AXIS, CONFIG)
    dense_gemm(_with(arguments, ("schedule",), (schedule,)), side_inputs, CONFIG, EPILOGUE)


@gluon.jit
def finish_limited_slices(
    partials: gl.tensor,
    inputs: gl.tuple,
    outputs: gl.tuple,
    whole: Schedule,
    CONFIG: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """The grid has as many tiles as the GEMM had blocks."""
    schedule = _limited(whole, inputs[0][0], gl.num_programs(0), "sliced", CONFIG)
    if gl.program_id(0) < schedule.sliced_tiles:
        finish_slices(partials, inputs, outputs, schedule, CONFIG, EPILOGUE)
