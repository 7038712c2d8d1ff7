"""Rings, turns and store queues. They own every barrier and phase.

Each is addressed by a step number that its roles count up from 0. Slot and phase follow from that number, so there
is no cursor for Triton's front end to lose in a loop.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma

from ..toolchain.drift import thread_barrier, tma_load, tma_store
from ..toolchain.frontend import Record, builtin, emit
from .buffers import buffer, tile_of, to_buffer, to_tensor


class Slot(Record):
    """A ring's slot that its producer has acquired. All of `buffers` must be loaded."""

    @builtin
    def load(self, descriptor: Any, coordinates: tuple[Any, ...], destination: buffer) -> None:
        """Start a TMA copy of the tile at `coordinates`. What lies outside the tensor arrives as zeros."""
        emit(tma_load, descriptor, _position(descriptor, coordinates, destination), self.full, tile_of(destination))


class Ring(Record):
    """Slots that one producer fills by TMA and that consumers drain, both in step order."""

    @builtin
    def acquire(self, step: Any) -> Slot:
        """Wait until the slot of `step` is free, and claim it."""
        # A new barrier counts the phase before its first as complete, so the first lap passes at once.
        index, phase = emit(_locate, step, self.stages, 1)
        emit(mbarrier.wait, emit(self.empty.index, index), phase)
        full, buffers = emit(self.full.index, index), tuple(stack[index] for stack in self.buffers)
        emit(mbarrier.expect, full, sum(part.kind.nbytes for part in buffers))
        return Slot(full=full, buffers=buffers)

    @builtin
    def wait(self, step: Any) -> tuple[buffer, ...]:
        """Wait until the slot of `step` is full, and return its buffers."""
        index, phase = emit(_locate, step, self.stages, 0)
        emit(mbarrier.wait, emit(self.full.index, index), phase)
        return tuple(stack[index] for stack in self.buffers)

    @builtin
    def release(self, step: Any, when: Any = True) -> None:
        """Hand the slot of `step` back, once the MMAs that read it are done."""
        index, _ = emit(_locate, step, self.stages, 0)
        emit(mbarrier.arrive, emit(self.empty.index, index), pred=when)

    @builtin
    def take(self, step: Any, layout: Any = None) -> tuple[gl.tensor, ...]:
        """Wait for the slot of `step`, move its tiles into registers, and release it."""
        values = tuple(to_tensor(tile, layout) for tile in self.wait(step))
        emit(fence_async_shared)  # orders these reads before the TMA write that refills the slot
        self.release(step)
        return values


class Turns(Record):
    """Lets several roles through one at a time: turn `n` belongs to role `n % roles`."""

    @builtin
    def wait(self, turn: Any) -> None:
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
    def store(self, step: Any, values: tuple[Any, ...], descriptors: tuple[Any, ...], coordinates: Any) -> None:
        """Send one value through each buffer. What lies outside a tensor is dropped."""
        index, _ = emit(_locate, step, self.stages, 0)
        tiles = [stack[index] for stack in self.buffers]
        emit(tma.store_wait, (self.stages - 1) * len(tiles))
        emit(thread_barrier)  # only the thread that issued the old copies knows that they are done
        for value, tile in zip(values, tiles, strict=True):
            to_buffer(value, tile)
        emit(fence_async_shared)
        emit(thread_barrier)
        for descriptor, tile in zip(descriptors, tiles, strict=True):
            emit(tma_store, descriptor, _position(descriptor, coordinates, tile), tile_of(tile))

    @builtin
    def drain(self) -> None:
        """Call before the role ends: shared memory must outlive the copies that read it."""
        emit(tma.store_wait, 0)


@builtin
def ring(buffers: tuple[buffer, ...], consumers: int = 1) -> Ring:
    """A ring over the leading dimension of `buffers`. Each step is released by `consumers` roles."""
    stages = _stages("ring", buffers)
    return Ring(buffers=buffers, stages=stages, full=_barriers(stages, 1), empty=_barriers(stages, consumers))


@builtin
def turns(roles: int = 2) -> Turns:
    result = Turns(barriers=_barriers(roles, 1), roles=roles)
    result.allow(0)
    return result


@builtin
def store_queue(buffers: tuple[buffer, ...]) -> StoreQueue:
    """A queue over the leading dimension of `buffers`, one buffer for each tensor that a step stores."""
    return StoreQueue(buffers=buffers, stages=_stages("store_queue", buffers))


@gluon.jit
def _locate(step: gl.tensor, STAGES: gl.constexpr, PHASE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    count = gl.cast(step, gl.uint32)
    return (count % STAGES).to(gl.int32), (((count // STAGES) & 1) ^ PHASE).to(gl.int32)


def _barriers(count: int, arrivals: int) -> Any:
    barriers = emit(gl.allocate_shared_memory, gl.int64, (count, 1), mbarrier.MBarrierLayout())
    for index in range(count):
        emit(mbarrier.init, emit(barriers.index, index), arrivals)
    return barriers


def _stages(caller: str, buffers: tuple[buffer, ...]) -> int:
    if len({stack.shape[0] for stack in buffers}) != 1 or any(len(stack.shape) < 3 for stack in buffers):
        shapes = [list(stack.shape) for stack in buffers]
        raise ValueError(f"{caller}: shapes {shapes} must be stacks of tiles with the same leading size")
    return buffers[0].shape[0]


def _position(descriptor: Any, coordinates: tuple[Any, ...], tile: buffer) -> tuple[Any, ...]:
    """A descriptor takes as many of the last coordinates as it has dimensions, and so broadcasts over the rest."""
    block = tuple(map(int, descriptor.block_shape))
    if block[-2:] != tile.shape[-2:] or descriptor.dtype != tile.dtype:
        raise ValueError(f"the descriptor moves {descriptor.dtype} tiles of {list(block)}, not {tile.kind}")
    return coordinates[-len(block) :]
