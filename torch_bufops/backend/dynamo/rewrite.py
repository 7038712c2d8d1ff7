"""One replacement in the making: which steps it may join, and the steps that take their place."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Collection, Iterable
from typing import TYPE_CHECKING, Any

import torch

from ...epilogue.builder import Unsupported
from ...toolchain import tracing
from ...toolchain.sizes import hint_of
from .steps import OUTPUT, Step, Value, hints, mapped

if TYPE_CHECKING:
    from .editor import Editor

aten = torch.ops.aten

MAX_EARLY_STEPS, MAX_EARLY_ELEMENTS = 64, 2**22  # of the work that `in_time` does twice
_NEVER_EARLY = {"linear", "matmul", "mm", "addmm", "bmm", "einsum", "_softmax", "_log_softmax", "logsumexp"}

Build = Callable[..., Any]  # takes an operator and its arguments; gives a Value, or a list of them


class Rewrite:
    """Call it with an operator and values to draft a step. Each method raises Unsupported, with the reason."""

    def __init__(
        self,
        editor: Editor,
        joined: list[Step],
        results: list[Value],
        cancelling: Collection[Step],
        stopping: Collection[Step],
        place: Step | None,
    ) -> None:
        self.results, self.anchor, self._editor = results, place or results[0].step, editor
        # A step that an earlier pass drafted stands for all that its rewrite replaces.
        self.parent = editor.owners.get(self.anchor)
        self.steps: dict[Step, None] = dict(self.parent.steps) if self.parent else {}
        self.joined, self._place = joined, dataclasses.replace(self.anchor, origin=joined[0].node)
        self.new: list[Value] = []
        # A function that runs before the graph, on one of its inputs. A step outside gets the result as `ahead`.
        self.ahead: tuple[Callable[[torch.Tensor], Any], Value] | None = None
        self._cancelling, self._stopping = cancelling, set(stopping)
        self._made_early: dict[Value, Value] = {}
        if not self.parent:
            self._check_joined()

    @property
    def original(self) -> Value:
        """The result as the rest of the graph knows it."""
        return (self.parent or self).results[0]

    def __call__(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self._draft(op, tracing.by_name(op, args, kwargs), shared=False)

    def once(self, op: Any, /, *args: Any, **kwargs: Any) -> Any:
        """The same, for work that all layers can share, such as on a mask."""
        return self._draft(op, tracing.by_name(op, args, kwargs), shared=True)

    def look_through(self, steps: Iterable[Step]) -> None:
        """Allow drafts to read the operands of these earlier steps. Other users of their results keep them."""
        steps = [step for step in steps if not step.is_draft]
        for step in steps:
            self._check(step, in_any_mode=not any(each.requires_grad for each in (*step.inputs, *step.results)))
            if step.written:
                raise Unsupported(f"`{step.node.name}` changes a tensor in place")
        self.steps.update(dict.fromkeys(steps))

    def in_time(self, value: Value) -> Value:
        """`value`, or drafts that make it too, if the graph makes it only after the place of the drafts."""
        step, node = value.step, value.nodes.get(self.anchor.context.graph)
        if step.is_draft or (node and node is not self.anchor.node and step.position < self.anchor.position):
            return value
        if value not in self._made_early:
            self._check_early(value)
            self._made_early[value] = value  # so that the count is of all that are under way
            arguments = {
                name: mapped(lambda each: self.in_time(each) if isinstance(each, Value) else each, argument)
                for name, argument in step.arguments.items()
            }
            made = self._draft(step.op, arguments, shared=step.name == "_to_copy" and not value.requires_grad)
            made = made if isinstance(made, Value) else made[step.results.index(value)]
            made = self(aten.detach.default, made) if made.requires_grad and not value.requires_grad else made
            if (made.dtype, made.requires_grad) != (value.dtype, value.requires_grad):
                raise Unsupported(f"`{step.node.name}` gives another type or gradient in an earlier place")
            self._made_early[value] = made
        return self._made_early[value]

    def commit(self, *new: Value, outside: bool = False) -> None:
        """With `outside`, the one draft that makes them runs after the compiled graph, with all that depends on it."""
        for old, value in zip(self.results, new, strict=True):
            if len({(*hints(each.example), each.dtype, each.requires_grad) for each in (old, value)}) > 1:
                raise Unsupported("the new form differs in its shape, its type or its need for a gradient")
        self.new = list(new)
        self._editor.accept(self, outside)

    def parts_of(self, step: Step) -> list[str]:
        """The names of the operators that a composite step calls."""
        return self._editor.drafts.parts_of(step)

    def reader_of(self, operand: Value) -> Step:
        """The first step that reads it: an old one, or the drafts."""
        return min(
            (self.anchor, *(step for step in self.steps if operand in step.operands)), key=lambda step: step.position
        )

    def _check_early(self, value: Value) -> None:
        step = value.step
        if not any(each.requires_grad for each in step.results):
            self._stopping.add(step)
        self.look_through([step])
        is_watched = value.requires_grad and any(user.obstacle and user.name != OUTPUT for user in value.users)
        if (
            step in self.joined
            or step in self._editor.replaced
            or is_watched
            or torch.Tag.nondeterministic_seeded in step.op.tags
        ):
            raise Unsupported(f"it needs `{step.node.name}` before that can be known")
        is_light = step.op.is_view or torch.Tag.pointwise in step.op.tags or step.name in ("_to_copy", "reshape")
        is_small = all(hint_of(each.example.numel()) <= MAX_EARLY_ELEMENTS for each in (*step.inputs, *step.results))
        if len(self._made_early) >= MAX_EARLY_STEPS or step.name in _NEVER_EARLY or not (is_light or is_small):
            raise Unsupported(f"it needs `{step.node.name}`, which comes later and is too much to compute twice")

    def _check_joined(self) -> None:
        self.steps.update(dict.fromkeys(self.joined))
        for step in self.joined:
            self._check(step)
            if step in self._editor.replaced:
                raise Unsupported(f"another rewrite has replaced `{step.node.name}`")
            if any(memory.first.step not in self.steps for memory in step.written):
                raise Unsupported(f"`{step.node.name}` writes into another tensor")
            inner = (value for value in step.results if value not in self.results)
            if any(user not in self.steps for value in inner for user in value.users):
                raise Unsupported(f"the result of `{step.node.name}` is used elsewhere too")
        if any(value.nodes.get(value.step.context.graph) is not value.step.node for value in self.results):
            raise Unsupported(f"it is only a part of `{self.anchor.node.name}`")

    def _check(self, step: Step, in_any_mode: bool = False) -> None:
        ours, theirs, name = self.anchor.context, step.context, step.node.name
        if step.obstacle:
            raise Unsupported(f"it involves {step.obstacle}")
        in_any_mode = in_any_mode or step in self._stopping
        differences = {
            "checkpoint": ours.graph is not theirs.graph,
            "stream": ours.stream != theirs.stream,
            "grad mode": not in_any_mode and ours.modes.grad != theirs.modes.grad,
            "autocast": not in_any_mode and step.name != "_to_copy" and ours.modes.autocast != theirs.modes.autocast,
        }
        if different := [what for what, differs in differences.items() if differs]:
            raise Unsupported(f"`{name}` and `{self.anchor.node.name}` differ in their {different[0]}")
        may_stop = step in self._cancelling or step in self._stopping
        flows_in = theirs.modes.grad and not may_stop and any(each.requires_grad for each in step.inputs)
        if flows_in and (step.name == "detach" or not any(each.requires_grad for each in step.results)):
            raise Unsupported(f"a gradient stops at `{name}`")

    def _draft(self, op: Any, arguments: dict[str, Any], shared: bool) -> Any:
        arguments = {name: mapped(self._readable, each) for name, each in arguments.items()}
        step = self._editor.drafts.add(self._place, op, arguments, shared)
        return step.result if isinstance(step.returned, torch.Tensor) else step.results

    def _readable(self, argument: Any) -> Any:
        """A tensor inside one of the user's calls, such as autocast's copy of an operand, has to be made again."""
        graph = self.anchor.context.graph
        if not isinstance(argument, Value):
            self._editor.emitter.check_number(graph, argument)
        elif not argument.step.is_draft and graph not in argument.nodes:
            step = argument.step
            self.look_through([step])
            if torch.Tag.nondeterministic_seeded in step.op.tags or len(step.results) > 1:
                raise Unsupported(f"it needs a tensor that `{step.node.name}` does not return")
            return self._draft(step.op, step.arguments, shared=not argument.requires_grad)
        return argument
