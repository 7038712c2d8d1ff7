"""The steps between the first product and the softmax, as an epilogue program."""

from collections.abc import Callable
from typing import Any

from ....epilogue import builder
from ....epilogue.aten import Term
from ....epilogue.builder import Builder, Unsupported
from ....epilogue.calls import translate_call
from ...dynamo import Rewrite, Step, Value
from ...dynamo.steps import steps_behind
from ..masks.elements import Element
from ..masks.logic import any_index
from ..masks.patterns import Prover
from .found import Found, Side, number
from .softmaxes import RESHAPES

MAX_INLINED_STEPS = 24


def element_of(prover: Prover, value: Value) -> Element:
    tensor = prover.interpreter.read(value)
    return tensor.at(tuple(map(any_index, tensor.shape)))


def constant_in(prover: Prover, argument: Any) -> Any:
    """The number that it is, or that the graph proves all its elements to be; else None."""
    if not isinstance(argument, Value):
        return number(argument)
    (_, value), *others = element_of(prover, argument)
    return value if isinstance(value, float) and not others and not argument.requires_grad else None


def from_vectors(rewrite: Rewrite, value: Value) -> list[Step] | None:
    """The steps that make `value` from tensors of less than full size, as ALiBi's from its slopes and positions."""
    steps = steps_behind([value], _is_full_size)
    if len(steps) > MAX_INLINED_STEPS or (steps and value.requires_grad) or any(step.is_draft for step in steps):
        return None
    try:
        rewrite.look_through(steps)
        _translate_side(build := Builder(), value, steps, lambda each: build.input(each.dtype, ""))
    except Unsupported:
        return None
    return steps


def score_program(found: Found, prover: Prover) -> tuple[Builder, builder.Value, list[Side]]:
    """The program, its result, and the tensors that it reads."""
    build = Builder()
    inputs: dict[Side, builder.Value] = {}

    def side(value: Value, folded: bool) -> builder.Value:
        def leaf(each: Value) -> builder.Value:
            if each.rank == 0 and (constant := constant_in(prover, each)) is not None:
                return build.constant(constant, builder.working_dtype(each.dtype))
            if (key := Side(each, folded and each.rank == 3)) not in inputs:
                inputs[key] = build.input(each.dtype, "bmn")
            return inputs[key]

        return _translate_side(build, value, from_vectors(found.rewrite, value) or [], leaf)

    score = build("mul", build.accumulator(), found.scale)
    if found.addend:
        score = build("add", score, build("mul", side(found.addend.value, found.addend.folded), found.addend_scale))
    scores = {found.products: score}
    for step in found.steps:
        known = {each: scores.get(each) or side(each, step.result.rank == 3) for each in step.inputs}
        # The scores stay in float32.
        score = known[step.source] if step.name in (*RESHAPES, "_to_copy") else _translate(build, step, known)
        scores[step.result] = score
    return build, score, list(inputs)


def _translate_side(build: Builder, value: Value, steps: list[Step], leaf: Callable[[Value], Any]) -> builder.Value:
    known: dict[Value, builder.Value] = {}
    for step in steps:
        known.update({each: leaf(each) for each in step.inputs if each not in known})
        if step.name not in RESHAPES:
            known[step.result] = _translate(build, step, known)
            continue
        before, after = step.source.shape, step.result.shape
        if step.name != "expand" and (1,) * len(after) + before != (1,) * len(before) + after:
            raise Unsupported(f"`{step.name}` changes how it broadcasts")
        known[step.result] = known[step.source]
    return known[value] if steps else leaf(value)


def _translate(build: Builder, step: Step, known: dict[Value, builder.Value]) -> builder.Value:
    def argument(each: Any) -> Any:
        if isinstance(each, Value):
            return Term(known[each], each.example) if each in known else None
        return each if isinstance(each, list) else number(each)

    return translate_call(
        build, step.name, {key: argument(each) for key, each in step.arguments.items()}, step.result.dtype
    )


def _is_full_size(value: Value) -> bool:
    """Whether it varies with both the query and the key."""
    return value.rank >= 2 and 1 not in value.shape[-2:] and 0 not in value.strides[-2:]
