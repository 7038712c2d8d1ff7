"""The store: it takes a consumer's accumulators through the epilogue, one chunk at a time, and writes the results."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from ...toolchain.frontend import Record, builtin
from ..hopper import BAND_ROWS
from ..pointers import Extent, load_tile, place_of, store_group, store_tile
from .scheduler import BAND


class Routes(NamedTuple):
    """The epilogue's inputs, or its outputs, by the way in which they are reached."""

    descriptors: tuple[Any, ...]
    pointers: tuple[Any, ...]


class StreamedInputs(Record):
    """The epilogue's full-size inputs, which a producer brings to one consumer through `ring`."""

    @gluon.jit
    def load(self, origin: gl.tuple, first_step: gl.tensor, CONFIG: gl.constexpr) -> None:
        """Load the chunks of one tile, in the order in which the store takes them."""
        batch, row, column = origin
        for index in range(CONFIG.chunks * CONFIG.bands):
            slot = self.ring.acquire(first_step + index)
            at = (batch, row + index % CONFIG.bands * BAND, column + index // CONFIG.bands * CONFIG.chunk)
            for i in gl.static_range(len(self.descriptors)):
                slot.load(self.descriptors[i], at, slot.buffers[i])


class EpilogueStore(Record):
    @gluon.jit
    def prefetch(self, extent: Extent, origin: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
        """Load the vectors of as many chunks as fit, and those of each band. The main loop hides their latency."""
        vectors, by_rows = (), ()
        for chunk in gl.static_range(CONFIG.prefetched_chunks):
            vectors += (_load_column_vectors(self.input_pointers, extent, origin, chunk, CONFIG),)
        for band in gl.static_range(CONFIG.bands):
            at = (origin[0], origin[1] + band * BAND, origin[2])
            by_rows += (_load_row_vectors(self.input_pointers, extent, at, CONFIG),)
        return vectors, by_rows

    @gluon.jit
    def finish(
        self,
        totals: gl.tuple,
        prefetched: gl.tuple,
        extent: Extent,
        origin: gl.tuple,
        first_step: gl.tensor,
        CONFIG: gl.constexpr,
    ) -> None:
        """`first_step` counts the chunks that this store has finished before."""
        LAP: gl.constexpr = CONFIG.chunks // CONFIG.laps
        parts = [bl.split_columns(total, CONFIG.chunk) for total in totals]
        if CONFIG.two_passes:
            prefetched += (_first_pass(self, totals, extent, origin, CONFIG),)
        if CONFIG.laps == 1:
            _finish_chunks(self, parts, prefetched, extent, origin, first_step, CONFIG)
        else:
            for chunk in range(0, CONFIG.chunks, LAP):
                at = (origin[0], origin[1], origin[2] + chunk * CONFIG.chunk)
                _finish_chunks(self, parts, prefetched, extent, at, first_step + chunk * CONFIG.bands, CONFIG)
                parts = [_rotated(band, LAP) for band in parts]

    @gluon.jit
    def send(self, step: gl.tensor, values: gl.tuple, extent: Extent, origin: gl.tuple, CONFIG: gl.constexpr) -> None:
        """Store one chunk of each output that has a descriptor."""
        self.queue.store(step, values, self.outputs.descriptors, origin)

    @gluon.jit
    def keep_partial(self, totals: gl.tuple, first_row: gl.tensor, CONFIG: gl.constexpr) -> None:
        """Write the sums of one slice of K to the workspace, which has the width of a tile."""
        COLUMNS: gl.constexpr = CONFIG.tiling.columns
        LAYOUT: gl.constexpr = totals[0].type.layout
        rows = first_row + gl.arange(0, BAND, gl.SliceLayout(1, LAYOUT))
        pointers = self.partials + rows[:, None] * COLUMNS + gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT))[None, :]
        for band in gl.static_range(CONFIG.bands):
            gl.store(pointers + band * BAND * COLUMNS, totals[band])

    @gluon.jit
    def drain(self, CONFIG: gl.constexpr) -> None:
        if CONFIG.streamed_outputs:
            self.queue.drain()


@builtin
def epilogue_store(inputs: Routes, outputs: Routes, partials: Any, constants: Any, epilogue: Any) -> EpilogueStore:
    config = constants.source

    def buffers(routes: Routes, stages: int) -> tuple[bl.buffer, ...]:
        return tuple(bl.alloc(each.dtype, (stages, BAND_ROWS, config.chunk)) for each in routes.descriptors)

    ring = bl.ring(buffers(inputs, config.input_stages)) if config.streamed_inputs else ()
    return EpilogueStore(
        inputs=StreamedInputs(ring=ring, descriptors=inputs.descriptors),
        input_pointers=inputs.pointers,
        queue=bl.store_queue(buffers(outputs, config.output_stages)) if config.streamed_outputs else (),
        outputs=outputs,
        partials=partials,
        epilogue=gl.constexpr(epilogue),  # a bare jit function would be taken for a method
    )


@gluon.jit
def _load_column_vectors(
    tensors: gl.tuple, extent: Extent, origin: gl.tuple, chunk: gl.tensor, CONFIG: gl.constexpr
) -> gl.tuple:
    LAYOUT: gl.constexpr = bl.accumulator_layout(CONFIG.chunk)
    at = (origin[0], origin[1], origin[2] + chunk * CONFIG.chunk)
    vectors = ()
    for i in gl.static_range(len(CONFIG.inputs)):
        if CONFIG.inputs[i].has_rows:
            vectors += (0,)
        else:
            tensor = tensors[CONFIG.input_places[i]]
            vectors += (load_tile(tensor, extent, at, (BAND, CONFIG.chunk), LAYOUT, CONFIG.inputs[i]),)
    return vectors


@gluon.jit
def _load_row_vectors(tensors: gl.tuple, extent: Extent, origin: gl.tuple, CONFIG: gl.constexpr) -> gl.tuple:
    LAYOUT: gl.constexpr = bl.accumulator_layout(CONFIG.chunk)
    vectors = ()
    for i in gl.static_range(len(CONFIG.inputs)):
        if CONFIG.prefetched_rows[i]:
            tensor = tensors[CONFIG.input_places[i]]
            vectors += (load_tile(tensor, extent, origin, (BAND, CONFIG.chunk), LAYOUT, CONFIG.inputs[i]),)
        else:
            vectors += (0,)
    return vectors


@gluon.jit
def _first_pass(
    store: "EpilogueStore", totals: gl.tuple, extent: Extent, origin: gl.tuple, CONFIG: gl.constexpr
) -> gl.tuple:
    """The rows' statistics, by band and span. The compiler drops the loads that these do not need."""
    SHAPE: gl.constexpr = (BAND, CONFIG.span)
    LAYOUT: gl.constexpr = bl.accumulator_layout(CONFIG.span)
    by_band = ()
    for band in gl.static_range(CONFIG.bands):
        spans, by_span = bl.split_columns(totals[band], CONFIG.span), ()
        for span in gl.static_range(len(spans)):
            at, inputs, statistics = (origin[0], origin[1] + band * BAND, origin[2] + span * CONFIG.span), (), ()
            for i in gl.static_range(len(CONFIG.inputs)):
                inputs += (load_tile(store.input_pointers[i], extent, at, SHAPE, LAYOUT, CONFIG.inputs[i]),)
            found = store.epilogue((spans[span],), inputs, place_of(extent, at, SHAPE, LAYOUT, CONFIG), None, True)
            for i in gl.static_range(len(found)):
                statistics += (gl.convert_layout(found[i], bl.accumulator_layout(CONFIG.chunk), assert_trivial=True),)
            by_span += (statistics,)
        by_band += (by_span,)
    return by_band


@gluon.jit
def _finish_chunk(
    store: "EpilogueStore",
    sums: gl.tuple,
    vectors: gl.tuple,
    by_rows: gl.tuple,
    statistics: gl.tuple,
    extent: Extent,
    origin: gl.tuple,
    step: gl.tensor,
    CONFIG: gl.constexpr,
) -> gl.tuple:
    """Returns the epilogue's results, whose groups are not stored yet."""
    LAYOUT: gl.constexpr = bl.accumulator_layout(CONFIG.chunk)
    if CONFIG.streamed_inputs:
        streamed = store.inputs.ring.take(step, LAYOUT)
    inputs = ()
    for i in gl.static_range(len(CONFIG.inputs)):
        if CONFIG.inputs[i].by_tma:
            inputs += (streamed[CONFIG.input_places[i]],)
        elif CONFIG.prefetched_rows[i]:
            inputs += (by_rows[i],)
        elif CONFIG.inputs[i].has_rows:
            tensor = store.input_pointers[CONFIG.input_places[i]]
            inputs += (load_tile(tensor, extent, origin, (BAND, CONFIG.chunk), LAYOUT, CONFIG.inputs[i]),)
        else:
            inputs += (vectors[i],)
    results = store.epilogue(sums, inputs, place_of(extent, origin, (BAND, CONFIG.chunk), LAYOUT, CONFIG), statistics)
    queued = ()
    for i in gl.static_range(len(results)):
        if CONFIG.outputs[i].by_tma:
            queued += (results[i],)
        elif CONFIG.outputs[i].grouped == "":
            store_tile(store.outputs.pointers[CONFIG.output_places[i]], extent, origin, results[i], CONFIG.outputs[i])
    if CONFIG.streamed_outputs:
        store.send(step, queued, extent, origin, CONFIG)
    return results


@gluon.jit
def _store_groups(tensors: gl.tuple, extent: Extent, origin: gl.tuple, results: gl.tuple, CONFIG: gl.constexpr) -> None:
    for i in gl.static_range(len(results)):
        if CONFIG.outputs[i].grouped != "":
            tensor = tensors[CONFIG.output_places[i]]
            store_group(tensor, extent, origin, results[i], (BAND, CONFIG.chunk), CONFIG.outputs[i])


@gluon.jit
def _finish_chunks(
    store: "EpilogueStore",
    parts: gl.tuple,
    prefetched: gl.tuple,
    extent: Extent,
    origin: gl.tuple,
    first_step: gl.tensor,
    CONFIG: gl.constexpr,
) -> None:
    """One lap: the first chunks of each band's `parts`. Each chunk's vectors are loaded a chunk ahead, or earlier."""
    LAP: gl.constexpr = CONFIG.chunks // CONFIG.laps
    batch, row, column = origin
    vectors, by_rows = prefetched[0], prefetched[1]
    finished = ()
    for chunk in gl.static_range(LAP):
        for ahead in gl.static_range(len(vectors), min(chunk + 1 + CONFIG.vectors_ahead, LAP)):
            vectors += (_load_column_vectors(store.input_pointers, extent, origin, ahead, CONFIG),)
        for band in gl.static_range(CONFIG.bands):
            sums = ()
            for segment in gl.static_range(CONFIG.n_segments):
                sums += (parts[band][segment * CONFIG.chunks + chunk],)
            at = (batch, row + band * BAND, column + chunk * CONFIG.chunk)
            step = first_step + (chunk * CONFIG.bands + band)
            statistics = prefetched[2][band][chunk * CONFIG.chunk // CONFIG.span] if CONFIG.two_passes else None
            results = _finish_chunk(store, sums, vectors[chunk], by_rows[band], statistics, extent, at, step, CONFIG)
            if CONFIG.defers_groups:
                finished += ((at, results),)
            else:
                _store_groups(store.outputs.pointers, extent, at, results, CONFIG)
    for index in gl.static_range(len(finished)):
        _store_groups(store.outputs.pointers, extent, finished[index][0], finished[index][1], CONFIG)


@gluon.jit
def _rotated(parts: gl.tuple, COUNT: gl.constexpr) -> gl.tuple:
    rotated = ()
    for index in gl.static_range(len(parts)):
        rotated += (parts[(index + COUNT) % len(parts)],)
    return rotated
