"""A graph as functional ATen steps. An in-place operator is a step like any other, whose result is a new value."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from ...toolchain.dynamo import has_policy
from ...toolchain.modes import Modes
from ...toolchain.sizes import expression_of, hint_of
from ...toolchain.tracing import as_passed

INPUT, OUTPUT = "input", "output"  # the names of the steps at a graph's ends


@dataclass(frozen=True)
class Context:
    """All that a step's meaning depends on, beside its arguments."""

    modes: Modes
    stream: Any
    graph: Graph  # each checkpoint has its own, and with it its policy
    recomputed: bool  # whether that graph is a checkpoint's

    @property
    def is_selective(self) -> bool:
        """Whether the checkpoint has a policy for what to save."""
        return has_policy(self.graph.owning_module)


@dataclass(eq=False)
class Memory:
    """One storage, shared by a tensor and its views."""

    first: Value
    writes: list[Step] = field(default_factory=list)
    is_returned: bool = False

    @property
    def is_input(self) -> bool:
        return self.first.step.name == INPUT


class Value:
    """The contents of a tensor between two writes to its memory."""

    def __init__(self, example: torch.Tensor, step: Step, memory: Memory | None, requires_grad: bool) -> None:
        self.example, self.step, self.requires_grad = example, step, requires_grad
        self.memory = memory or Memory(self)
        self.version = len(self.memory.writes)
        self.users: list[Step] = []
        self.nodes: dict[Graph, Node] = {}  # that hold it. There is none for a tensor inside one of the user's calls.
        step.results.append(self)

    @cached_property
    def shape(self) -> tuple[Any, ...]:
        """In a form that can be compared and hashed without adding a guard."""
        return comparable(self.example.shape)

    @property
    def strides(self) -> tuple[Any, ...]:
        return comparable(self.example.stride())

    @property
    def dtype(self) -> torch.dtype:
        return self.example.dtype

    @property
    def rank(self) -> int:
        return self.example.dim()

    @property
    def later_writes(self) -> list[Step]:
        return self.memory.writes[self.version :]

    @property
    def is_returned(self) -> bool:
        return any(user.name == OUTPUT for user in self.users)


@dataclass(eq=False)
class Step:
    name: str  # the operator's, without overload or trailing underscore; empty where there is no operator
    op: Any
    arguments: dict[str, Any]  # by their names in the schema, with a Value for each tensor
    node: Node  # the user's call that it is a part of
    context: Context
    position: int
    obstacle: str = ""  # what it is, if its name and arguments do not say what it computes
    results: list[Value] = field(default_factory=list)
    is_draft: bool = False  # a pass has added it, ahead of `node`. Only a draft has the fields below.
    is_shared: bool = False
    origin: Node | None = None  # whose module and source line it takes, if not those of `node`
    returned: Any = None  # what `op` gave on examples
    saved: list[Memory] = field(default_factory=list)  # by autograd

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    @property
    def result(self) -> Value:
        return self.results[0]

    @property
    def operands(self) -> list[Value]:
        return list(values_in(self.arguments.values()))

    @property
    def inputs(self) -> list[Value]:
        """The operands whose contents it reads."""
        reads_only_sizes = self.name.endswith("_like") or self.name.startswith("new_")
        return [] if reads_only_sizes and not (self.obstacle or self.is_draft) else self.operands

    @property
    def source(self) -> Value:
        return self.operands[0]

    @property
    def written(self) -> list[Memory]:
        return [each.memory for each in self.operands if self in each.memory.writes]

    def passed(self, convert: Callable[[Any], Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The positional and keyword arguments for `op`, with `convert` applied to each tensor, number and so on."""
        return as_passed(self.op, {name: mapped(convert, each) for name, each in self.arguments.items()})


def comparable(sizes: Iterable[Any]) -> tuple[Any, ...]:
    expanded = (size if isinstance(size, int) else sympy.expand(expression_of(size)) for size in sizes)
    return tuple(int(size) if isinstance(size, sympy.Integer) else size for size in expanded)


def hints(tensor: torch.Tensor) -> list[int]:
    """Its shape in the call that is being compiled. Two ways to the same symbolic size may spell it differently."""
    return list(map(hint_of, tensor.shape))


def mapped(convert: Callable[[Any], Any], argument: Any) -> Any:
    return [mapped(convert, each) for each in argument] if isinstance(argument, list | tuple) else convert(argument)


def values_in(arguments: Iterable[Any]) -> Iterator[Value]:
    for each in arguments:
        if isinstance(each, Value):
            yield each
        elif isinstance(each, list | tuple):
            yield from values_in(each)


def steps_behind(values: Iterable[Value], follows: Callable[[Value], bool]) -> list[Step]:
    """The steps that make `values`, going back through each value that `follows` accepts. Operands come first."""
    done: dict[Step, None] = {}
    pending = [value.step for value in values if follows(value)]
    while pending:
        if earlier := [each.step for each in pending[-1].inputs if each.step not in done and follows(each)]:
            pending += earlier
        else:
            done[pending.pop()] = None
    return list(done)
