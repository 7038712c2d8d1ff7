"""Ops on shared memory: its views, barriers, TMA copies and Hopper's asynchronous MMAs."""

import math
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from . import pointer_ops
from .barriers import Barrier
from .faults import FaultKind, KernelFault, unsupported
from .global_memory import TensorMap
from .intrinsics import Function
from .ir import Op, integers
from .roles import Event, Role, Run
from .shared_memory import Allocation, Buffer, View
from .tiles import matrix_product


class InFlight(NamedTuple):
    """The result of an asynchronous MMA. Until it is awaited, only another MMA may accumulate into it."""

    values: np.ndarray
    mma: Event

    def read(self) -> np.ndarray:
        if self.mma.time == math.inf:
            raise KernelFault(
                FaultKind.ACCUMULATOR_IN_FLIGHT,
                "an accumulator is used while its MMA may still be running",
                related=[("starts the MMA, and no wait since has covered it", self.mma.site)],
            )
        return self.values


def allocate(op: Op, swizzled: bool) -> Function:
    """Only a kernel that reinterprets a buffer can observe the swizzle, and modelling it is slower."""
    view = View.whole(op.result_name, op.types[-1], swizzled)

    def allocate(role: Role, values: np.ndarray | None = None) -> Buffer:
        buffer = Buffer(Allocation(view.size), view)
        if values is not None:
            _store(role, values, buffer)
        return buffer

    return allocate


def _index(role: Role, buffer: Buffer, index: int) -> Buffer:
    view = buffer.view
    if not 0 <= index < len(view.cells):
        raise KernelFault(FaultKind.OUT_OF_BOUNDS, f"index {index} into {view.name}, which has {len(view.cells)} slots")
    # Indexing a vector gives a buffer of one element.
    return Buffer(buffer.allocation, view.derive(index, lambda cells: np.atleast_1d(cells[index]), f"[{index}]"))


def _rearrangement(op: Op, rearrange: Callable[[np.ndarray], np.ndarray]) -> Function:
    return lambda role, buffer: Buffer(buffer.allocation, buffer.view.derive(op, rearrange))


def _subslice(op: Op) -> Function:
    if len(op.operands) > 1:
        raise unsupported("a slice at a run-time offset")
    offsets, shape = integers(op.text.partition("[")[2].partition("]")[0]), op.types[-1].shape or ()
    window = tuple(slice(offset, offset + length) for offset, length in zip(offsets, shape, strict=True))

    def cut(cells: np.ndarray) -> np.ndarray:
        if cells[window].shape != shape or min(offsets) < 0:
            raise KernelFault(FaultKind.OUT_OF_BOUNDS, f"a slice of {shape} at {offsets} in a buffer of {cells.shape}")
        return cells[window]

    return _rearrangement(op, cut)


def _reinterpret(op: Op) -> Function:
    def reinterpret(role: Role, buffer: Buffer) -> Buffer:
        view = buffer.view.reinterpret(op.types[-1])
        if view.end > buffer.allocation.size:
            raise KernelFault(
                FaultKind.OUT_OF_BOUNDS,
                f"the view of {view.name} ends at byte {view.end} of an allocation of {buffer.allocation.size}",
            )
        return Buffer(buffer.allocation, view)

    return reinterpret


def _load(role: Role, buffer: Buffer, token: None = None) -> np.ndarray:
    return buffer.view.element.decode(buffer.read(role, role.now()))


def _store(role: Role, values: np.ndarray, buffer: Buffer) -> None:
    buffer.write(role, role.now(), buffer.view.element.encode(values))


def _count(op: Op) -> int:
    """The literal that follows the barrier."""
    return int(re.findall(r", (-?\d+)", op.text)[0])


def _initialize_barrier(op: Op) -> Function:
    count = _count(op)

    def initialize(role: Role, buffer: Buffer) -> None:
        barrier = Barrier(buffer.view.name, count, role)
        buffer.allocation.barriers[buffer.view.start] = barrier
        role.block.barriers.append(barrier)

    return initialize


def _invalidate_barrier(role: Role, buffer: Buffer) -> None:
    if copy := buffer.barrier.unfinished_copy(role):
        raise KernelFault(
            FaultKind.BARRIER_MISUSE,
            f"{buffer.view.name} is invalidated while a copy may still signal it",
            related=[("copies", copy.site)],
        )
    del buffer.allocation.barriers[buffer.view.start]


def _expect(op: Op) -> Function:
    size = _count(op)
    return lambda role, buffer, enabled=True: buffer.barrier.arrive(role, 1, size) if enabled else None


def _arrive(op: Op) -> Function:
    count = _count(op)
    return lambda role, buffer, enabled=True: buffer.barrier.arrive(role, count) if enabled else None


def wait_barrier(role: Role, buffer: Buffer, parity: int, *rest: Any) -> Run | None:
    """`rest` is an optional predicate, then buffers that the wait keeps alive."""
    if rest and not isinstance(rest[0], Buffer) and not rest[0]:
        return None
    return buffer.barrier.wait(role, parity)


def _tma_load(role: Role, tensor: TensorMap, *operands: Any) -> None:
    *corner, buffer, signal, enabled = operands
    if enabled:
        role.touch(tensor.storage, writes=False)
        barrier = signal.barrier
        copy = barrier.start_copy(role)
        buffer.write(role, copy, _as_box(tensor.load(corner), tensor, buffer, buffer.view.cells.shape))
        barrier.count_copy(role, copy, buffer.view.size)


def _tma_store(role: Role, tensor: TensorMap, *operands: Any) -> None:
    *corner, buffer = operands
    role.touch(tensor.storage, writes=True)
    bits = _as_box(buffer.read(role, role.stores.issue()), tensor, buffer, tensor.box)
    tensor.store(corner, bits, role.block.memory, role.block.number)
    role.block.changes += 1


def _as_box(bits: np.ndarray, tensor: TensorMap, buffer: Buffer, shape: tuple[int, ...]) -> np.ndarray:
    view = buffer.view
    if view.cells.size != math.prod(tensor.box) or view.element.size != tensor.element.size:
        raise KernelFault(
            FaultKind.OUT_OF_BOUNDS,
            f"a TMA box of {tensor.box} {tensor.element.size}-byte elements does not fit {view.name}, "
            f"which has {view.cells.shape} of {view.element.size} bytes",
        )
    return bits.reshape(shape)


def _wait_for_stores(op: Op) -> Function:
    pending = int(op.attribute("pendings"))
    return lambda role: role.stores.wait(pending)


def _copy_through_pointers(op: Op) -> Function:
    """`cp.async`, which Triton's own pipeliner uses for pointer loads."""
    load = pointer_ops.BUILDERS["tt.load"](op)

    def copy(role: Role, pointers: np.ndarray, buffer: Buffer, *mask_and_other: np.ndarray) -> None:
        bits = buffer.view.element.encode(load(role, pointers, *mask_and_other))
        buffer.write(role, role.copies.issue(commit=False), bits)

    return copy


def _arrive_after_copies(op: Op) -> Function:
    """Each thread arrives once its `cp.async` copies are done, so these end with the barrier's phase."""
    if "noIncrement" not in op.text:
        raise unsupported("an arrival after cp.async that also raises the barrier's count")

    def arrive(role: Role, buffer: Buffer) -> None:
        barrier = buffer.barrier
        for copy in role.copies.hand_over():
            barrier.adopt(copy)
        barrier.arrive(role, 32 * role.warps)

    return arrive


def _wait_for_copies(op: Op) -> Function:
    pending = int(op.attribute("num"))
    return lambda role, *tokens: role.copies.wait(pending)


def _mma(op: Op) -> Function:
    multiply, is_async = matrix_product(op), op.attribute("isAsync") == "true"

    def operand(role: Role, source: Any, mma: Event) -> np.ndarray:
        if isinstance(source, Buffer):
            return source.view.element.decode(source.read(role, mma))
        return source.read() if isinstance(source, InFlight) else source

    def mma(role: Role, a: Any, b: Buffer, accumulator: Any, accumulate: bool = True) -> Any:
        event = role.mmas.issue()
        if isinstance(accumulator, InFlight):
            accumulator = accumulator.values
        values = multiply(operand(role, a, event), operand(role, b, event), accumulator if accumulate else None)
        if is_async:
            return InFlight(values, event)
        role.mmas.wait(0)
        return values

    return mma


def _wait_for_mmas(op: Op) -> Function:
    pending = int(op.attribute("pendings"))

    def wait(role: Role, *values: Any) -> Any:
        role.mmas.wait(pending)
        return values[0] if len(values) == 1 else values

    return wait


def check_nothing_in_flight(role: Role) -> None:
    """Call as the kernel ends, when the block's shared memory may be handed to another block."""
    for each in role.block.roles:
        for queue, what in ((each.stores, "TMA store"), (each.mmas, "MMA"), (each.copies, "copy")):
            if events := queue.unfinished():
                raise _still_in_flight(what, events[-1])
    for barrier in role.block.barriers:
        if copy := barrier.unfinished_copy(role):
            barrier.check_bytes()
            raise _still_in_flight("TMA load", copy)


def _still_in_flight(what: str, event: Event) -> KernelFault:
    return KernelFault(FaultKind.EXIT_IN_FLIGHT, f"the kernel ends without waiting for this {what}", event.site)


BUILDERS: dict[str, Callable[[Op], Function]] = {
    "ttg.memdesc_index": lambda op: _index,
    "ttg.memdesc_subslice": _subslice,
    "ttg.memdesc_trans": lambda op: _rearrangement(op, lambda cells: cells.transpose(integers(op.attribute("order")))),
    "ttg.memdesc_reshape": lambda op: _rearrangement(op, lambda cells: cells.reshape(op.types[-1].shape or ())),
    "ttg.memdesc_reinterpret": _reinterpret,
    "ttg.local_load": lambda op: _load,
    "ttg.local_store": lambda op: _store,
    "ttg.async_copy_global_to_local": _copy_through_pointers,
    "ttg.async_commit_group": lambda op: lambda role, *tokens: role.copies.commit(),
    "ttg.async_wait": _wait_for_copies,
    "ttng.async_copy_mbarrier_arrive": _arrive_after_copies,
    "ttng.init_barrier": _initialize_barrier,
    "ttng.inval_barrier": lambda op: _invalidate_barrier,
    "ttng.barrier_expect": _expect,
    "ttng.arrive_barrier": _arrive,
    "ttng.fence_async_shared": lambda op: Role.fence,
    "ttng.async_tma_copy_global_to_local": lambda op: _tma_load,
    "ttng.async_tma_copy_local_to_global": lambda op: _tma_store,
    "ttng.async_tma_store_wait": _wait_for_stores,
    "ttng.warp_group_dot": _mma,
    "ttng.warp_group_dot_wait": _wait_for_mmas,
}
