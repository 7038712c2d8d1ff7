"""Rings, turns and store queues. They own every barrier and phase.

Each is addressed by a step number that its roles count up from 0. Slot and phase follow from that number, so there
is no cursor for Triton's front end to lose in a loop.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ..toolchain import cache_hints
from ..toolchain.capacity import WARPS
from ..toolchain.drift import thread_barrier, tma_load, tma_store
from ..toolchain.frontend import Record, builtin, emit, side_effect
from .buffers import squeezed, to_buffer, to_tensor
from .bundles import like, several
from .footprint import note_use
from .fragments import obstacle
from .matrix_copies import stmatrix
from .usage import QueueUsage, RingUsage, TurnsUsage
from .views import buffer, require_buffer, tile_of

TMA_SHARED_ALIGNMENT = 128  # bytes


class Slot(Record):
    """A ring's slot that its producer has acquired. All of `buffers` must be loaded."""

    @builtin
    def load(self, descriptor: Any, coordinates: tuple[Any, ...], destination: buffer, once: bool = False) -> None:
        """Start a TMA copy of the tile at `coordinates`. What lies outside the tensor arrives as zeros.

        A tile that is read only `once` is the first to leave L2, so that it pushes nothing else out.
        """
        box = _box(descriptor, destination)
        if once:
            side_effect(cache_hints.BEGIN)
        emit(tma_load, descriptor, _position(descriptor, coordinates), self.full, box)
        if once:
            side_effect(cache_hints.END)


class Ring(Record):
    """Slots that one producer fills, by TMA or from registers, and that consumers drain, both in step order."""

    @builtin
    def acquire(self, step: Any) -> Slot:
        """Wait until the slot of `step` is free, and claim it."""
        full, buffers = self._claim(step)
        emit(mbarrier.expect, full, sum(part.kind.nbytes for part in buffers))
        return Slot(full=full, buffers=like(self.buffers, buffers))

    @builtin
    def put(self, step: Any, values: Any) -> None:
        """Wait until the slot of `step` is free, and fill it from registers."""
        full, buffers = self._claim(step)
        _fill("put", several(values), buffers)
        emit(mbarrier.arrive, full)

    @builtin
    def wait(self, step: Any) -> Any:
        """Wait until the slot of `step` is full, and return its buffers."""
        index, phase = emit(_locate, step, self.stages, 0)
        emit(mbarrier.wait, emit(self.full.index, index), phase)
        return like(self.buffers, _slots(self.buffers, index))

    @builtin
    def release(self, step: Any, when: Any = True) -> None:
        """Hand the slot of `step` back, once the MMAs that read it are done."""
        self.usage.note("release")
        index, _ = emit(_locate, step, self.stages, 0)
        emit(mbarrier.arrive, emit(self.empty.index, index), pred=when)

    @builtin
    def take(self, step: Any, layout: Any = None) -> Any:
        """Wait for the slot of `step`, move its tiles into registers, and release it."""
        values = tuple(to_tensor(tile, layout) for tile in several(self.wait(step)))
        emit(fence_async_shared)  # orders these reads before the TMA write that refills the slot
        self.release(step)
        return like(self.buffers, values)

    def _claim(self, step: Any) -> tuple[Any, tuple[buffer, ...]]:
        # A new barrier counts the phase before its first as complete, so the first lap passes at once.
        index, phase = emit(_locate, step, self.stages, 1)
        emit(mbarrier.wait, emit(self.empty.index, index), phase)
        return emit(self.full.index, index), _slots(self.buffers, index)


class Turns(Record):
    """A ping-pong barrier. It lets several roles through one at a time: turn `n` belongs to role `n % roles`."""

    @builtin
    def wait(self, turn: Any) -> None:
        self.usage.note("turn")
        index, phase = emit(_locate, turn, self.roles, 0)
        emit(mbarrier.wait, emit(self.barriers.index, index), phase)

    @builtin
    def allow(self, turn: Any) -> None:
        """Let `turn` begin. The owner of the turn before it calls this."""
        index, _ = emit(_locate, turn, self.roles, 0)
        emit(mbarrier.arrive, emit(self.barriers.index, index))


class StoreQueue(Record):
    """Staging buffers through which one role sends registers to global memory by TMA."""

    @builtin
    def store(self, step: Any, values: Any, descriptors: Any, coordinates: tuple[Any, ...]) -> Any:
        """Send one value through each buffer. What lies outside a tensor is dropped.

        Returns the buffers that hold the values, which the role may read until its next store.
        """
        self.usage.note("store")
        index, _ = emit(_locate, step, self.stages, 0)
        tiles, descriptors = _slots(self.buffers, index), several(descriptors)
        if len(descriptors) != len(tiles):
            raise ValueError(f"store: {len(descriptors)} descriptors for {len(tiles)} buffers; pass one for each")
        emit(tma.store_wait, (self.stages - 1) * len(tiles))
        emit(thread_barrier)  # only the thread that issued the old copies knows that they are done
        _fill("store", several(values), tiles)
        for descriptor, tile in zip(descriptors, tiles, strict=True):
            emit(tma_store, descriptor, _position(descriptor, coordinates), _box(descriptor, tile))
        return like(self.buffers, tiles)

    @builtin
    def drain(self) -> None:
        """Call before the role ends: shared memory must outlive the copies that read it."""
        emit(tma.store_wait, 0)


@builtin
def ring(buffers: Any, consumers: int = 1, alternating: bool = False) -> Ring:
    """A ring over the leading dimension of `buffers`. Each step is released by `consumers` roles.

    More roles than that may use it if they take different steps, which they show by using turns or by `alternating`.
    """
    return Ring(**ring_fields(buffers, consumers, alternating, arrivals=1))


def ring_fields(buffers: Any, consumers: int, alternating: bool, arrivals: int) -> dict[str, Any]:
    """For a ring whose producer takes `arrivals` to fill a slot."""
    stages = _stages("ring", several(buffers))
    _check_count("ring", "consumers", consumers)
    usage = RingUsage(" and ".join(map(str, several(buffers))), consumers, alternating)
    full, empty = _barriers(stages, arrivals), _barriers(stages, consumers)
    return {"buffers": buffers, "stages": stages, "full": full, "empty": empty, "usage": usage}


@builtin
def turns(roles: int = 2) -> Turns:
    """Turn 0 may begin at once."""
    _check_count("turns", "roles", roles)
    result = Turns(barriers=_barriers(roles, 1), roles=roles, usage=TurnsUsage(roles))
    result.allow(0)
    return result


@builtin
def store_queue(buffers: Any) -> StoreQueue:
    """A queue over the leading dimension of `buffers`, one buffer for each tensor that a step stores."""
    return StoreQueue(buffers=buffers, stages=_stages("store_queue", several(buffers)), usage=QueueUsage())


@gluon.jit
def _locate(step: gl.tensor, STAGES: gl.constexpr, PHASE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    count = gl.cast(step, gl.uint32)
    return (count % STAGES).to(gl.int32), (((count // STAGES) & 1) ^ PHASE).to(gl.int32)


def _barriers(count: int, arrivals: int) -> Any:
    barriers = emit(gl.allocate_shared_memory, gl.int64, (count, 1), mbarrier.MBarrierLayout())
    for index in range(count):
        emit(mbarrier.init, emit(barriers.index, index), arrivals)
    return barriers


def _check_count(caller: str, name: str, count: Any) -> None:
    if not isinstance(count, int) or not 1 <= count <= WARPS:
        raise ValueError(f"{caller}: {name} is {count}, and must be known at compile time and from 1 to {WARPS}")


def _stages(caller: str, buffers: tuple[buffer, ...]) -> int:
    for stack in buffers:
        require_buffer(caller, stack)
        if len(stack.shape) < (2 if stack.space.row_major else 3):
            raise ValueError(f"{caller}: {stack} must be a stack of tiles, or of rows in bl.PLAIN")
    if len({stack.shape[0] for stack in buffers}) != 1:
        raise ValueError(f"{caller}: shapes {[list(stack.shape) for stack in buffers]} must have one leading size")
    note_use(buffers)
    return buffers[0].shape[0]


def _slots(buffers: Any, index: gl.tensor) -> tuple[buffer, ...]:
    return tuple(stack[index] for stack in several(buffers))


def _fill(caller: str, values: tuple[Any, ...], tiles: tuple[buffer, ...]) -> None:
    """Write registers so that one thread may then hand them to TMA, the tensor cores or another role."""
    if len(values) != len(tiles):
        raise ValueError(f"{caller}: {len(values)} values for {len(tiles)} buffers; pass one for each")
    for value, tile in zip(values, tiles, strict=True):
        copy = stmatrix()  # suits a 16-bit accumulator
        suits = len(value.shape) == 2 and not obstacle(copy, tile_of(tile), value.type.layout)
        to_buffer(value, tile, copy=copy if suits else None)
    emit(fence_async_shared)
    emit(thread_barrier)


def _position(descriptor: Any, coordinates: tuple[Any, ...]) -> tuple[Any, ...]:
    """A descriptor takes as many of the last coordinates as it has dimensions, and so broadcasts over the rest."""
    if len(coordinates) < (rank := len(descriptor.block_shape)):
        raise ValueError(f"a descriptor of {rank} dimensions needs {rank} coordinates, not {len(coordinates)}")
    return coordinates[-rank:]


def _box(descriptor: Any, tile: buffer) -> Any:
    """The memory of `tile`, if it is arranged as TMA will assume."""
    block = tuple(map(int, descriptor.block_shape))
    if squeezed(block) != squeezed(tile.shape) or descriptor.dtype != tile.dtype:
        raise ValueError(f"the descriptor moves {descriptor.dtype} tiles of {list(block)}, not {tile}")
    memory = tile_of(tile, min(len(block), 2))
    swizzle = descriptor.layout.swizzle_byte_width
    if getattr(memory.layout, "swizzle_byte_width", None) != swizzle:
        raise ValueError(f"the descriptor's swizzle of {swizzle} bytes is not that of {tile}; give both one space")
    if tile.space.row_major and memory.type.alloc_shape[-1] != block[-1]:
        raise ValueError(f"TMA moves rows that follow one another, and those of {tile} do not")
    if tile.kind.nbytes % TMA_SHARED_ALIGNMENT:
        raise ValueError(f"TMA needs a multiple of {TMA_SHARED_ALIGNMENT} bytes, and {tile} has {tile.kind.nbytes}")
    return memory
