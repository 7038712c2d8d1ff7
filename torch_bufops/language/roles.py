"""Warp roles: functions that run side by side in one block."""

from typing import Any

from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..toolchain.capacity import REGISTERS, WARPS
from ..toolchain.frontend import (
    Record,
    builtin,
    emit,
    emit_partitions,
    function_state,
    is_jit_function,
    launch_options,
    parameter_symbol,
    side_effect,
)
from .footprint import note_use
from .spaces import is_power_of_two
from .usage import Usages, current_role, enter_role

WARPGROUP = 4  # warps
_START_NEXT = "griddepcontrol.launch_dependents;"


class Role(Record):
    """A jit function, its arguments, and the warps and registers that it gets."""


@builtin
def role(function: Any, arguments: tuple[Any, ...], warps: int, registers: int) -> Role:
    """`registers` is the budget of each thread."""
    if not is_jit_function(function) or not isinstance(arguments, (tuple, gl.tuple)):
        raise TypeError("role: takes a @bl.jit function and a tuple of its arguments")
    if not isinstance(warps, int) or not is_power_of_two(warps):
        raise ValueError(f"role: {warps} warps for {function.__name__}; use a power of two")
    if not isinstance(registers, int) or registers % 8 or not 24 <= registers <= 256:
        raise ValueError(f"role: {registers} registers for {function.__name__}; use a multiple of 8 from 24 to 256")
    return Role(function=function, arguments=arguments, warps=warps, registers=registers)


@builtin
def specialize(roles: tuple[Role, ...]) -> None:
    """Run the roles until all have returned. The first takes over the warps that the kernel was launched with."""
    if not (isinstance(roles, tuple) and roles and all(isinstance(each, Role) for each in roles)):
        raise TypeError("specialize: takes a tuple of roles, each made by bl.role")
    if outer := current_role.get():
        raise ValueError(f"specialize: {outer.function} is itself a role, and roles do not nest")
    first, *others = roles
    _check_budgets(first, others)
    note_use(roles)
    usages = function_state(Usages)
    usages.forget_calls()
    calls = [(each.function, each.arguments) for each in roles]
    try:
        emit_partitions(calls, [each.warps for each in others], [each.registers for each in others], enter_role)
    finally:
        current_role.set(None)
    usages.check()


@builtin
def follow_previous_kernel(after: tuple[Any, ...] = ()) -> None:
    """Wait for the kernel before this one in the stream, and let the next one start its own set-up.

    Where a launch overlaps its predecessor, each role must call this before it touches global memory. The 32-bit
    scalars in `after` are computed first, in time that would otherwise be spent waiting.
    """
    side_effect("griddepcontrol.wait;", after)
    side_effect(_START_NEXT)


@builtin
def wait_for_previous_kernel(after: tuple[Any, ...] = ()) -> None:
    """The first half of `follow_previous_kernel`, for a kernel whose every microsecond after the wait counts.

    The assembler moves a wait ahead of the arithmetic before it, unless a wait depends on that arithmetic.
    """
    if after:
        mixed = "".join(f"xor.b32 all, all, ${index + 1}; " for index in range(len(after)))
        test = f".reg .b32 all; .reg .pred p; mov.b32 all, 0; {mixed}setp.lt.s32 p, all, 0;"
        side_effect(f"{{ {test} @p griddepcontrol.wait; }}", after)
    side_effect("griddepcontrol.wait;")


@builtin
def start_next_kernel() -> None:
    """Let the next kernel start once every block has said so, or ended. Its own wait still covers all of this one."""
    side_effect(_START_NEXT)


@builtin
def prefetch_descriptors(arguments: tuple[Any, ...]) -> None:
    """Start fetching the descriptors among a kernel's own arguments, which its first copies would wait for."""
    for argument in arguments:
        if isinstance(argument, (tuple, gl.tuple)):
            prefetch_descriptors(tuple(argument))
        elif isinstance(argument, tensor_descriptor):
            side_effect(f"prefetch.param.tensormap [{parameter_symbol(argument)}];")


def _check_budgets(first: Role, others: list[Role]) -> None:
    """Registers are dealt to whole warpgroups. Triton packs the other roles into these, largest first."""
    if first.warps != (launched := int(emit(gl.num_warps))) or launched % WARPGROUP:
        raise ValueError(
            f"specialize: the first role has {first.warps} warps and num_warps is {launched}; "
            f"they must be the same multiple of {WARPGROUP}"
        )
    warps = [
        each.registers for each in (first, *sorted(others, key=lambda each: -each.warps)) for _ in range(each.warps)
    ]
    groups = [max(warps[start : start + WARPGROUP]) for start in range(0, len(warps), WARPGROUP)]
    if len(warps) > WARPS:
        raise ValueError(f"specialize: the roles have {len(warps)} warps, and a block has at most {WARPS}")
    most = min(256, REGISTERS // (32 * WARPGROUP * len(groups)) // 8 * 8)
    share = launch_options().maxnreg or most
    if share > most:
        raise ValueError(f"specialize: maxnreg is {share}, but {len(groups)} warpgroups can start with at most {most}")
    if sum(groups) > share * len(groups):
        raise ValueError(
            f"specialize: the warpgroups want {' + '.join(map(str, groups))} = {sum(groups)} registers a thread, "
            f"and have {len(groups)} x {share} = {share * len(groups)} among them"
        )
