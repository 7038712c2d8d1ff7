"""The warp roles of a GEMM: a producer that runs the loader, and consumers that run the main loop and a store each.

The roles know the four parts only by their methods, so a kernel may replace any of them:

    scheduler   place(), units(), work(unit), steps(unit), whole_tiles(), origin(tile), and the result's `extent(work)`
    loader      load(work, position)
    main loop   multiply(position, work, turn)
    store       prefetch(...), finish(...), keep_partial(...), drain(), and `inputs`, with load(origin, position)
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from .scheduler import BAND


@gluon.jit
def _produce(loader: gl.base_value, scheduler: gl.base_value, CONFIG: gl.constexpr) -> None:
    position = 0
    block, blocks = scheduler.place()
    for unit in range(block, scheduler.units(), blocks):
        work = scheduler.work(unit, CONFIG)
        bl.follow_previous_kernel(after=work.origin)
        position = loader.load(work, position, CONFIG)


@gluon.jit
def _share(scheduler: gl.base_value, CONFIG: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """A consumer's first unit, the distance between its units, and its first row within a tile."""
    block, blocks = scheduler.place()
    if CONFIG.tiling.pingpong:
        return block + CONFIG.consumer * blocks, len(CONFIG.by_consumer) * blocks, 0
    else:
        return block, blocks, CONFIG.first_band * BAND


@gluon.jit
def _produce_inputs(inputs: gl.base_value, scheduler: gl.base_value, CONFIG: gl.constexpr) -> None:
    first_unit, stride, own_row = _share(scheduler, CONFIG)
    position = 0
    bl.follow_previous_kernel()
    for tile in range(first_unit, scheduler.whole_tiles(), stride):
        batch, row, column = scheduler.origin(tile, CONFIG)
        inputs.load((batch, row + own_row, column + CONFIG.panel * CONFIG.width), position, CONFIG)
        position += CONFIG.chunks * CONFIG.bands


@gluon.jit
def _consume(mainloop: gl.base_value, store: gl.base_value, scheduler: gl.base_value, CONFIG: gl.constexpr) -> None:
    first_unit, stride, own_row = _share(scheduler, CONFIG)
    position, turn, chunks_done = 0, CONFIG.consumer + 0, 0
    for unit in range(first_unit, scheduler.units(), stride):
        work = scheduler.work(unit, CONFIG)
        batch, row, column = work.origin
        origin = (batch, row + own_row, column + CONFIG.panel * CONFIG.width)
        bl.follow_previous_kernel(after=origin)
        prefetched = store.prefetch(scheduler.extent(work), origin, CONFIG)
        if CONFIG.tiling.pingpong:  # noqa: SIM102  # one condition is known at compile time, the other is not
            if turn > 0:
                position += scheduler.steps(unit - scheduler.place()[1], CONFIG)  # the other consumer's
        totals = mainloop.multiply(position, work, turn, CONFIG)
        position += work.steps
        turn += len(CONFIG.by_consumer)
        if unit < scheduler.whole_tiles():
            store.finish(totals, prefetched, scheduler.extent(work), origin, chunks_done, CONFIG)
            chunks_done += CONFIG.chunks * CONFIG.bands
        elif CONFIG.splits_k:
            store.keep_partial(totals, (unit - scheduler.whole_tiles()) * CONFIG.tiling.rows + own_row, CONFIG)
    store.drain(CONFIG)


@gluon.jit
def run_pipeline(
    scheduler: gl.base_value, loader: gl.base_value, mainloop: gl.base_value, stores: gl.tuple, CONFIG: gl.constexpr
) -> None:
    """Run all of the scheduler's work. There is a store for each consumer."""
    consumers = ()
    producers = (bl.role(_produce, (loader, scheduler, CONFIG), CONFIG.loader_warps, CONFIG.registers[1]),)
    for who in gl.static_range(len(stores)):
        consumers += (
            bl.role(_consume, (mainloop, stores[who], scheduler, CONFIG.by_consumer[who]), 4, CONFIG.registers[0]),
        )
        if CONFIG.streamed_inputs:
            # A warp of its own: waiting for the epilogue must not hold up the next tile's operands.
            producers += (
                bl.role(
                    _produce_inputs, (stores[who].inputs, scheduler, CONFIG.by_consumer[who]), 1, CONFIG.input_registers
                ),
            )
    bl.specialize(consumers + producers)
