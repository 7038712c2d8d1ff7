"""Carry records through loops soundly. Variables that hold no record are treated as Triton treats them.

Triton's front end has two blind spots and no hook for either, so two of its methods are wrapped. It gives a carried
value the type that it had before the loop, whatever the body assigns. And it does not carry a variable whose first
assignment in the body changes nothing, as `previous = current` does if the two start out equal.
"""

import ast
from collections.abc import Iterator
from typing import Any

from triton.compiler.code_generator import CodeGenerator, flatten_values_to_ir
from triton.experimental.gluon import language as gl


def guard_loops(record: type) -> None:
    """Protect instances of `record`, on their own or inside tuples."""
    verify, find = CodeGenerator._verify_loop_carried_variable, CodeGenerator._find_carries

    def records(value: Any) -> Iterator[Any]:
        if isinstance(value, record):
            yield value
        elif isinstance(value, gl.tuple):
            for item in value:
                yield from records(item)

    def verify_records(generator: Any, name: str, after: Any, before: Any) -> None:
        verify(generator, name, after, before)
        old, new = list(records(before)), list(records(after))
        if [each.type for each in old] != [each.type for each in new]:
            was, now = (", ".join(map(str, each)) for each in (old, new))
            raise TypeError(f"{name} enters the loop as {was} and is set to {now}; a loop must keep its type")

    def find_records(generator: Any, loop: Any, live: dict[str, Any], *args: Any, **kwargs: Any) -> Any:
        names, handles, types = find(generator, loop, live, *args, **kwargs)
        nodes = (node for statement in loop.body for node in ast.walk(statement))
        assigned = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        for name, value in live.items():
            if name in assigned and name not in names and next(records(value), None) is not None:
                names.append(name)
                handles.extend(flatten_values_to_ir([value]))
                types.append(value.type)
        return names, handles, types

    CodeGenerator._verify_loop_carried_variable, CodeGenerator._find_carries = verify_records, find_records
