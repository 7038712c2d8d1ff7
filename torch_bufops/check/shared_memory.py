"""Shared memory: views of an allocation, and the races between accesses to them."""

import math
import re
from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from .barriers import Barrier
from .faults import FaultKind, KernelFault
from .formats import Format, format_of
from .ir import Type
from .roles import Event, Role

_POISON = 0xFF  # a NaN in every float format, and -1 as an integer


class Footprint:
    """A set of an allocation's bytes. Views that cover the same bytes share one."""

    def __init__(self, mask: int) -> None:
        self.mask = mask
        self.overlapping = [self]


class View:
    """Where a buffer's elements lie in its allocation. Views are worked out once and shared by all launches."""

    def __init__(self, name: str, cells: np.ndarray, element: Format, footprints: dict[int, Footprint]) -> None:
        self.name = name
        self.cells = cells  # the offset of each element, in elements
        self.element = element
        self.size = cells.size * element.size
        self.start = int(cells.min()) * element.size
        self.end = (int(cells.max()) + 1) * element.size
        self._footprints = footprints
        self._footprint: Footprint | None = None
        self._children: dict[Hashable, View] = {}
        self.strides = _byte_strides(cells, element.size)

    @staticmethod
    def whole(name: str, buffer_type: Type, swizzled: bool) -> "View":
        cells = _swizzled_cells(buffer_type) if swizzled else _row_major_cells(buffer_type)
        return View(name, cells, format_of(buffer_type), {})

    def derive(self, key: Hashable, rearrange: Callable[[np.ndarray], np.ndarray], suffix: str = "") -> "View":
        if key not in self._children:
            self._children[key] = View(self.name + suffix, rearrange(self.cells), self.element, self._footprints)
        return self._children[key]

    def reinterpret(self, buffer_type: Type) -> "View":
        if buffer_type not in self._children:
            element = format_of(buffer_type)
            cells = _swizzled_cells(buffer_type) + self.start // element.size
            self._children[buffer_type] = View(self.name, cells, element, self._footprints)
        return self._children[buffer_type]

    @property
    def footprint(self) -> Footprint:
        if self._footprint is None:
            covered = np.zeros((self.end // self.element.size, self.element.size), np.bool_)
            covered[self.cells] = True
            mask = int.from_bytes(np.packbits(covered, bitorder="little").tobytes(), "little")
            if mask not in self._footprints:
                footprint = Footprint(mask)
                for other in self._footprints.values():
                    if other.mask & mask:
                        other.overlapping.append(footprint)
                        footprint.overlapping.append(other)
                self._footprints[mask] = footprint
            self._footprint = self._footprints[mask]
        return self._footprint


def _row_major_cells(buffer_type: Type) -> np.ndarray:
    shape = buffer_type.shape or ()
    return np.arange(math.prod(shape), dtype=np.int32).reshape(shape)


def _swizzled_cells(buffer_type: Type) -> np.ndarray:
    """An MMA layout stores a matrix as panels one swizzle wide, and permutes the 16-byte units of each row."""
    swizzle = re.search(r"swizzlingByteWidth = ([1-9]\d*)", buffer_type.layout)
    cells = _row_major_cells(buffer_type)
    if swizzle is None or cells.ndim < 2:
        return cells
    size, is_transposed = format_of(buffer_type).size, "transposed = true" in buffer_type.layout
    rows, columns = cells.shape[:-3:-1] if is_transposed else cells.shape[-2:]
    width = min(int(swizzle[1]) // size, columns)
    address = cells.reshape(-1, columns // width, rows, width).swapaxes(1, 2) * size
    address ^= ((address >> 7) % (int(swizzle[1]) // 16)) << 4
    matrices = (address // size).reshape(-1, rows, columns)
    return (matrices.swapaxes(1, 2) if is_transposed else matrices).reshape(cells.shape)


def _byte_strides(cells: np.ndarray, size: int) -> tuple[int, ...] | None:
    """None if no strides describe the cells."""
    strides = []
    for axis in range(cells.ndim):
        steps = np.diff(cells, axis=axis)
        if steps.size and steps.min() != steps.max():
            return None
        strides.append(int(steps.flat[0]) * size if steps.size else 0)
    return tuple(strides)


class Allocation:
    """One block's bytes, and the latest accesses to each footprint of them."""

    def __init__(self, size: int) -> None:
        self.bytes = np.full(-(-size // 8) * 8, _POISON, np.uint8)
        self.size = size
        self.writes: dict[Footprint, Event] = {}
        self.reads: dict[Footprint, dict[Hashable, Event]] = {}
        self.barriers: dict[int, Barrier] = {}


class Buffer(NamedTuple):
    """The value of a memory descriptor."""

    allocation: Allocation
    view: View

    @property
    def barrier(self) -> Barrier:
        if self.view.start not in self.allocation.barriers:
            raise KernelFault(FaultKind.BARRIER_MISUSE, f"{self.view.name} is not an initialized barrier")
        return self.allocation.barriers[self.view.start]

    def read(self, role: Role, access: Event) -> np.ndarray:
        """The raw elements, which may alias the allocation."""
        allocation, view = self
        for footprint in view.footprint.overlapping:
            if write := allocation.writes.get(footprint):
                if not write.precedes(role.clock):
                    raise self._read_too_early(access, write)
                if access.is_async and not _is_fenced(write, role):
                    raise self._unfenced("read", "writes it", write)
        # An MMA and a TMA store are awaited separately, so neither read stands for the other.
        allocation.reads.setdefault(view.footprint, {})[role, access.op.name] = access
        return allocation.bytes.view(view.element.raw).take(view.cells) if view.strides is None else self._window()

    def write(self, role: Role, access: Event, bits: np.ndarray) -> None:
        allocation, view = self
        self.check_unused(role, access)
        allocation.writes[view.footprint] = access
        allocation.reads.pop(view.footprint, None)
        role.block.changes += 1
        if view.strides is None:
            allocation.bytes.view(view.element.raw)[view.cells] = bits
        else:
            self._window()[...] = bits

    def check_unused(self, role: Role, access: Event) -> None:
        allocation, view = self
        for footprint in view.footprint.overlapping:
            for read in allocation.reads.get(footprint, {}).values():
                if not read.precedes(role.clock) and not any(f in allocation.writes for f in footprint.overlapping):
                    raise self._read_too_early(read, access)  # the reader only happened to run first
                self._check_over(read, "reads it", role, access)
        for footprint in view.footprint.overlapping:
            if write := allocation.writes.get(footprint):
                self._check_over(write, "writes it", role, access)

    def _check_over(self, earlier: Event, action: str, role: Role, write: Event) -> None:
        if not earlier.precedes(role.clock):
            raise KernelFault(
                FaultKind.OVERWRITTEN_IN_USE,
                f"{self.view.name} is overwritten while it may still be in use",
                related=[(f"{action}, and nothing waits for that to finish", earlier.site)],
            )
        # Triton itself fences a TMA load from the accesses that precede it in program order.
        in_program_order = earlier.role is role or earlier.precedes(role.inherited)
        if write.is_async and not in_program_order and not _is_fenced(earlier, role):
            raise self._unfenced("overwritten", action, earlier)

    def _window(self) -> np.ndarray:
        view = self.view
        first = int(view.cells.flat[0]) * view.element.size
        return np.ndarray(view.cells.shape, view.element.raw, self.allocation.bytes, first, view.strides)

    def _read_too_early(self, read: Event, write: Event) -> KernelFault:
        return KernelFault(
            FaultKind.READ_BEFORE_FULL,
            f"{self.view.name} is read without waiting for a write to it",
            read.site,
            [("writes it", write.site)],
        )

    def _unfenced(self, verb: str, action: str, earlier: Event) -> KernelFault:
        return KernelFault(
            FaultKind.MISSING_FENCE,
            f"{self.view.name} is {verb} asynchronously, with no fence_async_shared() since an ordinary access",
            related=[(action, earlier.site)],
        )


def _is_fenced(event: Event, role: Role) -> bool:
    return event.is_async or role.clock.get(event.role.fence_key, 0) >= event.time
