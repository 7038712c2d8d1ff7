"""A matmul for 1 to 64 rows, which takes as long as reading its weights.

The weights are the tensor cores' 64-row operand, so no step is spent on padding. The K steps of all tiles form one
sequence, of which each block takes an equal run (stream-K). Where blocks share a tile, the last to finish adds up
their sums in the order of K and runs the epilogue.

Sharing a tile costs three trips to L2, so a narrow tile avoids it: its weights and rows are viewed with each row cut
into slices of K, and 16 columns of 4 slices, say, fill the tensor cores' 64 rows.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ..pointers import Extent, load_tile, place_of, row_major_layout, store_group, store_tile
from .arrivals import arrive, load_published, peek, start_counting
from .eight_bit import add_products
from .gemm_config import tile_layout
from .norms import Norm, normalize, statistics


class Schedule(NamedTuple):
    rows: int
    columns: int
    depth: int
    steps: int  # of one tile
    all_steps: int
    share: int  # steps of one block
    first_block: int  # of this matmul, among those of a launch
    early: int  # 1 if no kernel that may still be running writes the weights
    handover: int  # the block's step at which the next kernel may start; -1 for ahead of the wait


class Positions(NamedTuple):
    """Row r belongs to token `r // inner % tokens`, which goes to `pointer[token * stride] + token * step`."""

    pointer: Any
    stride: int
    step: int
    inner: int
    tokens: int
    length: int  # of the cache


class Arguments(NamedTuple):
    a: tuple[Any, ...]  # descriptors of the left operand and, under a norm, of its gain and bias
    weights: tuple[Any, ...]  # a descriptor for each N segment
    inputs: tuple[Any, ...]
    outputs: tuple[Any, ...]
    positions: tuple[Any, ...]  # for each output that goes into a cache; () for the others
    partials: Any
    norm: Norm
    schedule: Schedule


@gluon.jit
def _own_steps(schedule: Schedule) -> tuple[gl.tensor, gl.tensor]:
    start = (gl.program_id(0) - schedule.first_block) * schedule.share
    return start, gl.minimum(start + schedule.share, schedule.all_steps)


@gluon.jit
def _corner(step: gl.tensor, schedule: Schedule, CONFIG: gl.constexpr) -> gl.tuple:
    tile, k = step // schedule.steps, step % schedule.steps * CONFIG.depth
    column = (tile // CONFIG.parts * CONFIG.width + tile % CONFIG.parts * CONFIG.run) * CONFIG.slices
    if CONFIG.b_transposed:
        return column, k
    else:
        return k, column


@gluon.jit
def _load_weights(ring: bl.Ring, weights: gl.tuple, schedule: Schedule, CONFIG: gl.constexpr) -> None:
    start, stop = _own_steps(schedule)
    if schedule.early == 0:
        bl.wait_for_previous_kernel()
    for step in range(start, stop):
        slot = ring.acquire(step - start)
        for segment in gl.static_range(len(weights)):
            slot.load(weights[segment], _corner(step, schedule, CONFIG), slot.buffers[segment], once=True)


@gluon.jit
def _load_rows(ring: bl.Ring, a: gl.tuple, schedule: Schedule, CONFIG: gl.constexpr) -> None:
    start, stop = _own_steps(schedule)
    k = start % schedule.steps * CONFIG.depth
    bl.wait_for_previous_kernel(after=(k, stop))
    for step in range(start, stop):
        slot = ring.acquire(step - start)
        for index in gl.static_range(len(a)):
            slot.load(a[index], (0, k), slot.buffers[index])
        k = gl.where(k + CONFIG.depth == schedule.steps * CONFIG.depth, 0, k + CONFIG.depth)


@gluon.jit
def _join_slices(total: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """The tensor cores multiply each slice of a column by each slice of a row. Those of the same slice add up."""
    SLICES: gl.constexpr = CONFIG.slices
    if SLICES > 1:
        of_column = gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout))[:, None] % SLICES
        of_row = gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))[None, :] % SLICES
        total = gl.where(of_column == of_row, total, 0.0).reshape(CONFIG.run, SLICES, CONFIG.rows, SLICES)
        total = gl.sum(gl.sum(total, 3), 1)
    return total


@gluon.jit
def _multiply(rings: gl.tuple, span: gl.tuple, norm: Norm, known: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    """The sums of each N segment as [row, column], and under a deferred norm those of the squares as [row, 1]."""
    weight_ring, row_ring = rings
    position, steps, handover = span
    totals = ()
    for _ in gl.static_range(CONFIG.products):
        totals += (bl.accumulator(CONFIG.run * CONFIG.slices, CONFIG.a_block[0], CONFIG.row_itemsize),)
    if CONFIG.weight_itemsize == 1:
        totals = bl.mma_result(totals)
    if CONFIG.normalizes:
        squares = normalize(row_ring, position, norm, known, CONFIG)
    for step in range(position, position + steps):
        if step == handover:
            bl.start_next_kernel()
        a, weights, issued = row_ring.wait(step), weight_ring.wait(step), ()
        if CONFIG.weight_itemsize == 1:
            totals = add_products(weights, a[0], totals, CONFIG)
        else:
            for segment in gl.static_range(CONFIG.products):
                issued += (bl.mma(weights[segment], a[0], totals[segment], True, not CONFIG.b_transposed, True),)
        if CONFIG.normalizes:  # noqa: SIM102  # one condition is known at compile time, the other is not
            if step + 1 < position + steps:
                squares += normalize(row_ring, step + 1, norm, known, CONFIG)
        if CONFIG.weight_itemsize == 2:
            # Waiting for these products, not the step before's, frees their slot for the memory a step sooner.
            totals = bl.mma_wait(issued, 0)
        weight_ring.release(step)
        row_ring.release(step)
    sums = [_join_slices(total, CONFIG).permute(1, 0) for total in bl.mma_result(totals)]
    if CONFIG.runs == 2:
        tiles = ()
        for segment in gl.static_range(CONFIG.n_segments):
            halves = gl.join(sums[2 * segment], sums[2 * segment + 1]).permute(0, 2, 1)
            repeated = halves.reshape(CONFIG.rows, 2, 1, CONFIG.run).broadcast_to(
                CONFIG.rows, 2, CONFIG.parts, CONFIG.run
            )
            tiles += (repeated.reshape(CONFIG.tile),)
        sums = tiles
    sums = [gl.convert_layout(each, tile_layout(CONFIG)) for each in sums]
    if CONFIG.defers_norm:
        by_row = gl.sum(squares.reshape(CONFIG.rows, squares.numel // CONFIG.rows), 1)
        sums += (gl.convert_layout(by_row, gl.SliceLayout(1, tile_layout(CONFIG)))[:, None],)
    return sums


@gluon.jit
def _partial(partials: gl.tensor, block: gl.tensor, begins_tile: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """A block shares at most two tiles: one whose first steps are another's, and one whose first steps are its own."""
    return partials + (2 * block + begins_tile.to(gl.int32)) * CONFIG.partial_floats


@gluon.jit
def _places(sums: gl.tuple, schedule: Schedule, CONFIG: gl.constexpr) -> gl.tuple:
    """Where each of `sums` lies in a partial result, and which rows exist."""
    rows = gl.arange(0, CONFIG.rows, gl.SliceLayout(1, tile_layout(CONFIG)))[:, None]
    offsets = ()
    for index in gl.static_range(len(sums)):
        columns = gl.arange(0, sums[index].shape[1], gl.SliceLayout(0, tile_layout(CONFIG)))[None, :]
        offsets += (index * CONFIG.rows * CONFIG.width + rows * sums[index].shape[1] + columns,)
    return offsets, rows < schedule.rows


@gluon.jit
def _add_up(
    sums: gl.tuple, partials: gl.tensor, first: gl.tensor, count: gl.tensor, schedule: Schedule, CONFIG: gl.constexpr
) -> gl.tuple:
    """The partial results of `count` blocks from `first` on, in the shape of `sums`."""
    offsets, exists = _places(sums, schedule, CONFIG)
    wholes = [gl.zeros_like(each) for each in sums]
    for start in range(0, count, CONFIG.loads_in_flight):
        loaded = ()
        for ahead in gl.static_range(CONFIG.loads_in_flight):
            source = _partial(partials, first + start + ahead, start + ahead == 0, CONFIG)
            loaded += ([load_published(source + at, exists & (start + ahead < count), 0.0) for at in offsets],)
        added = ()
        for index in gl.static_range(len(sums)):
            whole = wholes[index]
            for ahead in gl.static_range(CONFIG.loads_in_flight):
                whole += loaded[ahead][index]
            added += (whole,)
        wholes = added
    return wholes


@gluon.jit
def _load_inputs(arguments: Arguments, origin: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    values = ()
    for i in gl.static_range(len(arguments.inputs)):
        values += (
            load_tile(
                arguments.inputs[i], arguments.schedule, origin, CONFIG.tile, tile_layout(CONFIG), CONFIG.inputs[i]
            ),
        )
    return values


@gluon.jit
def _load_positions(positions: Positions, ACCESS: gl.constexpr, CONFIG: gl.constexpr) -> gl.tensor:
    """Negative ones count from the end. The clamp only guards memory: the graph asserts that they are in range.

    An assertion here would be a function call, around which the assembler serializes every MMA.
    """
    rows = gl.arange(0, CONFIG.rows, gl.SliceLayout(1, row_major_layout(CONFIG.width, ACCESS.vectorized)))
    tokens = rows // positions.inner % positions.tokens
    values = gl.load(positions.pointer + tokens * positions.stride) + tokens * positions.step
    values = gl.where(values < 0, values + positions.length, values)
    return gl.minimum(gl.maximum(values, 0), positions.length - 1).to(gl.int32)[:, None]


@gluon.jit
def _finish(
    sums: gl.tuple,
    inputs: gl.tuple,
    batches: gl.tuple,
    arguments: Arguments,
    origin: gl.tuple,
    part: gl.tensor,
    CONFIG: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    schedule = arguments.schedule
    if CONFIG.defers_norm:
        scale = gl.rsqrt(sums[CONFIG.n_segments] / schedule.depth + arguments.norm.epsilon)
        sums = [each * scale for each in sums[: CONFIG.n_segments]]
    results = EPILOGUE(sums, inputs, place_of(schedule, origin, CONFIG.tile, tile_layout(CONFIG), CONFIG))
    for i in gl.static_range(len(results)):
        if CONFIG.outputs[i].grouped != "":
            store_group(arguments.outputs[i], schedule, origin, results[i], CONFIG.tile, CONFIG.outputs[i])
        else:
            at = (batches[i], origin[1], origin[2])
            only = (CONFIG.run, CONFIG.parts, part) if CONFIG.parts > 1 else None
            store_tile(arguments.outputs[i], schedule, at, results[i], CONFIG.outputs[i], only)


@gluon.jit
def _consume(rings: gl.tuple, arguments: Arguments, CONFIG: gl.constexpr, EPILOGUE: gl.constexpr) -> None:
    schedule, zero = arguments.schedule, gl.to_tensor(0)
    start, stop = _own_steps(schedule)
    first_tile, last_tile = start // schedule.steps, gl.cdiv(stop, schedule.steps)
    bl.wait_for_previous_kernel(after=(first_tile, last_tile))
    if schedule.handover == 0:
        bl.start_next_kernel()
    batches = ()  # a cache is stored as a tensor whose batch is the position
    for i in gl.static_range(len(CONFIG.outputs)):
        if len(arguments.positions[i]) > 0:
            batches += (_load_positions(arguments.positions[i], CONFIG.outputs[i], CONFIG),)
        else:
            batches += (zero,)
    known = ()
    if CONFIG.normalizes and not CONFIG.defers_norm:
        known = statistics(arguments.norm, Extent(schedule.rows, schedule.depth), CONFIG)
    for tile in range(first_tile, last_tile):
        origin, tile_start = (zero, zero, tile // CONFIG.parts * CONFIG.width), tile * schedule.steps
        begin, end = gl.maximum(start, tile_start), gl.minimum(stop, tile_start + schedule.steps)
        if CONFIG.shares_tiles:
            first = tile_start // schedule.share
            sharers = (tile_start + schedule.steps - 1) // schedule.share - first + 1
            counter = _partial(arguments.partials, first, gl.to_tensor(True), CONFIG) + CONFIG.counter_offset
            peeked = peek(counter)
        if CONFIG.prefetches_inputs:
            inputs = _load_inputs(arguments, origin, CONFIG)
        if CONFIG.shares_tiles and sharers > 1:
            start_counting(counter, peeked)
        sums = _multiply(rings, (begin - start, end - begin, schedule.handover), arguments.norm, known, CONFIG)
        finishes = True
        if CONFIG.shares_tiles and sharers > 1:
            own = _partial(arguments.partials, start // schedule.share, begin == tile_start, CONFIG)
            offsets, exists = _places(sums, schedule, CONFIG)
            for index in gl.static_range(len(sums)):
                gl.store(own + offsets[index], sums[index], exists)
            finishes = arrive(counter, sharers)
            if finishes:
                sums = _add_up(sums, arguments.partials, first, sharers, schedule, CONFIG)
        if finishes:
            if not CONFIG.prefetches_inputs:
                inputs = _load_inputs(arguments, origin, CONFIG)
            _finish(sums, inputs, batches, arguments, origin, tile % CONFIG.parts, CONFIG, EPILOGUE)


@gluon.jit
def few_row_gemm(arguments: Arguments, CONFIG: gl.constexpr, EPILOGUE: gl.constexpr) -> None:
    """Run this block's share, if it has one in this matmul.

    The weights have a loader of their own, so that they can arrive while the previous kernel still computes the rows.
    """
    DTYPE: gl.constexpr = arguments.a[0].dtype
    start, stop = _own_steps(arguments.schedule)
    if (start >= 0) & (start < stop):
        if arguments.schedule.handover < 0:  # the next kernel's blocks then replace the previous one's as those end
            bl.start_next_kernel()
        weights, rows = (), (bl.alloc(DTYPE, (CONFIG.row_stages, CONFIG.a_block[0], CONFIG.depth)),)
        for _ in gl.static_range(CONFIG.products):
            weights += (bl.alloc(arguments.weights[0].dtype, CONFIG.weight_stack),)
        for index in gl.static_range(1, len(arguments.a)):
            rows += (bl.alloc(arguments.a[index].dtype, (CONFIG.row_stages, CONFIG.slices, CONFIG.depth)),)
        rings = (bl.ring(weights), bl.ring(rows))
        consumer = bl.role(_consume, (rings, arguments, CONFIG, EPILOGUE), 4, CONFIG.registers[0])
        weight_loader = bl.role(
            _load_weights,
            (rings[0], arguments.weights, arguments.schedule, CONFIG),
            1,
            CONFIG.registers[1],
        )
        row_loader = bl.role(_load_rows, (rings[1], arguments.a, arguments.schedule, CONFIG), 1, CONFIG.registers[1])
        bl.specialize((consumer, weight_loader, row_loader))
