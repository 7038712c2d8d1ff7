"""The epilogue as a kernel of its own, for sums that another kernel left in global memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ..pointers import load_tile, place_of, row_major_layout, store_tile
from .scheduler import Schedule, tile_origin

LOADS_IN_FLIGHT = gl.constexpr(6)


@gluon.jit
def _finish_strip(
    sums: gl.tuple,
    inputs: gl.tuple,
    outputs: gl.tuple,
    schedule: Schedule,
    origin: gl.tuple,
    CONFIG: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = row_major_layout(CONFIG.width, True)
    values = ()
    for i in gl.static_range(len(inputs)):
        values += (load_tile(inputs[i], schedule, origin, CONFIG.strip, LAYOUT, CONFIG.inputs[i]),)
    results = EPILOGUE(sums, values, place_of(schedule, origin, CONFIG.strip, LAYOUT, CONFIG))
    for i in gl.static_range(len(outputs)):
        store_tile(outputs[i], schedule, origin, results[i], CONFIG.outputs[i])


@gluon.jit
def finish_slices(
    partials: gl.tensor,
    inputs: gl.tuple,
    outputs: gl.tuple,
    schedule: Schedule,
    CONFIG: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """Add up the partial sums of the sliced tiles, always in the order of K. The grid is (tiles, strips)."""
    ROWS: gl.constexpr = CONFIG.strip[0]
    TILE: gl.constexpr = CONFIG.tiling.rows * CONFIG.tiling.columns
    LAYOUT: gl.constexpr = row_major_layout(CONFIG.width, True)
    batch, row, column = tile_origin(schedule, schedule.whole_tiles + gl.program_id(0), CONFIG)
    rows = gl.program_id(1) * ROWS + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    columns = gl.arange(0, CONFIG.width, gl.SliceLayout(0, LAYOUT))
    pointers = partials + rows[:, None] * CONFIG.tiling.columns + columns[None, :]
    count = schedule.units - schedule.whole_tiles
    bl.follow_previous_kernel(after=(batch, row, column))
    sums = ()
    for segment in gl.static_range(CONFIG.n_segments):
        total = gl.zeros(CONFIG.strip, gl.float32, LAYOUT)
        for first in range(gl.program_id(0), count, LOADS_IN_FLIGHT * schedule.sliced_tiles):
            loaded = ()
            for ahead in gl.static_range(LOADS_IN_FLIGHT):
                partial = first + ahead * schedule.sliced_tiles
                loaded += (gl.load(pointers + (partial * TILE + segment * CONFIG.width), partial < count, 0.0),)
            for ahead in gl.static_range(LOADS_IN_FLIGHT):
                total += loaded[ahead]
        sums += (total,)
    _finish_strip(sums, inputs, outputs, schedule, (batch, row + gl.program_id(1) * ROWS, column), CONFIG, EPILOGUE)


@gluon.jit
def finish_products(
    products: gl.tuple,
    inputs: gl.tuple,
    outputs: gl.tuple,
    schedule: Schedule,
    CONFIG: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """Finish fp32 products, one for each N segment, or none where K is 0. A tile is a strip.

    The products' access is the last in `CONFIG.inputs`.
    """
    LAYOUT: gl.constexpr = row_major_layout(CONFIG.width, True)
    ACCESS: gl.constexpr = CONFIG.inputs[len(inputs)]
    origin = tile_origin(schedule, gl.program_id(0), CONFIG)
    bl.follow_previous_kernel()
    sums = [load_tile(product, schedule, origin, CONFIG.strip, LAYOUT, ACCESS) for product in products]
    if len(products) == 0:
        sums = (gl.zeros(CONFIG.strip, gl.float32, LAYOUT),) * CONFIG.n_segments
    _finish_strip(sums, inputs, outputs, schedule, origin, CONFIG, EPILOGUE)
