"""Transformations of a score program: gathering its constant factors, and differentiating it."""

import math
from functools import lru_cache

import torch

from ...epilogue.builder import Builder, Unsupported, Value
from ...epilogue.derivatives import operand_gradients
from ...epilogue.spec import Instruction, Spec
from ...epilogue.table import INDICES


def factored(spec: Spec, keep_factor: bool) -> tuple[Spec, float]:
    """`spec` with each run of constant factors as one. The last is returned instead, unless it is to be kept."""
    build = Builder()
    inputs = [build.input(operand.dtype, operand.axes) for operand in spec.inputs]
    terms: list[tuple[Value, float]] = []
    for step in spec.program:
        operands = sorted((terms[index] for index in step.operands), key=lambda term: build.literal(term[0]) is None)
        number = build.literal(operands[0][0]) if step.op == "mul" and step.dtype == torch.float32 else None
        if number is not None and 2.0**-100 < abs(product := number * operands[0][1] * operands[1][1]) < 2.0**100:
            terms.append((operands[1][0], product))
        else:
            terms.append((_copy(build, step, [_product(build, *terms[index]) for index in step.operands], inputs), 1.0))
    value, factor = terms[spec.stored[0]]
    if keep_factor:
        value, factor = _product(build, value, factor), 1.0
    return build.finish(spec.name, spec.dtype, [(torch.float32, "bmn", [value])], spec.n_segments), factor


@lru_cache(maxsize=4096)
def derivative(score: Spec, learned: int | None = None) -> tuple[Spec, float]:
    """A program from the products and the scores' gradient to the products' gradient, short of a constant factor.

    With `learned`, it gives that input's gradient instead, for each score and with a factor of 1.
    Raises Unsupported where an operation's derivative cannot be written as a program.
    """
    build = Builder()
    inputs = [build.input(operand.dtype, operand.axes) for operand in score.inputs]
    values: list[Value] = []
    varying: set[int] = set()
    source = ("acc", 0) if learned is None else ("input", learned)
    for index, step in enumerate(score.program):
        values.append(_copy(build, step, [values[operand] for operand in step.operands], inputs))
        if (step.op, step.literal) == source or (step.dtype.is_floating_point and varying.intersection(step.operands)):
            varying.add(index)
    gradients = {score.stored[0]: build.accumulator(1)}
    result = None
    for index in sorted(varying, reverse=True):
        step = score.program[index]
        if index not in gradients:
            continue
        if (step.op, step.literal) == source:
            result = gradients[index]
            continue
        parts = operand_gradients(build, step.op, [values[at] for at in step.operands], values[index], gradients[index])
        for operand, part in zip(step.operands, parts, strict=True):
            if part is not None and operand in varying:
                gradients[operand] = build("add", gradients[operand], part) if operand in gradients else part
    if result is None:
        raise Unsupported(f"no gradient reaches {'the queries and keys' if learned is None else 'its bias'}")
    return factored(build.finish(score.name, score.dtype, [(torch.float32, "bmn", [result])], 2), learned is not None)


def _product(build: Builder, value: Value, factor: float) -> Value:
    return value if math.isclose(factor, 1, rel_tol=1e-9) else build.scaled(value, factor)


def _copy(build: Builder, step: Instruction, operands: list[Value], inputs: list[Value]) -> Value:
    match step.op:
        case "acc":
            return build.accumulator(int(step.literal or 0))
        case "input":
            return inputs[int(step.literal or 0)]  # already widened, so that the cast which follows does nothing
        case "const" | "number":
            assert step.literal is not None
            return build.constant(step.literal, step.dtype)
        case "cast":
            return build.cast(operands[0], step.dtype)
        case "index":
            return build.index(INDICES[int(step.literal or 0)])
    return build(step.op, *operands) if step.table is None else build.look_up(step.table, operands[0])
