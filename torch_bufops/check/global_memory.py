"""Global memory: the storages of a launch's tensors, read and written in place."""

from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from .faults import FaultKind, KernelFault
from .formats import Format

# Storage i starts near address (i + 1) << 48. No plausible offset reaches the next, so an address names its storage.
_SPACING_BITS = 48
_TMA_ALIGNMENT = 16


class Storage:
    def __init__(self, name: str, storage: torch.UntypedStorage, number: int) -> None:
        self.name = name
        self.size = storage.nbytes()
        self.address = ((number + 1) << _SPACING_BITS) + storage.data_ptr() % 256  # as aligned as the real one
        # Not `Tensor.numpy()`: that refuses tensors that require grad, and forbids resizing the storage ever after.
        interface = {"data": (storage.data_ptr(), False), "shape": (self.size,), "typestr": "|u1", "version": 3}
        owner = SimpleNamespace(__array_interface__=interface, storage=storage)
        self.bytes = np.asarray(owner) if self.size else np.empty(0, np.uint8)
        self.owner = storage
        self.is_written = False
        self._writers: dict[int, np.ndarray] = {}

    def elements(self, element: Format) -> np.ndarray:
        return self.bytes[: self.size - self.size % element.size].view(element.raw)

    def writers(self, element: Format) -> np.ndarray:
        """The number of the block that last wrote each element, or 0. Untouched pages cost no memory."""
        if element.size not in self._writers:
            self._writers[element.size] = np.zeros(self.size // element.size, np.uint32)
        return self._writers[element.size]

    def check_bounds(self, start: int, end: int, action: str) -> None:
        if start < 0 or end > self.size:
            raise KernelFault(
                FaultKind.OUT_OF_BOUNDS,
                f"{action} spans bytes {start} to {end} of the storage of {self.name}, which has {self.size}",
            )


class GlobalMemory:
    def __init__(self, grid: tuple[int, ...], blocks_synchronize: bool, in_flight: Container[Any] | None) -> None:
        self.grid = grid
        self.in_flight = in_flight  # the storages that the previous kernel writes; None if this one cannot overlap it
        self.tracks_writers = not blocks_synchronize and grid != (1, 1, 1)
        self.storages: list[Storage] = []
        self._by_pointer: dict[tuple[int, int], Storage] = {}

    def place(self, name: str, tensor: torch.Tensor) -> tuple[Storage, int]:
        """The tensor's storage, and the byte at which the tensor starts in it."""
        if tensor.device.type != "cpu":
            raise ValueError(f"the simulator runs on CPU tensors, but {name} is on {tensor.device}")
        storage = tensor.untyped_storage()
        key = (storage.data_ptr(), storage.nbytes())
        if key not in self._by_pointer:
            self._by_pointer[key] = Storage(name, storage, len(self.storages))
            self.storages.append(self._by_pointer[key])
        return self._by_pointer[key], int(tensor.storage_offset()) * tensor.element_size()

    def release(self) -> None:
        """Lets the tensors be freed without waiting for the garbage collector."""
        self.storages.clear()
        self._by_pointer.clear()

    def locate(
        self, addresses: np.ndarray, element: Format, action: str
    ) -> Iterator[tuple[Storage, np.ndarray | slice, np.ndarray]]:
        """For each storage that some of the flat `addresses` are in: which of them, and their element indices."""
        if addresses.size == 0:
            return
        low, high = int(addresses.min()), int(addresses.max())
        number = _storage_number(low)
        if number != _storage_number(high):
            numbers = _storage_number(addresses)
            for lanes in (np.flatnonzero(numbers == each) for each in np.unique(numbers)):
                for storage, _, indices in self.locate(addresses[lanes], element, action):
                    yield storage, lanes, indices
            return
        if not 0 <= number < len(self.storages):
            raise KernelFault(FaultKind.OUT_OF_BOUNDS, f"{action} uses the address {low:#x}, which is in no argument")
        storage = self.storages[number]
        storage.check_bounds(low - storage.address, high - storage.address + element.size, action)
        if int(np.bitwise_or.reduce(addresses)) % element.size:
            raise KernelFault(FaultKind.MISALIGNED, f"{action} in {storage.name} is not aligned to its element size")
        yield storage, slice(None), (addresses - storage.address) >> (element.size.bit_length() - 1)

    def check_sole_writer(
        self, storage: Storage, block_number: int, writers: np.ndarray, old: np.ndarray, new: np.ndarray
    ) -> None:
        """Blocks have no order, so two may write one element only if they write the same bits."""
        if writers.any() and (clashes := (writers != 0) & (writers != block_number) & (old != new)).any():
            other = tuple(map(int, np.unravel_index(int(writers[clashes][0]) - 1, self.grid, order="F")))
            raise KernelFault(
                FaultKind.GLOBAL_RACE, f"block {other} writes another value to the same element of {storage.name}"
            )


def _storage_number(address: Any) -> Any:
    return ((address + (1 << (_SPACING_BITS - 1))) >> _SPACING_BITS) - 1


@dataclass(frozen=True)
class TensorMap:
    """What the TMA unit knows of a tensor."""

    storage: Storage
    start: int  # in bytes
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements
    box: tuple[int, ...]
    element: Format
    pads_with_nan: bool

    def __post_init__(self) -> None:
        name, size = self.storage.name, self.element.size
        if min(self.shape) <= 0:
            raise ValueError(f"the descriptor of {name} has an empty dimension: {self.shape}")
        if self.strides[-1] != 1 or any(stride * size % _TMA_ALIGNMENT for stride in self.strides[:-1]):
            raise ValueError(
                f"the descriptor of {name} has strides {self.strides}; TMA needs a last stride of 1 and the others "
                f"in multiples of {_TMA_ALIGNMENT} bytes"
            )
        if (self.storage.address + self.start) % _TMA_ALIGNMENT:
            raise ValueError(f"the descriptor of {name} does not start at a multiple of {_TMA_ALIGNMENT} bytes")

    def load(self, corner: Sequence[int]) -> np.ndarray:
        """The raw box at `corner`, padded where it leaves the tensor."""
        inside, start, extents = self._clip(corner, self.shape, "a TMA load")
        if extents == self.box:
            return self._window(self.storage.bytes, self.element.raw, start, extents)
        bits = np.full(self.box, self.element.encode(np.nan) if self.pads_with_nan else 0, self.element.raw)
        if all(extents):
            bits[inside] = self._window(self.storage.bytes, self.element.raw, start, extents)
        return bits

    def store(self, corner: Sequence[int], bits: np.ndarray, memory: GlobalMemory, block_number: int) -> None:
        """Drops what lies outside the tensor, except that each row is filled up to a multiple of 16 bytes."""
        if min(corner) < 0:
            raise KernelFault(FaultKind.OUT_OF_BOUNDS, f"a TMA store cannot start at negative indices: {list(corner)}")
        unit = _TMA_ALIGNMENT // self.element.size
        shape = (*self.shape[:-1], -(-self.shape[-1] // unit) * unit)
        action = "a TMA store" if shape == self.shape else "a TMA store, with its rows rounded up to 16 bytes,"
        inside, start, extents = self._clip(corner, shape, action)
        if not all(extents):
            return
        new = bits.reshape(self.box)[inside]
        window = self._window(self.storage.bytes, self.element.raw, start, extents)
        if memory.tracks_writers:
            writers = self._window(self.storage.writers(self.element), np.dtype(np.uint32), start, extents)
            memory.check_sole_writer(self.storage, block_number, writers, window, new)
            writers[...] = block_number
        window[...] = new

    def _clip(
        self, corner: Sequence[int], shape: tuple[int, ...], action: str
    ) -> tuple[tuple[slice, ...], int, tuple[int, ...]]:
        """The part of the box that is inside `shape`: its slices, its first element in the storage, its extents."""
        size = self.element.size
        if corner[-1] * size % _TMA_ALIGNMENT:
            raise KernelFault(
                FaultKind.MISALIGNED,
                f"{action} starts at column {corner[-1]} of {self.storage.name}, not at a multiple of 16 bytes",
            )
        inside, extents, first, span = [], [], self.start // size, 1
        for at, length, limit, stride in zip(corner, self.box, shape, self.strides, strict=True):
            low = max(at, 0)
            extent = max(min(at + length, limit) - low, 0)
            inside.append(slice(low - at, low - at + extent))
            extents.append(extent)
            first += low * stride
            span += (extent - 1) * stride
        if all(extents):
            self.storage.check_bounds(first * size, (first + span) * size, action)
        return tuple(inside), first, tuple(extents)

    def _window(self, array: np.ndarray, dtype: np.dtype, first: int, extents: tuple[int, ...]) -> np.ndarray:
        size = dtype.itemsize
        return np.ndarray(extents, dtype, array, first * size, [stride * size for stride in self.strides])
