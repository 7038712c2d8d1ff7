"""Abstract interpretation of a program: from a node, as some later node reads it, to a `SymbolicTensor`."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node

from .elements import SymbolicTensor, single
from .internals import AtenCall, example, linear_size, literal_value, storage_of, tensors_in
from .logic import ZERO, Linear
from .operators import RULES
from .program import Program, Trace

# Longer chains of ops count as data, which keeps evaluation inside Python's recursion limit.
MAX_DEPTH = 48


class Interpreter:
    """Evaluates each tensor once. The nodes in `given` are taken as they are, without looking at their producers."""

    def __init__(self, program: Program, given: dict[Node, SymbolicTensor] | None = None) -> None:
        self._program = program
        self._given = given or {}
        self._known: dict[tuple[Node, Node | None], SymbolicTensor] = {}

    def read(self, node: Node, reader: Node, depth: int = 0) -> SymbolicTensor:
        """The contents of `node` at the moment when `reader` runs."""
        node = self._program.definition(node)
        if node in self._given:
            return self._given[node]
        suspect = self._program.history(node).suspect
        if suspect is not None:
            return data_like(example(node), f"`{node.name}`, which `{suspect.name}` may change in place")
        writer = self._program.last_write(node, reader)
        if (node, writer) not in self._known:
            self._known[node, writer] = self._evaluate(node, writer, depth)
        return self._known[node, writer]

    def _evaluate(self, node: Node, writer: Node | None, depth: int) -> SymbolicTensor:
        value, step = example(node), writer or node
        if step.op in ("placeholder", "get_attr"):
            return data_like(value, f"the input `{node.name}`")
        if depth > MAX_DEPTH:
            return data_like(value, f"`{node.name}`, behind too long a chain of ops")
        trace = self._program.trace(step)
        if isinstance(trace, str):
            return data_like(value, f"`{step.name}`, which cannot be traced: {trace}")
        missing = next((call.name for call in trace.calls if _rule_name(call) not in RULES), None)
        if missing is not None:
            return data_like(value, f"the result of `{missing}`")
        changed = data_like(value, f"`{node.name}`, which `{step.name}` changes in place")
        if _writes_to_aliased_input(trace):
            return changed
        outcome = trace.result
        if writer is not None:
            # A write is followed only into the very tensor that it names, not into other views of the storage.
            outcome = next((trace.inputs[source] for source in trace.written if example(source) is value), None)
        contents = {id(stand_in): self.read(source, step, depth + 1) for source, stand_in in trace.inputs.items()}
        _run(trace, contents)
        result = contents.get(id(outcome), changed)
        # The trace runs without autocast, so it can disagree with Dynamo.
        if (result.shape, result.dtype) != (changed.shape, changed.dtype):
            return data_like(value, f"`{step.name}`, whose type depends on its context")
        return result


def data_like(tensor: torch.Tensor, origin: str) -> SymbolicTensor:
    return SymbolicTensor(tuple(map(linear_size, tensor.shape)), tensor.dtype, origin)


def _rule_name(call: AtenCall) -> str:
    return call.name.removesuffix("_")


def _writes_to_aliased_input(trace: Trace) -> bool:
    """Stand-ins never alias, so such a trace misses what the write does to the other input."""
    storages = [storage_of(example(source)) for source in trace.inputs]
    return any(storages.count(storage_of(example(source))) > 1 for source in trace.written)


def _run(trace: Trace, contents: dict[int, SymbolicTensor]) -> None:
    """Follow a trace's calls, keeping in `contents` what each tensor holds, by its identity."""
    tensors = list(trace.inputs.values())
    for call in trace.calls:
        result = _apply(call, contents)
        written = set(map(storage_of, call.written))
        for tensor in tensors:
            if storage_of(tensor) in written:
                contents[id(tensor)] = data_like(tensor, f"a tensor that `{call.name}` changes through a view")
        contents[id(call.result)] = result
        tensors.extend(tensors_in(call.result))


def _apply(call: AtenCall, contents: dict[int, SymbolicTensor]) -> SymbolicTensor:
    result = data_like(call.result, f"the result of `{call.name}`")
    operands = []

    def symbolic(argument: Any) -> Any:
        if isinstance(argument, torch.Tensor):
            operands.append(contents.get(id(argument)) or _literal(argument))
            return operands[-1]
        if isinstance(argument, list | tuple):
            return [symbolic(item) for item in argument]
        return linear_size(argument) if isinstance(argument, int | torch.SymInt) else argument

    arguments = {name: symbolic(argument) for name, argument in call.arguments.items()}
    depth = 1 + max((operand.depth for operand in operands), default=0)
    if depth <= MAX_DEPTH and ZERO not in result.shape and "out" not in arguments:
        rule = RULES[_rule_name(call)]
        result.compute, result.depth = lambda tensor, index: rule(tensor, index, arguments), depth
    return result


def _literal(tensor: torch.Tensor) -> SymbolicTensor:
    literal, number = data_like(tensor, "a tensor literal"), literal_value(tensor)
    if isinstance(number, int | float) and number == number:
        element = single(number if isinstance(number, float) else Linear(int(number)))
        literal.compute = lambda tensor, index: element
    return literal
