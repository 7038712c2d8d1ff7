"""What backward needs to know of each query, and the gradients of sinks, which follow from that alone.

A score's gradient is weight * (weight's gradient - delta), where a row's delta is dout . out. A sink's weight is
part of the saved totals, so the main loop does not know of sinks. A sink's gradient is -weight * delta.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from . import problem
from .query_sums import clear_band
from .schedule import BAND, Schedule
from .sinks import load_sinks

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
def term_places(terms: gl.tensor, schedule: Schedule, origin: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    """Pointers to the first term of a band's rows, the distance to the next term, and which rows exist."""
    batch, head, row = origin
    padded = gl.cdiv(schedule.rows, BAND) * BAND
    rows = row + gl.arange(0, BAND, gl.SliceLayout(1, bl.accumulator_layout(CONFIG.tiling.block)))
    pointers = terms + (batch * schedule.heads + head).to(gl.int64) * ROW_TERMS * padded + rows
    return pointers, padded, (rows >= 0) & (rows < padded)


@gluon.jit
def terms_of_band(terms: gl.tensor, schedule: Schedule, origin: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    pointers, distance, exists = term_places(terms, schedule, origin, CONFIG)
    loaded = ()
    for index in gl.static_range(ROW_TERMS - CONFIG.moderate):
        loaded += (gl.load(pointers + index * distance, exists)[:, None],)
    return loaded


@gluon.jit
def band_rows(row: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    return row + gl.arange(0, BAND, gl.SliceLayout(1, bl.accumulator_layout(CONFIG.tiling.block)))[:, None]


@gluon.jit
def weigh_sinks(
    sinks: gl.tuple, terms: gl.tuple, rate: gl.tensor, schedule: Schedule, origin: gl.tuple, CONFIG: gl.constexpr
) -> gl.tensor:
    queries = band_rows(origin[2], CONFIG)
    scores = load_sinks(sinks, origin[0], origin[1], queries, (queries >= 0) & (queries < schedule.rows))
    if not CONFIG.moderate:
        scores -= terms[2]
    return gl.exp2(gl.minimum(scores * rate + terms[0], 0.0))  # the rounding of a huge sink must not overflow


@gluon.jit
def store_sink_gradients(
    pointer: gl.tensor, weights: gl.tensor, terms: gl.tuple, schedule: Schedule, origin: gl.tuple, CONFIG: gl.constexpr
) -> None:
    queries = band_rows(origin[2], CONFIG)
    pointers = pointer + (origin[0] * schedule.heads + origin[1]).to(gl.int64) * schedule.rows + queries
    gl.store(pointers, -weights * terms[1], (queries >= 0) & (queries < schedule.rows))
