"""Run a compiled kernel on CPU tensors."""

import itertools
import math
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from ..toolchain.capacity import SHARED_BYTES, too_much_shared_memory
from ..toolchain.compiler import Binary, compile_kernel
from . import ir
from .faults import KernelFault
from .formats import format_of
from .global_memory import GlobalMemory, TensorMap
from .program import Program
from .roles import ThreadBlock
from .source import authors_frame

Grid = Sequence[int]

_MAX_GRID = (2**31 - 1, 65535, 65535)

_programs: WeakKeyDictionary[Binary, Program] = WeakKeyDictionary()


def simulate(kernel: Any, grid: Grid | Callable[[dict[str, Any]], Grid], /, *args: Any, **kwargs: Any) -> None:
    """Do on CPU tensors what `kernel[grid](*args, **kwargs)` does on Hopper, or raise a `KernelFault`."""
    binary, arguments = compile_kernel(kernel, *args, **kwargs)
    if callable(grid):
        grid = grid(dict(zip(kernel.arg_names, arguments, strict=True)))
    execute(binary, grid, binary.runtime_arguments(arguments))


def execute(
    binary: Binary, grid: Grid, arguments: Sequence[tuple[str, Any]], in_flight: Container[torch.UntypedStorage] = ()
) -> list[torch.UntypedStorage]:
    """Simulate a kernel that is already compiled. `arguments` are as `Binary.runtime_arguments` returns them.

    Returns the storages that it wrote. They are `in_flight` for a launch that may overlap this one.
    """
    if not 1 <= len(grid) <= 3 or not all(0 <= size <= limit for size, limit in zip(grid, _MAX_GRID, strict=False)):
        raise ValueError(f"a grid has one to three sizes, from 0 up to {_MAX_GRID}; got {tuple(grid)}")
    if binary.shared_bytes > SHARED_BYTES:
        raise too_much_shared_memory(binary.name, binary.shared_bytes, _allocations(ir.parse(binary.text("ttgir"))))
    if binary not in _programs:
        _programs[binary] = Program(ir.parse(binary.text("ttgir")))
    program = _programs[binary]
    sizes = (*map(int, grid), 1, 1)[:3]
    memory = GlobalMemory(sizes, program.blocks_synchronize, in_flight if program.overlaps_previous_kernel else None)

    with np.errstate(all="ignore"):  # overflow and NaN are ordinary results on a GPU
        values = list(_bind(program.function, arguments, memory))
        for number, index in enumerate(itertools.product(*map(range, reversed(sizes))), start=1):
            block = ThreadBlock(index[::-1], sizes, number, memory)
            try:
                program.run(block, values)
            except KernelFault as fault:
                fault.block = block.index
                raise
    written = [storage.owner for storage in memory.storages if storage.is_written]
    memory.release()
    return written


def _allocations(function: ir.Function) -> Iterator[tuple[str, int]]:
    for op in function.body.walk():
        if op.name == "ttg.local_alloc":
            shape, frame = op.types[-1].shape or (), authors_frame(op.stack)
            text = f"{'x'.join(map(str, shape))}x{op.types[-1].element}"
            yield f"{text}: {frame.code}" if frame else text, math.prod(shape) * format_of(op.types[-1]).size


def _bind(function: ir.Function, arguments: Sequence[tuple[str, Any]], memory: GlobalMemory) -> Iterator[Any]:
    """A value for each parameter of the IR, where a descriptor is followed by its shape and strides."""
    needed = sum(1 + 2 * len(value.shape) if name.startswith("tensordesc") else 1 for name, value in arguments)
    if needed != len(function.parameters):
        raise ValueError(f"{function.name} has {len(function.parameters)} parameters, but the arguments fill {needed}")
    position = 0
    for type_name, argument in arguments:
        parameter = function.parameters[position]
        if type_name.startswith("tensordesc"):
            tensor = _tensor_map(parameter, argument, memory)
            values = [tensor, *tensor.shape, *tensor.strides]
        else:
            values = [_scalar(parameter, argument, memory)]
        position += len(values)
        yield from values


def _tensor_map(parameter: ir.Parameter, descriptor: Any, memory: GlobalMemory) -> TensorMap:
    shape, strides = tuple(map(int, descriptor.shape)), tuple(map(int, descriptor.strides))
    box = parameter.type.shape or ()
    box = (1,) * (len(shape) - len(box)) + box
    pads_with_nan = getattr(descriptor, "padding", "zero") == "nan"
    storage, start = memory.place(parameter.name, descriptor.base)
    return TensorMap(storage, start, shape, strides, box, format_of(parameter.type), pads_with_nan)


def _scalar(parameter: ir.Parameter, argument: Any, memory: GlobalMemory) -> Any:
    element = format_of(parameter.type)
    if element.is_float:
        return element.scalar(element.round(float(argument)))
    if parameter.type.element.startswith("ptr<") and not isinstance(argument, int):
        storage, start = memory.place(parameter.name, argument)
        value = storage.address + start
    else:
        value = int(argument)
    bits = 8 * element.size
    if not -(1 << bits - 1) <= value < 1 << bits:
        raise ValueError(f"{parameter.name} was compiled as {parameter.type.element}, which cannot hold {value}")
    if value % parameter.divisibility:
        raise ValueError(f"{parameter.name} was compiled as a multiple of {parameter.divisibility}, and is not one")
    return element.scalar(element.round(value))
