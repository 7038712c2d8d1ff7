"""Steps that a pass adds. They run on examples at once, and reach the graph only if their rewrite is committed."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ...epilogue.builder import Unsupported
from ...toolchain import tracing
from ...toolchain.autograd import plain_gradients
from ...toolchain.sizes import SYMBOLIC, expression_of
from .steps import Context, Step, Value, mapped, steps_behind


class Drafts:
    """A draft runs under autograd, so it shows what backward would keep, and how its gradients would lie."""

    def __init__(self, fake_mode: Any) -> None:
        self.fake_mode = fake_mode
        self._stand_ins: dict[Value, torch.Tensor] = {}
        self._parts: dict[str, list[str]] = {}
        self._shared: dict[Any, Step] = {}

    def add(
        self, place: Step, op: Any, arguments: dict[str, Any], shared: bool = False, context: Context | None = None
    ) -> Step:
        """A step ahead of `place`. If it is `shared`, an equal one from earlier in the graph serves instead."""
        context = context or place.context
        key = shared and (op, context, _hashable(list(arguments.values())))
        if key in self._shared and self._shared[key].position <= place.position:
            return self._shared[key]
        step = Step(
            tracing.name_of(op), op, arguments, place.node, context, place.position, is_draft=True, origin=place.origin
        )

        def run() -> Any:
            args, kwargs = step.passed(self.tensor_of)
            with tracing.noting_saved_storages() as storages:
                return op(*args, **kwargs), storages

        (step.returned, saved), step.is_shared = self.run(context, run), shared
        memories = {tracing.storage_of(each.example): each.memory for each in step.operands}
        for tensor in tracing.tensors_in(step.returned):
            value = Value(tensor, step, memories.get(tracing.storage_of(tensor)), tensor.requires_grad)
            memories[tracing.storage_of(tensor)] = value.memory
        step.saved = [memory for storage, memory in memories.items() if storage in saved]
        if shared:
            self._shared[key] = step
        return step

    def again(
        self, steps: list[Step], substitutes: Mapping[Value, Value], context_of: Callable[[Step], Context] | None = None
    ) -> dict[Value, Value]:
        """Draft anew those of `steps` that the substitutes affect, or all of them in the contexts that are given."""
        new = dict(substitutes)
        for step in steps:
            if context_of or any(each in new for each in step.operands):
                arguments = {
                    name: mapped(lambda each: new.get(each, each) if isinstance(each, Value) else each, argument)
                    for name, argument in step.arguments.items()
                }
                copy = self.add(step, step.op, arguments, step.is_shared, context_of and context_of(step))
                new.update(zip(step.results, copy.results, strict=True))
        return new

    def tensor_of(self, argument: Any) -> Any:
        """A value of the graph gets a stand-in, so that a gradient stops there."""
        if not isinstance(argument, Value) or argument.step.is_draft:
            return argument.example if isinstance(argument, Value) else argument
        if argument not in self._stand_ins:
            self._stand_ins[argument] = argument.example.detach().requires_grad_(argument.requires_grad)
        return self._stand_ins[argument]

    def parts_of(self, step: Step) -> list[str]:
        def kind(each: Any) -> Any:
            if not isinstance(each, Value):
                return _hashable(each)
            return each.shape, each.strides, each.dtype, each.example.device, each.requires_grad

        def run() -> list[str]:
            args, kwargs = step.passed(self.tensor_of)
            return [tracing.name_of(call.op) for call in tracing.record(lambda: step.op(*args, **kwargs))[1]]

        if (key := repr((step.op, step.context.modes, step.passed(kind)))) not in self._parts:
            self._parts[key] = self.run(step.context, run)
        return self._parts[key]

    def gradients(self, result: Value, leaves: list[Value]) -> tuple[torch.Tensor | None, ...]:
        def run() -> Any:
            return plain_gradients(result.example, list(map(self.tensor_of, leaves)), torch.empty_like(result.example))

        return self.run(result.step.context, run)

    def run(self, context: Context, function: Callable[[], Any]) -> Any:
        with tracing.faking(self.fake_mode), context.modes.applied(), warnings.catch_warnings(action="ignore"):
            try:
                return function()
            except (RuntimeError, ValueError, IndexError, AssertionError) as error:
                raise Unsupported(f"PyTorch refuses the new form: {error}".partition("\n")[0]) from error


def drafts_behind(values: list[Value]) -> list[Step]:
    return steps_behind(values, lambda value: value.step.is_draft)


def leaves_of(drafts: list[Step]) -> list[Value]:
    """The values of the graph that they read."""
    return list(dict.fromkeys(each for step in drafts for each in step.operands if not each.step.is_draft))


def _hashable(argument: Any) -> Any:
    if isinstance(argument, list):
        return tuple(map(_hashable, argument))
    return expression_of(argument) if isinstance(argument, SYMBOLIC) else argument
