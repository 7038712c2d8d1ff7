"""Attention backward: one launch owns bands of queries, and another owns bands of keys.

Both run the same loop. A band keeps its own two operands, (q, dout) or (k, v), and steps through blocks of the other
two. It recomputes the scores and the weights' gradients, and adds up the gradients of its own rows. That takes
seven products and no atomics. With five, the second launch does the work of the first too: see query_sums.py.

A score's gradient is weight * (weight's gradient - delta), where a row's delta is dout . out. That inherits the
rounding of out, which outweighs the difference when a row has few keys. Such a band of queries steps through its keys
twice: the first time, it corrects each delta so that the row's gradients sum to zero, for both launches.

A sink's weight is part of the saved totals, so the loop does not know of sinks. A sink's gradient is -weight * delta.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ...language.attention_parts import chained_mma, mma_finish, operand_layout
from ..pointers import Extent, store_tile
from . import problem
from .dealing import consume_tiles, load_tiles, tickets_for
from .dropout import dropped, survivors
from .lists import first_column
from .pacing import await_turn, pass_turn, skip, turns_for
from .query_sums import add_piece, clear_band, exchanges_for, multiply_keys
from .schedule import BAND, Schedule, clear_blocks, reach, sees_few_keys
from .sinks import load_sinks
from .tiles import apply_masks, as_operand, load_inputs, mask_listed_block, own_operand, result_queue, store_result

ROW_TERMS = gl.constexpr(problem.ROW_TERMS)


@gluon.jit
def bufops_attention_prepare_rows(
    tensors: gl.tuple,
    statistics: gl.tensor,
    of_totals: gl.tuple,
    sums: gl.tuple,
    terms: gl.tensor,
    rate: gl.tensor,
    sizes: gl.tuple,
    CONFIG: gl.constexpr,
) -> None:
    """Fill `terms`, whose rows are padded to whole bands. `tensors` are out and dout, each with three strides.

    `of_totals` may hold the gradients of the rows' log-sum-exps. Each adds weight * itself to a score's gradient.
    `sums` may hold those of the queries' gradients, to be cleared.
    """
    heads, queries, size = sizes
    bands = gl.cdiv(queries, BAND)
    flat_head, band = (gl.program_id(0) // bands).to(gl.int64), gl.program_id(0) % bands
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    rows = band * BAND + gl.arange(0, BAND, gl.SliceLayout(1, LAYOUT))
    columns = gl.arange(0, CONFIG.width, gl.SliceLayout(0, LAYOUT))[None, :]
    # Rounding to multiples of 8 changes nothing, but proves the alignment to the compiler.
    inside = (rows < queries)[:, None] & (columns < size // 8 * 8)
    bl.follow_previous_kernel()
    if len(sums):
        clear_band(sums[0], CONFIG)
    products = 1.0
    for index in gl.static_range(2):
        pointer, batch_stride, head_stride, row_stride = tensors[index]
        offsets = flat_head // heads * batch_stride + flat_head % heads * head_stride + rows * row_stride
        products *= gl.load(pointer + (offsets // 8 * 8)[:, None] + columns, inside, 0.0).to(gl.float32)
    saved = statistics + flat_head * 2 * queries + rows
    top, offset = gl.load(saved, rows < queries, 0.0), -gl.log2(gl.load(saved + queries, rows < queries, 1.0))
    pointers = terms + flat_head * ROW_TERMS * bands * BAND + rows
    gl.store(pointers, offset - top * rate if CONFIG.moderate else offset)
    deltas = gl.sum(products, 1)
    if len(of_totals):
        deltas -= gl.load(of_totals[0] + flat_head * queries + rows, rows < queries, 0.0)
    gl.store(pointers + bands * BAND, deltas)
    gl.store(pointers + 2 * bands * BAND, top)


@gluon.jit
def _query_heads(schedule: Schedule, head: gl.tensor, CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The query heads that a tile serves."""
    if CONFIG.by_keys:
        return head * schedule.group, (head + 1) * schedule.group
    else:
        return head, head + 1


@gluon.jit
def _load(
    position: gl.tensor,
    wave: gl.tensor,
    origin: gl.tuple,
    rings: gl.tuple,
    tensors: gl.tuple,
    terms: gl.base_value,
    summary: gl.tuple,
    schedule: Schedule,
    CONFIG: gl.constexpr,
) -> gl.tensor:
    owned, streamed, _exchanges = rings
    batch, head, row = origin
    own = owned.acquire(wave)
    for band in gl.static_range(CONFIG.tiling.consumers):
        for index in gl.static_range(2):
            own.load(tensors[index], (batch, head, gl.maximum(row + band * BAND, 0), 0), own.buffers[index][band])
    first_head, last_head = _query_heads(schedule, head, CONFIG)
    for query_head in range(first_head, last_head):
        loaded, _, clear = reach(schedule, summary, (batch, query_head, row), 0, CONFIG)
        start, stop = loaded
        other_head = query_head if CONFIG.by_keys else head // schedule.group
        end = stop
        if CONFIG.few_keys:
            end += gl.where(sees_few_keys(schedule, summary, (batch, head, row), CONFIG), stop - start, 0)
        for visit in range(start, end):
            block = gl.where(visit < stop, visit, visit - stop + start) if CONFIG.few_keys else visit
            column, slot = first_column(block, clear, CONFIG), streamed.acquire(position)
            for index in gl.static_range(2):
                slot.load(tensors[2 + index], (batch, other_head, column, 0), slot.buffers[index])
            for index in gl.static_range(2, len(slot.buffers)):
                slot.load(terms, (batch, query_head, index - 2, column), slot.buffers[index])
            position += 1
    return position


@gluon.jit
def _term_places(terms: gl.tensor, schedule: Schedule, origin: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    """Pointers to the first term of a band's rows, the distance to the next term, and which rows exist."""
    batch, head, row = origin
    padded = gl.cdiv(schedule.rows, BAND) * BAND
    rows = row + gl.arange(0, BAND, gl.SliceLayout(1, bl.accumulator_layout(CONFIG.tiling.block)))
    pointers = terms + (batch * schedule.heads + head).to(gl.int64) * ROW_TERMS * padded + rows
    return pointers, padded, (rows >= 0) & (rows < padded)


@gluon.jit
def _terms_of_band(terms: gl.tensor, schedule: Schedule, origin: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    pointers, distance, exists = _term_places(terms, schedule, origin, CONFIG)
    loaded = ()
    for index in gl.static_range(ROW_TERMS - CONFIG.moderate):
        loaded += (gl.load(pointers + index * distance, exists)[:, None],)
    return loaded


@gluon.jit
def _band_rows(row: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    return row + gl.arange(0, BAND, gl.SliceLayout(1, bl.accumulator_layout(CONFIG.tiling.block)))[:, None]


@gluon.jit
def _sink_weights(
    sinks: gl.tuple, terms: gl.tuple, rate: gl.tensor, schedule: Schedule, origin: gl.tuple, CONFIG: gl.constexpr
) -> gl.tensor:
    queries = _band_rows(origin[2], CONFIG)
    scores = load_sinks(sinks, origin[0], origin[1], queries, (queries >= 0) & (queries < schedule.rows))
    if not CONFIG.moderate:
        scores -= terms[2]
    return gl.exp2(gl.minimum(scores * rate + terms[0], 0.0))  # the rounding of a huge sink must not overflow


@gluon.jit
def _store_sink_gradients(
    pointer: gl.tensor, weights: gl.tensor, terms: gl.tuple, schedule: Schedule, origin: gl.tuple, CONFIG: gl.constexpr
) -> None:
    queries = _band_rows(origin[2], CONFIG)
    pointers = pointer + (origin[0] * schedule.heads + origin[1]).to(gl.int64) * schedule.rows + queries
    gl.store(pointers, -weights * terms[1], (queries >= 0) & (queries < schedule.rows))


@gluon.jit
def _store_bias_gradients(
    tile: gl.tensor, target: gl.tuple, schedule: Schedule, origin: gl.tuple, CONFIG: gl.constexpr
) -> None:
    tensor, factor = target
    corner = (origin[0] * schedule.heads + origin[1], origin[2], origin[3])
    rounded = (tile * factor).to(tensor[0].dtype.element_ty)
    store_tile(tensor, Extent(schedule.rows, schedule.columns), corner, rounded, CONFIG.of_bias)


@gluon.jit
def _recompute(
    streamed: bl.Ring,
    step: gl.tensor,
    origin: gl.tuple,
    is_partial: gl.tensor,
    band: gl.tuple,
    terms: gl.tuple,
    EDGE: gl.constexpr,
    CONFIG: gl.constexpr,
    PROGRAMS: gl.tuple,
) -> gl.tuple:
    """A block's buffers, its weights, its products (the scores', then the weights' gradients), and what they used."""
    schedule, inputs, mask, rate, turns, who, own, dropout, _exchanges, _sums, _of_bias = band
    BLOCK: gl.constexpr = CONFIG.tiling.block
    slot = streamed.wait(step)
    await_turn(turns, step, who, CONFIG)
    due = (chained_mma(own_operand(own[0], who, step, CONFIG), slot[0], bl.accumulator(BAND, BLOCK), False, True),)
    if CONFIG.wants_scores:
        due += (chained_mma(own_operand(own[1], who, step, CONFIG), slot[1], bl.accumulator(BAND, BLOCK), False, True),)
    sides = load_inputs(inputs, schedule, origin, BLOCK, CONFIG)
    products = mma_finish(due)
    pass_turn(turns, step, who, CONFIG)
    if EDGE:
        # It passes at once. Its branch keeps the assembler from computing the masks early and spilling.
        streamed.wait(step)
    for index in gl.static_range(2, len(slot)):
        terms += (bl.to_tensor(slot[index], bl.accumulator_layout(BLOCK)),)
    scores, kept = PROGRAMS[0]((products[0],), *sides)[0], ()
    if EDGE and CONFIG.listed:
        scores = mask_listed_block(scores, is_partial, inputs, schedule, origin, CONFIG, PROGRAMS[-1])
        kept = scores != float("-inf")
    elif EDGE:
        scores, kept = apply_masks(scores, mask, schedule, origin, CONFIG)
    if not CONFIG.moderate:
        scores -= terms[2]
    exponents = scores * rate + terms[0]
    weights, survives = gl.exp2(gl.minimum(exponents, 0.0) if CONFIG.capped else exponents), ()
    if CONFIG.dropout:
        survives = survivors(dropout, origin, CONFIG)
        if CONFIG.wants_scores:
            products = (products[0], gl.where(survives, products[1] * dropout[4], 0.0))
    return slot, weights, products, (terms[1], sides, kept, survives)


@gluon.jit
def _refine_deltas(
    streamed: bl.Ring,
    position: gl.tensor,
    terms: gl.tensor,
    summary: gl.tuple,
    tile: gl.tuple,
    band: gl.tuple,
    own_terms: gl.tuple,
    sink_weights: gl.base_value,
    WHO: gl.constexpr,
    CONFIG: gl.constexpr,
    PROGRAMS: gl.tuple,
) -> gl.tuple:
    """Correct the band's deltas, in `terms` too. Returns the ring's next position and the band's terms.

    A row's weights sum to 1, so the sum of its scores' gradients is the error of its delta.
    """
    schedule, turns = band[0], band[4]
    batch, head, row = tile[0], tile[1], tile[2] + WHO * BAND
    # As a column, this would take a register for each column of a block.
    errors = gl.zeros([BAND], gl.float32, gl.SliceLayout(1, bl.accumulator_layout(CONFIG.tiling.block)))
    if sees_few_keys(schedule, summary, tile, CONFIG):
        loaded, used, _clear = reach(schedule, summary, tile, WHO, CONFIG)
        base = position - loaded[0]
        skip((streamed,), turns, position, base + used[0], WHO, CONFIG)
        for block in range(used[0], used[1]):
            origin = (batch, head, row, block * CONFIG.tiling.block)
            recomputed = _recompute(streamed, base + block, origin, False, band, own_terms, True, CONFIG, PROGRAMS)
            weights, products = recomputed[1:3]
            streamed.release(base + block)
            errors += gl.sum(weights * (products[1] - own_terms[1]), 1)
        if CONFIG.sinks:
            errors -= gl.sum(sink_weights * own_terms[1], 1)
        position = base + loaded[1]
        skip((streamed,), turns, base + used[1], position, WHO, CONFIG)
        pointers, distance, exists = _term_places(terms, schedule, (batch, head, row), CONFIG)
        gl.store(pointers + distance, gl.load(pointers + distance, exists) + errors, exists)
    deltas = own_terms[1] + errors[:, None]
    return position, (own_terms[0], deltas) if CONFIG.moderate else (own_terms[0], deltas, own_terms[2])


@gluon.jit
def _step(
    totals: gl.tuple,
    streamed: bl.Ring,
    base: gl.tensor,
    block: gl.tensor,
    clear: gl.tuple,
    origin: gl.tuple,
    band: gl.tuple,
    terms: gl.tuple,
    EDGE: gl.constexpr,
    WHO: gl.constexpr,
    CONFIG: gl.constexpr,
    PROGRAMS: gl.tuple,
) -> gl.tuple:
    """Add one block to the totals: the gradient of the band's first operand, then that of the values."""
    step, origin = base + block, (origin[0], origin[1], origin[2], first_column(block, clear, CONFIG))
    is_partial = block * CONFIG.tiling.block < clear[0]
    slot, weights, products, used = _recompute(streamed, step, origin, is_partial, band, terms, EDGE, CONFIG, PROGRAMS)
    deltas, sides, kept, survives = used
    operands, due = (), ()
    if CONFIG.wants_scores:
        accumulators = (products[0], weights * (products[1] - deltas))
        if CONFIG.of_bias is not None:
            of_bias = PROGRAMS[2](accumulators, *sides)[0]
            _store_bias_gradients(gl.where(kept, of_bias, 0.0) if EDGE else of_bias, band[10], band[0], origin, CONFIG)
        gradient = PROGRAMS[1](accumulators, *sides)[0]
        if EDGE and not CONFIG.plain:
            gradient = gl.where(kept, gradient, 0.0)
        if EDGE and CONFIG.tiling.adds_queries:
            gradient = gl.where(_band_rows(origin[2], CONFIG) < band[0].rows, gradient, 0.0)
        gradient = as_operand(gradient, slot[0].dtype, CONFIG)
        operands += (gradient,)
    if CONFIG.wants_values:
        if CONFIG.dropout:
            weights = dropped(weights, survives, band[7])
        weights = as_operand(weights, slot[0].dtype, CONFIG)
        operands += (weights,)
    if CONFIG.by_keys and not CONFIG.tiling.adds_queries:  # the exchange has a fence of its own
        bl.fence_async_shared()  # orders the reads before the TMA write that refills the slot
    if CONFIG.wants_scores:
        due += (chained_mma(gradient, slot[0], totals[0]),)
    if CONFIG.wants_values:
        due += (chained_mma(weights, slot[1], totals[len(totals) - 1]),)
    if CONFIG.tiling.adds_queries:
        schedule, keys, exchanges, sums = band[0], band[6][0], band[8], band[9][0]
        piece = multiply_keys(exchanges, gradient, keys, step, WHO)
        finished = mma_finish(due + operands, 2)
        streamed.release(step)
        piece = mma_finish((piece,))[0]
        exchanges[1 - WHO].release(step)
        flat_head = (origin[0] * schedule.heads * schedule.group + origin[1]).to(gl.int64)
        sums += flat_head * gl.cdiv(schedule.columns, BAND) * (BAND * CONFIG.width)
        add_piece(piece, sums, schedule.columns, origin[3], WHO, CONFIG)
    else:
        finished = mma_finish(due + operands)
        streamed.release(step)
    return finished[: len(totals)]


@gluon.jit
def _consume(
    position: gl.tensor,
    stored: gl.tensor,
    wave: gl.tensor,
    tile: gl.tuple,
    queue: bl.StoreQueue,
    rings: gl.tuple,
    turns: bl.Turns,
    outputs: gl.tuple,
    terms: gl.base_value,
    sums: gl.tuple,
    sides: gl.tuple,
    factors: gl.tuple,
    schedule: Schedule,
    WHO: gl.constexpr,
    CONFIG: gl.constexpr,
    PROGRAMS: gl.tuple,
) -> gl.tuple:
    owned, streamed, exchanges = rings
    inputs, mask, summary, sinks, dropout, of_bias = sides
    rate, scale = factors
    batch, head, tile_row = tile
    row = tile_row + WHO * BAND
    own_terms, own, totals = (), (), ()
    if not CONFIG.by_keys:
        own_terms = _terms_of_band(terms, schedule, (batch, head, row), CONFIG)
    stacks = owned.wait(wave)
    for index in gl.static_range(2):
        if CONFIG.tiling.in_registers:
            own += (bl.to_tensor(stacks[index][WHO], operand_layout(CONFIG.tiling.block)),)
        else:
            own += (stacks[index],)
    if CONFIG.tiling.in_registers:
        bl.fence_async_shared()  # orders the reads before the TMA write that refills the slot
        owned.release(wave)
    for _ in gl.static_range(len(outputs)):
        totals += (gl.zeros([BAND, CONFIG.width], gl.float32, bl.accumulator_layout(CONFIG.width)),)
    band = (schedule, inputs, mask, rate, turns, WHO, own, dropout, exchanges, sums, of_bias)
    sink_weights = ()
    if CONFIG.sinks:
        sink_weights = _sink_weights(sinks[0], own_terms, rate, schedule, (batch, head, row), CONFIG)
    if CONFIG.few_keys:
        position, own_terms = _refine_deltas(
            streamed, position, terms, summary, tile, band, own_terms, sink_weights, WHO, CONFIG, PROGRAMS
        )
    if CONFIG.sinks:
        _store_sink_gradients(sinks[1], sink_weights, own_terms, schedule, (batch, head, row), CONFIG)
    first_head, last_head = _query_heads(schedule, head, CONFIG)
    for query_head in range(first_head, last_head):
        loaded, used, clear = reach(schedule, summary, (batch, query_head, tile_row), WHO, CONFIG)
        base = position - loaded[0]
        if CONFIG.tiling.adds_queries:
            used = loaded  # the other band waits for this one's gradients
        skip((streamed,), turns, position, base + used[0], WHO, CONFIG)
        # Loops of their own: with one loop and a branch, the two kinds of step would share MMA descriptors.
        clear_first, clear_last = clear_blocks(used, clear, CONFIG)
        if CONFIG.tiling.adds_queries:  # keys past the end must add nothing
            clear_last = gl.where(row + BAND > schedule.rows, clear_first, clear_last)
        origin = (batch, query_head, row)
        for side in range(2):
            for block in range(used[0] if side == 0 else clear_last, clear_first if side == 0 else used[1]):
                totals = _step(
                    totals, streamed, base, block, clear, origin, band, own_terms, True, WHO, CONFIG, PROGRAMS
                )
            for block in range(clear_first, clear_last if side == 0 else clear_first):
                totals = _step(
                    totals, streamed, base, block, clear, origin, band, own_terms, False, WHO, CONFIG, PROGRAMS
                )
        position = base + loaded[1]
        skip((streamed,), turns, base + used[1], position, WHO, CONFIG)
    if not CONFIG.tiling.in_registers:
        owned.release(wave)
    if (row >= 0) & (row < schedule.rows):
        for index in gl.static_range(len(outputs)):
            total = totals[index] * scale if index == 0 and CONFIG.wants_scores else totals[index]
            if CONFIG.dropout and CONFIG.wants_values and index == len(outputs) - 1:
                total *= dropout[4]
            stored = store_result(queue, stored, total, outputs[index], (batch, head, row))
    return position, stored


@gluon.jit
def backward(
    tensors: gl.tuple,
    outputs: gl.tuple,
    terms: gl.base_value,
    sums: gl.tuple,
    sides: gl.tuple,
    factors: gl.tuple,
    schedule: Schedule,
    CONFIG: gl.constexpr,
    PROGRAMS: gl.tuple,
) -> None:
    """`tensors` are the two owned operands, then the two others. `terms` is a descriptor where keys are owned.

    `PROGRAMS` are the score program and its derivative, and then any mask program or derivative of a bias.
    """
    DTYPE: gl.constexpr = tensors[0].dtype
    CONSUMERS: gl.constexpr = CONFIG.tiling.consumers
    STAGES: gl.constexpr = CONFIG.tiling.stages
    bands, blocks = (), ()
    for _ in gl.static_range(2):
        bands += (bl.alloc(DTYPE, (1 + CONFIG.tiling.tiles_ahead, CONSUMERS, BAND, CONFIG.width)),)
        blocks += (bl.alloc(DTYPE, (STAGES, CONFIG.tiling.block, CONFIG.width)),)
    if CONFIG.by_keys:
        for _ in gl.static_range(ROW_TERMS - CONFIG.moderate):
            blocks += (bl.alloc(gl.float32, (STAGES, 1, CONFIG.tiling.block)),)
    rings = (bl.ring(bands, CONSUMERS), bl.ring(blocks, CONSUMERS), exchanges_for(DTYPE, CONFIG))
    turns, tickets = turns_for(CONFIG), tickets_for(CONFIG)
    roles = ()
    for who in gl.static_range(CONSUMERS):
        queue = result_queue(DTYPE, CONFIG)
        own = (rings, turns, outputs, terms, sums, sides, factors, schedule)
        roles += (
            bl.role(
                consume_tiles, (_consume, own, tickets, queue, schedule, who, CONFIG, PROGRAMS), 4, CONFIG.registers[0]
            ),
        )
    own = (rings, tensors, terms, sides[2], schedule)
    roles += (bl.role(load_tiles, (_load, own, tickets, sides[2], schedule, CONFIG), 1, CONFIG.registers[1]),)
    bl.specialize(roles)
