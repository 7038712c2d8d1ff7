"""One kernel launch, described apart from any tensor's address; and running it, on a GPU or in the simulator.

Arguments are nested tuples of Pointer, Tiles, Wide, int and float, followed by a dataclass of compile-time constants.
"""

import atexit
import ctypes
import itertools
import math
import struct
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import Any
from weakref import WeakSet

import torch

from .. import check
from ..toolchain.capacity import SHARED_BYTES
from ..toolchain.checked_cache import CacheUse, NotCached, kernel_cache
from ..toolchain.compiler import Binary, compile_kernel
from ..toolchain.descriptors import descriptor
from ..toolchain.drift import SCHEDULES, STRAY_SPILL
from ..toolchain.driver import check_driver
from ..toolchain.frontend import Constants, with_stable_key
from ..toolchain.torch_private import real_tensors
from .native import operators
from .progress import progress
from .views import View, round_up

LAUNCH_REGISTERS = 168  # a thread's share among three warpgroups; with no limit given, ptxas spills to stay low
_LITERAL, _POINTER, _TENSOR_MAP = range(3)  # as in csrc/launcher.cpp
_NULL = [_LITERAL, 0]
_SCRATCH_ALIGNMENT = 256
_COMPILE_THREADS = 6  # more would only queue for the front end, and hold kernels that a worker process could take
_CPU = torch.device("cpu")

_in_flight: WeakSet[torch.UntypedStorage] = WeakSet()  # what the last simulated launch wrote

new_route = itertools.count().__next__  # a route names one caller's plans in the C++ launcher


@dataclass(frozen=True)
class Pointer:
    view: View
    aligned: bool  # whether the kernel may count on it


@dataclass(frozen=True)
class Tiles:
    """A TMA descriptor."""

    view: View
    block: tuple[int, int]

    @property
    def box(self) -> tuple[int, ...]:
        return (1,) * (len(self.view.shape) - 2) + self.block


class Wide(int):
    """A 64-bit argument."""


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid: tuple[int, int, int]
    arguments: tuple[Any, ...]
    config: Any
    registers: int = LAUNCH_REGISTERS  # that each thread starts with
    spill_limit: int = 0  # bytes
    cluster: int = 1  # blocks that are placed side by side on the GPU

    @cached_property
    def specialization(self) -> tuple[Any, ...]:
        """All that the compiled code depends on."""
        types = _map(_type_of, self.arguments)
        return with_stable_key(self.kernel), types, self.config, self.registers, self.spill_limit

    @property
    def binary(self) -> Binary:
        return _compile(*self.specialization)

    @property
    def is_cached(self) -> bool:
        try:
            return bool(_compile_in(CacheUse(kernel_cache(), builds=False), *self.specialization))
        except NotCached:
            return False

    @property
    def fits(self) -> bool:
        return self.binary.shared_bytes <= SHARED_BYTES and self.binary.spilled_bytes <= self.spill_limit + STRAY_SPILL


def with_views(launch: Launch, change: Callable[[View], View]) -> Launch:
    def changed(argument: Any) -> Any:
        return replace(argument, view=change(argument.view)) if isinstance(argument, (Pointer, Tiles)) else argument

    return replace(launch, arguments=_map(changed, launch.arguments))


def compile_all(launches: Iterable[Launch]) -> None:
    """Compile side by side. Most of the time goes to LLVM and ptxas, outside Python's lock."""
    with ThreadPoolExecutor(_COMPILE_THREADS) as pool:
        list(pool.map(lambda each: _compile(*each), dict.fromkeys(launch.specialization for launch in launches)))


def compile_into_cache(folder: Path, find_kernel: Callable[[], Any], *specialization: Any) -> None:
    """For a worker process."""
    _compile_in(CacheUse(folder), find_kernel(), *specialization)


def run(route: int, launches: Sequence[Launch], tensors: Sequence[torch.Tensor], workspace_bytes: int) -> None:
    """The workspace is the tensor that follows the caller's."""
    if tensors[0].device == _CPU:
        _simulate(
            launches, [*tensors, torch.full((workspace_bytes // 4,), torch.nan, dtype=torch.float32, device=_CPU)]
        )
    elif not operators._launch_known.default(route, tensors):
        words = []
        for launch in launches:
            scratch = []
            for size in launch.binary.scratch_bytes:
                start = round_up(workspace_bytes, _SCRATCH_ALIGNMENT)
                scratch.append([_POINTER, start, len(tensors)] if size else _NULL)
                workspace_bytes = start + size * math.prod(launch.grid)
            words += [_load(launch.binary, tensors[0].get_device()), *encode(launch, scratch)]
        operators._launch_new.default(route, tensors, workspace_bytes, words)


def encode(launch: Launch, scratch: Sequence[list[int]] = (_NULL, _NULL)) -> list[int]:
    """A launch in the form that the C++ launcher reads, checked against the kernel's own parameter list."""
    binary = launch.binary
    tensor_maps = iter(binary.tensor_maps)
    parameters: list[tuple[int, list[int]]] = []  # each one's size and words
    for type_name, value in binary.runtime_arguments((*launch.arguments, launch.config)):
        if isinstance(value, float):
            value = int.from_bytes(struct.pack("<f", value), "little")
        if isinstance(value, int):
            parameters.append((8 if type_name == "i64" else 4, [_LITERAL, value]))
            continue
        view = value.view
        address = [view.offset * view.dtype.itemsize, view.source]
        if isinstance(value, Pointer):
            parameters.append((8, [_POINTER, *address]))
            continue
        assumed = next(tensor_maps)
        axes = reversed(list(zip(view.shape, view.strides, assumed["block_size"], strict=True)))
        header = [_TENSOR_MAP, *address, assumed["elem_size"], assumed["swizzle"], value.block[-1], len(view.shape)]
        parameters.append((128, [*header, *itertools.chain(*axes)]))
        parameters += [(4, [_LITERAL, size]) for size in view.shape] + [(8, [_LITERAL, step]) for step in view.strides]
    parameters += [(8, pointer) for pointer in scratch]
    if [size for size, _ in parameters] != binary.parameter_bytes:
        raise RuntimeError(
            f"{binary.name} takes parameters of {binary.parameter_bytes} bytes, and the launcher would pass "
            f"{[size for size, _ in parameters]}; this Triton release is not supported"
        )
    words = itertools.chain(*(words for _, words in parameters))
    overlaps = not any(binary.scratch_bytes)  # scratch is set up at once, where the last kernel may still be at work
    return [*launch.grid, binary.threads, binary.shared_bytes, int(overlaps), launch.cluster, len(parameters), *words]


def _simulate(launches: Sequence[Launch], tensors: Sequence[torch.Tensor]) -> None:
    def materialize(argument: Any) -> Any:
        if isinstance(argument, (int, float)):
            return int(argument) if isinstance(argument, Wide) else argument
        tensor = argument.view.tensor(tensors).detach().view(_as_bytes(argument.view.dtype))
        return descriptor(tensor, argument.box) if isinstance(argument, Tiles) else tensor

    with real_tensors(_CPU):
        for launch in launches:
            arguments = (*_map(materialize, launch.arguments), launch.config)
            written = check.execute(launch.binary, launch.grid, launch.binary.runtime_arguments(arguments), _in_flight)
            _in_flight.clear()
            _in_flight.update(written)


@dataclass(frozen=True)
class _TensorType:
    dtype: torch.dtype
    aligned: bool = True
    box: tuple[int, ...] = ()


def _type_of(argument: Any) -> Any:
    if isinstance(argument, Tiles):
        return _TensorType(argument.view.dtype, box=argument.box)
    if isinstance(argument, Pointer):
        return _TensorType(argument.view.dtype, argument.aligned)
    # Values on which Triton does not specialize, so that one kernel serves all sizes.
    return 0.5 if isinstance(argument, float) else 2**40 + 3 if isinstance(argument, Wide) else 3


def _example(kind: Any) -> Any:
    if not isinstance(kind, _TensorType):
        return kind
    tensor = torch.empty(kind.box or (2,), dtype=_as_bytes(kind.dtype), device=_CPU)
    return descriptor(tensor, kind.box) if kind.box else tensor[0 if kind.aligned else 1 :]


@cache
def _compile(kernel: Any, *rest: Any) -> Binary:
    with progress(f"compiling {kernel.__name__}"):
        return _compile_in(CacheUse(kernel_cache()), kernel, *rest)


def _compile_in(
    cache: CacheUse, kernel: Any, types: tuple[Any, ...], config: Any, registers: int, spill_limit: int
) -> Binary:
    """Under the first of the compiler's schedules that spills within the limit, or else the one that spills least."""
    warps = getattr(config, "launch_warps", 4)
    options = {"num_warps": warps, "maxnreg": registers, "sanitize_overflow": False}  # unused checks slow the front end
    with real_tensors(_CPU):
        arguments = (*_map(_example, types), Constants(config))
        binaries: list[Binary] = []
        for schedule in SCHEDULES:
            binaries.append(compile_kernel(kernel, *arguments, cache=cache, **options, **schedule)[0])
            if binaries[-1].spilled_bytes <= spill_limit:
                break
    return min(binaries, key=lambda each: each.spilled_bytes)


@cache
def _load(binary: Binary, device: int) -> int:
    address = ctypes.cast(binary.cubin, ctypes.c_void_p).value  # type: ignore[arg-type]
    try:
        return operators._load_kernel(address, binary.name, binary.shared_bytes, device)
    except RuntimeError:
        check_driver()  # the driver's own message does not name this cause
        raise


# Triton 3.9 prints a leak report if compiled kernels outlive its bindings.
atexit.register(_compile.cache_clear)
atexit.register(_load.cache_clear)


def _as_bytes(dtype: torch.dtype) -> torch.dtype:
    return torch.uint8 if dtype == torch.bool else dtype


def _map(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return function(tree)
    return getattr(tree, "_make", tuple)(_map(function, item) for item in tree)
