"""Warp roles: functions that run side by side in one block."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..toolchain.frontend import Record, builtin, emit, parameter_symbol, side_effect

REGISTERS_PER_BLOCK = 65536


class Role(Record):
    """A jit function, its arguments, and the warps and registers that it gets."""


@builtin
def role(function: Any, arguments: tuple[Any, ...], warps: int, registers: int) -> Role:
    """`registers` is the budget of each thread."""
    if registers % 8 or not 24 <= registers <= 256:
        raise ValueError(f"role: {registers} registers for {function.__name__}; use a multiple of 8 from 24 to 256")
    return Role(function=function, arguments=arguments, warps=warps, registers=registers)


@builtin
def specialize(roles: tuple[Role, ...]) -> None:
    """Run the roles until all have returned. The first takes over the warps that the kernel was launched with."""
    first, *others = roles
    if first.warps != (launched := int(emit(gl.num_warps))):
        raise ValueError(f"specialize: the first role has {first.warps} warps, but num_warps is {launched}")
    if (wanted := sum(32 * each.warps * each.registers for each in roles)) > REGISTERS_PER_BLOCK:
        raise ValueError(f"specialize: the roles want {wanted} registers, and a block has {REGISTERS_PER_BLOCK}")
    calls = [(each.function, each.arguments) for each in roles]
    emit(gl.warp_specialize, calls, [each.warps for each in others], [each.registers for each in others])


@builtin
def follow_previous_kernel(after: tuple[Any, ...] = ()) -> None:
    """Wait for the kernel before this one in the stream, and let the next one start its own set-up.

    Where a launch overlaps its predecessor, each role must call this before it touches global memory. The 32-bit
    scalars in `after` are computed first, in time that would otherwise be spent waiting.
    """
    side_effect("griddepcontrol.wait;", after)
    side_effect("griddepcontrol.launch_dependents;")


@builtin
def prefetch_descriptors(arguments: tuple[Any, ...]) -> None:
    """Start fetching the descriptors among a kernel's own arguments, which its first copies would wait for."""
    for argument in arguments:
        if isinstance(argument, tuple):
            prefetch_descriptors(argument)
        elif isinstance(argument, tensor_descriptor):
            side_effect(f"prefetch.param.tensormap [{parameter_symbol(argument)}];")
