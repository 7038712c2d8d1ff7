"""Carry records through loops soundly. A jit function that holds no record is compiled by Triton's front end as it is.

That front end has two blind spots and no hook for either. It gives a carried value the type that it had before the
loop, whatever the body assigns. And it does not carry a variable whose first assignment in the body changes nothing,
as `previous = current` does if the two start out equal.
"""

import ast
import inspect
from collections.abc import Iterator
from typing import Any

from triton.compiler import code_generator
from triton.compiler.code_generator import CodeGenerator, flatten_values_to_ir
from triton.experimental.gluon import language as gl


class Guarded(gl.base_value):
    """A value whose loops are checked, on its own or inside tuples, once `guard_current_function` has been called."""


def guard_current_function() -> None:
    """Triton makes a generator for each jit function, and tells a value nothing of it: it is found on the stack."""
    frame = inspect.currentframe()
    while frame:
        if frame.f_globals is vars(code_generator) and isinstance(owner := frame.f_locals.get("self"), CodeGenerator):
            owner.__class__ = _GuardingGenerator
            return
        frame = frame.f_back


class _GuardingGenerator(CodeGenerator):
    def _verify_loop_carried_variable(self, name: str, after: Any, before: Any) -> None:
        super()._verify_loop_carried_variable(name, after, before)
        old, new = list(_guarded_in(before)), list(_guarded_in(after))
        if [each.type for each in old] != [each.type for each in new]:
            was, now = (", ".join(map(str, each)) for each in (old, new))
            raise TypeError(f"{name} enters the loop as {was} and is set to {now}; a loop must keep its type")

    def _find_carries(self, loop: Any, live: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        names, handles, types = super()._find_carries(loop, live, *args, **kwargs)
        nodes = (node for statement in loop.body for node in ast.walk(statement))
        assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        for name, value in live.items():
            if name in assigned and name not in names and next(_guarded_in(value), None) is not None:
                names.append(name)
                handles.extend(flatten_values_to_ir([value]))
                types.append(value.type)
        return names, handles, types


def _guarded_in(value: Any) -> Iterator[Guarded]:
    if isinstance(value, Guarded):
        yield value
    elif isinstance(value, gl.tuple):
        for item in value:
            yield from _guarded_in(item)
