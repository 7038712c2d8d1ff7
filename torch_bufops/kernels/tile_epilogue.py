"""Take a finished tile through the epilogue, one chunk at a time, and store it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from .. import language as bl
from .hopper import BAND_ROWS
from .pointers import load_tile, place_of, store_group, store_tile
from .schedule import Schedule

BAND = gl.constexpr(BAND_ROWS)


@gluon.jit
def chunk_buffers(descriptors: gl.tuple, STAGES: gl.constexpr, CONFIG: gl.constexpr) -> gl.tuple:
    return [bl.alloc(descriptor.dtype, (STAGES, BAND, CONFIG.chunk)) for descriptor in descriptors]


@gluon.jit
def stream_inputs(
    ring: bl.Ring, descriptors: gl.tuple, origin: gl.tuple, first_step: gl.tensor, CONFIG: gl.constexpr
) -> None:
    """Load the full-size inputs of one consumer's tile, in the order in which `finish_tile` takes them."""
    batch, row, column = origin
    for index in range(CONFIG.chunks * CONFIG.bands):
        slot = ring.acquire(first_step + index)
        at = (batch, row + index % CONFIG.bands * BAND, column + index // CONFIG.bands * CONFIG.chunk)
        for i in gl.static_range(len(descriptors)):
            slot.load(descriptors[i], at, slot.buffers[i])


@gluon.jit
def _load_column_vectors(
    tensors: gl.tuple, schedule: Schedule, origin: gl.tuple, chunk: gl.tensor, CONFIG: gl.constexpr
) -> gl.tuple:
    LAYOUT: gl.constexpr = bl.accumulator_layout(CONFIG.chunk)
    at = (origin[0], origin[1], origin[2] + chunk * CONFIG.chunk)
    vectors = ()
    for i in gl.static_range(len(CONFIG.inputs)):
        if CONFIG.inputs[i].has_rows:
            vectors += (0,)
        else:
            tensor = tensors[CONFIG.input_places[i]]
            vectors += (load_tile(tensor, schedule, at, (BAND, CONFIG.chunk), LAYOUT, CONFIG.inputs[i]),)
    return vectors


@gluon.jit
def _load_row_vectors(tensors: gl.tuple, schedule: Schedule, origin: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    LAYOUT: gl.constexpr = bl.accumulator_layout(CONFIG.chunk)
    vectors = ()
    for i in gl.static_range(len(CONFIG.inputs)):
        if CONFIG.prefetched_rows[i]:
            tensor = tensors[CONFIG.input_places[i]]
            vectors += (load_tile(tensor, schedule, origin, (BAND, CONFIG.chunk), LAYOUT, CONFIG.inputs[i]),)
        else:
            vectors += (0,)
    return vectors


@gluon.jit
def prefetch(tensors: gl.tuple, schedule: Schedule, origin: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    """Load the vectors of as many chunks as fit, and those of each band. The main loop then hides their latency."""
    vectors, by_rows = (), ()
    for chunk in gl.static_range(CONFIG.prefetched_chunks):
        vectors += (_load_column_vectors(tensors, schedule, origin, chunk, CONFIG),)
    for band in gl.static_range(CONFIG.bands):
        by_rows += (_load_row_vectors(tensors, schedule, (origin[0], origin[1] + band * BAND, origin[2]), CONFIG),)
    return vectors, by_rows


@gluon.jit
def _finish_chunk(
    sums: gl.tuple,
    vectors: gl.tuple,
    by_rows: gl.tuple,
    io: gl.tuple,
    schedule: Schedule,
    origin: gl.tuple,
    step: gl.tensor,
    CONFIG: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> gl.tuple:
    """Returns the epilogue's results, whose groups are not stored yet."""
    ring, pointer_inputs, queue, descriptors, pointer_outputs = io
    LAYOUT: gl.constexpr = bl.accumulator_layout(CONFIG.chunk)
    if CONFIG.streamed_inputs:
        streamed = ring.take(step, LAYOUT)
    inputs = ()
    for i in gl.static_range(len(CONFIG.inputs)):
        if CONFIG.inputs[i].by_tma:
            inputs += (streamed[CONFIG.input_places[i]],)
        elif CONFIG.prefetched_rows[i]:
            inputs += (by_rows[i],)
        elif CONFIG.inputs[i].has_rows:
            tensor = pointer_inputs[CONFIG.input_places[i]]
            inputs += (load_tile(tensor, schedule, origin, (BAND, CONFIG.chunk), LAYOUT, CONFIG.inputs[i]),)
        else:
            inputs += (vectors[i],)
    results = EPILOGUE(sums, inputs, place_of(schedule, origin, (BAND, CONFIG.chunk), LAYOUT, CONFIG))
    queued = ()
    for i in gl.static_range(len(results)):
        if CONFIG.outputs[i].by_tma:
            queued += (results[i],)
        elif CONFIG.outputs[i].grouped == "":
            store_tile(pointer_outputs[CONFIG.output_places[i]], schedule, origin, results[i], CONFIG.outputs[i])
    if CONFIG.streamed_outputs:
        queue.store(step, queued, descriptors, origin)
    return results


@gluon.jit
def _store_groups(
    tensors: gl.tuple, schedule: Schedule, origin: gl.tuple, results: gl.tuple, CONFIG: gl.constexpr
) -> None:
    for i in gl.static_range(len(results)):
        if CONFIG.outputs[i].grouped != "":
            tensor = tensors[CONFIG.output_places[i]]
            store_group(tensor, schedule, origin, results[i], (BAND, CONFIG.chunk), CONFIG.outputs[i])


@gluon.jit
def _finish_chunks(
    parts: gl.tuple,
    prefetched: gl.tuple,
    io: gl.tuple,
    schedule: Schedule,
    origin: gl.tuple,
    first_step: gl.tensor,
    CONFIG: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    """One lap: the first chunks of each band's `parts`. Each chunk's vectors are loaded a chunk ahead, or earlier."""
    LAP: gl.constexpr = CONFIG.chunks // CONFIG.laps
    batch, row, column = origin
    vectors, by_rows = prefetched
    finished = ()
    for chunk in gl.static_range(LAP):
        for ahead in gl.static_range(len(vectors), min(chunk + 2, LAP)):
            vectors += (_load_column_vectors(io[1], schedule, origin, ahead, CONFIG),)
        for band in gl.static_range(CONFIG.bands):
            sums = ()
            for segment in gl.static_range(CONFIG.n_segments):
                sums += (parts[band][segment * CONFIG.chunks + chunk],)
            at = (batch, row + band * BAND, column + chunk * CONFIG.chunk)
            step = first_step + (chunk * CONFIG.bands + band)
            results = _finish_chunk(sums, vectors[chunk], by_rows[band], io, schedule, at, step, CONFIG, EPILOGUE)
            if CONFIG.defers_groups:
                finished += ((at, results),)
            else:
                _store_groups(io[4], schedule, at, results, CONFIG)
    for index in gl.static_range(len(finished)):
        _store_groups(io[4], schedule, finished[index][0], finished[index][1], CONFIG)


@gluon.jit
def _rotated(parts: gl.tuple, COUNT: gl.constexpr) -> gl.tuple:
    rotated = ()
    for index in gl.static_range(len(parts)):
        rotated += (parts[(index + COUNT) % len(parts)],)
    return rotated


@gluon.jit
def finish_tile(
    totals: gl.tuple,
    prefetched: gl.tuple,
    io: gl.tuple,
    schedule: Schedule,
    origin: gl.tuple,
    first_step: gl.tensor,
    CONFIG: gl.constexpr,
    EPILOGUE: gl.constexpr,
) -> None:
    LAP: gl.constexpr = CONFIG.chunks // CONFIG.laps
    parts = [bl.split_columns(total, CONFIG.chunk) for total in totals]
    if CONFIG.laps == 1:
        _finish_chunks(parts, prefetched, io, schedule, origin, first_step, CONFIG, EPILOGUE)
    else:
        for chunk in range(0, CONFIG.chunks, LAP):
            at = (origin[0], origin[1], origin[2] + chunk * CONFIG.chunk)
            _finish_chunks(parts, prefetched, io, schedule, at, first_step + chunk * CONFIG.bands, CONFIG, EPILOGUE)
            parts = [_rotated(band, LAP) for band in parts]
