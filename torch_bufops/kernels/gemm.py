"""The GEMM main loop: a producer warp feeds a ring by TMA, and two consumer warpgroups multiply and finish tiles."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .. import language as bl
from .schedule import Schedule, place_in_grid, tile_origin, unit_work
from .tile_epilogue import BAND, chunk_buffers, finish_tile, prefetch, stream_inputs

CONSUMERS = gl.constexpr(2)


@gluon.jit
def _load_step(
    slot: bl.Slot, a: gl.base_value, b: gl.tuple, origin: gl.tuple, k: gl.tensor, CONFIG: gl.constexpr
) -> None:
    batch, row, column = origin
    a_bands, b_tile = slot.buffers
    for band in gl.static_range(CONFIG.tiling.rows // BAND):
        m = row + band * BAND
        slot.load(a, (batch, k, m) if CONFIG.a_transposed else (batch, m, k), a_bands[band])
    for segment in gl.static_range(CONFIG.n_segments):
        if CONFIG.b_transposed:
            slot.load(b[segment], (batch, column, k), b_tile.subview((segment * CONFIG.width, 0), CONFIG.b_block))
        else:
            slot.load(b[segment], (batch, k, column), b_tile.subview((0, segment * CONFIG.width), CONFIG.b_block))


@gluon.jit
def _load_operands(operands: bl.Ring, k_segments: gl.tuple, schedule: Schedule, CONFIG: gl.constexpr) -> None:
    position = 0
    block, blocks = place_in_grid(schedule)
    for unit in range(block, schedule.units, blocks):
        tile, first, steps = unit_work(schedule, unit)
        origin = tile_origin(schedule, tile, CONFIG)
        bl.follow_previous_kernel(after=origin)
        for segment in gl.static_range(len(k_segments)):
            a, b, segment_steps = k_segments[segment]
            for step in range(gl.maximum(first, 0), gl.minimum(first + steps, segment_steps)):
                _load_step(operands.acquire(position), a, b, origin, step * CONFIG.tiling.depth, CONFIG)
                position += 1
            first -= segment_steps


@gluon.jit
def _share(schedule: Schedule, WHO: gl.constexpr, CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """A consumer's first unit, the distance between its units, and its first row within a tile."""
    block, blocks = place_in_grid(schedule)
    if CONFIG.tiling.pingpong:
        return block + WHO * blocks, CONSUMERS * blocks, 0
    else:
        return block, blocks, WHO * CONFIG.bands * BAND


@gluon.jit
def _load_inputs(
    ring: bl.Ring, descriptors: gl.tuple, schedule: Schedule, WHO: gl.constexpr, CONFIG: gl.constexpr
) -> None:
    first_unit, stride, own_row = _share(schedule, WHO, CONFIG)
    position = 0
    bl.follow_previous_kernel()
    for tile in range(first_unit, schedule.whole_tiles, stride):
        batch, row, column = tile_origin(schedule, tile, CONFIG)
        stream_inputs(ring, descriptors, (batch, row + own_row, column), position, CONFIG)
        position += CONFIG.chunks * CONFIG.bands


@gluon.jit
def _multiply(
    operands: bl.Ring, position: gl.tensor, steps: gl.tensor, WHO: gl.constexpr, CONFIG: gl.constexpr
) -> gl.tuple:
    """Issue the MMAs of one unit. Those of its last step are still in flight on return."""
    FIRST_BAND: gl.constexpr = 0 if CONFIG.tiling.pingpong else WHO * CONFIG.bands
    totals = ()
    for _ in gl.static_range(CONFIG.bands):
        totals += (bl.accumulator(BAND, CONFIG.tiling.columns),)
    for step in range(steps):
        a, b = operands.wait(position + step)
        issued = ()
        for band in gl.static_range(CONFIG.bands):
            issued += (
                bl.mma(a[FIRST_BAND + band], b, totals[band], step > 0, CONFIG.a_transposed, CONFIG.b_transposed),
            )
        totals = bl.mma_wait(issued, CONFIG.bands)
        operands.release(position + step - 1, when=step > 0)
    return totals


@gluon.jit
def _store_partial(totals: gl.tuple, partials: gl.tensor, first_row: gl.tensor, CONFIG: gl.constexpr) -> None:
    COLUMNS: gl.constexpr = CONFIG.tiling.columns
    LAYOUT: gl.constexpr = bl.accumulator_layout(COLUMNS)
    rows = first_row + gl.arange(0, BAND, gl.SliceLayout(1, LAYOUT))
    pointers = partials + rows[:, None] * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
    for band in gl.static_range(CONFIG.bands):
        gl.store(pointers + band * BAND * COLUMNS, totals[band])


@gluon.jit
def _consume(
    operands: bl.Ring,
    turns: bl.Turns,
    io: gl.tuple,
    partials: gl.tensor,
    schedule: Schedule,
    WHO: gl.constexpr,
    CONFIG: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    first_unit, stride, own_row = _share(schedule, WHO, CONFIG)
    position, turn, chunks_done = 0, WHO + 0, 0
    for unit in range(first_unit, schedule.units, stride):
        tile, _first, steps = unit_work(schedule, unit)
        batch, row, column = tile_origin(schedule, tile, CONFIG)
        origin = (batch, row + own_row, column)
        bl.follow_previous_kernel(after=origin)
        vectors = prefetch(io[1], schedule, origin, CONFIG)
        if CONFIG.tiling.pingpong:
            if turn > 0:
                position += unit_work(schedule, unit - place_in_grid(schedule)[1])[2]  # the other consumer's steps
            turns.wait(turn)
        in_flight = _multiply(operands, position, steps, WHO, CONFIG)
        if CONFIG.tiling.pingpong:
            turns.allow(turn + 1)
            turn += CONSUMERS
        totals = bl.mma_result(in_flight)
        position += steps
        operands.release(position - 1)
        if unit < schedule.whole_tiles:
            finish_tile(totals, vectors, io, schedule, origin, chunks_done, CONFIG, EPILOGUE)
            chunks_done += CONFIG.chunks * CONFIG.bands
        else:
            _store_partial(totals, partials, (unit - schedule.whole_tiles) * CONFIG.tiling.rows + own_row, CONFIG)
    if CONFIG.streamed_outputs:
        io[2].drain()


@gluon.jit
def gemm(
    k_segments: gl.tuple,
    inputs: gl.tuple,
    outputs: gl.tuple,
    partials: gl.tensor,
    schedule: Schedule,
    CONFIG: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """A K segment is `(a, (b, ...), steps)`. `inputs` and `outputs` are each `(descriptors, pointer tensors)`."""
    DTYPE: gl.constexpr = k_segments[0][0].dtype
    a = bl.alloc(DTYPE, (CONFIG.stages, CONFIG.tiling.rows // BAND, CONFIG.a_block[0], CONFIG.a_block[1]))
    b = bl.alloc(DTYPE, (CONFIG.stages, CONFIG.b_tile[0], CONFIG.b_tile[1]))
    operands = bl.ring((a, b), consumers=1 if CONFIG.tiling.pingpong else CONSUMERS)
    turns = bl.turns(CONSUMERS) if CONFIG.tiling.pingpong else ()  # unused, its memory would be taken for a buffer
    consumers = ()
    producers = (bl.role(_load_operands, (operands, k_segments, schedule, CONFIG), 1, CONFIG.registers[1]),)
    for who in gl.static_range(CONSUMERS):
        ring, queue = (), ()
        if CONFIG.streamed_inputs:
            # A warp of its own: waiting for the epilogue must not hold up the next tile's operands.
            ring = bl.ring(chunk_buffers(inputs[0], CONFIG.input_stages, CONFIG))
            producers += (bl.role(_load_inputs, (ring, inputs[0], schedule, who, CONFIG), 1, CONFIG.registers[1]),)
        if CONFIG.streamed_outputs:
            queue = bl.store_queue(chunk_buffers(outputs[0], CONFIG.output_stages, CONFIG))
        io = (ring, inputs[1], queue, outputs[0], outputs[1])
        consumers += (
            bl.role(_consume, (operands, turns, io, partials, schedule, who, CONFIG, EPILOGUE), 4, CONFIG.registers[0]),
        )
    bl.specialize(consumers + producers)
