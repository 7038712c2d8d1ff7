"""Transformations of a score program: gathering its constant factors, and differentiating it."""

import math
from collections.abc import Callable
from functools import cache

import torch

from ...epilogue.builder import Builder, Unsupported, Value
from ...epilogue.spec import Instruction, Spec

# Each takes the builder, the result's gradient, the result and the operands, and gives the operands' gradients.
_DERIVATIVES: dict[str, Callable[..., tuple[Value | None, ...]]] = {
    "add": lambda b, g, r, x, y: (g, g),
    "sub": lambda b, g, r, x, y: (g, b("mul", g, -1)),
    "mul": lambda b, g, r, x, y: (b("mul", g, y), b("mul", g, x)),
    "div": lambda b, g, r, x, y: (b("div", g, y), b("mul", b("mul", g, -1), b("div", r, y))),
    "where": lambda b, g, r, test, x, y: (None, b("where", test, g, 0), b("where", test, 0, g)),
    "maximum": lambda b, g, r, x, y: (b("where", b("ge", x, y), g, 0), b("where", b("lt", x, y), g, 0)),
    "minimum": lambda b, g, r, x, y: (b("where", b("le", x, y), g, 0), b("where", b("gt", x, y), g, 0)),
    "abs": lambda b, g, r, x: (b("where", b("eq", x, 0), 0, b("where", b("lt", x, 0), b("mul", g, -1), g)),),
    "tanh": lambda b, g, r, x: (b("mul", g, b("sub", 1, b("mul", r, r))),),
    "sigmoid": lambda b, g, r, x: (b("mul", g, b("mul", r, b("sub", 1, r))),),
    "exp": lambda b, g, r, x: (b("mul", g, r),),
    "log": lambda b, g, r, x: (b("div", g, x),),
    "log1p": lambda b, g, r, x: (b("div", g, b("add", x, 1)),),
    "sqrt": lambda b, g, r, x: (b("div", b("mul", g, 0.5), r),),
    "rsqrt": lambda b, g, r, x: (b("mul", b("mul", g, -0.5), b("div", r, x)),),
    "sin": lambda b, g, r, x: (b("mul", g, b("cos", x)),),
    "cos": lambda b, g, r, x: (b("mul", b("mul", g, -1), b("sin", x)),),
    "atan": lambda b, g, r, x: (b("div", g, b("add", b("mul", x, x), 1)),),
}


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


@cache
def derivative(score: Spec) -> tuple[Spec, float]:
    """A program from the products and the scores' gradient to the products' gradient, short of a constant factor.

    Raises Unsupported where an operation has no rule.
    """
    build = Builder()
    inputs = [build.input(operand.dtype, operand.axes) for operand in score.inputs]
    values: list[Value] = []
    varying: set[int] = set()
    for index, step in enumerate(score.program):
        values.append(_copy(build, step, [values[operand] for operand in step.operands], inputs))
        if step.op == "acc" or (step.dtype.is_floating_point and varying.intersection(step.operands)):
            varying.add(index)
    gradients = {score.stored[0]: build.accumulator(1)}
    result = build.constant(0, torch.float32)
    for index in sorted(varying, reverse=True):
        step = score.program[index]
        if index not in gradients:
            continue
        if step.op == "acc":
            result = gradients[index]
            continue
        if step.op not in _DERIVATIVES:
            raise Unsupported(f"the backward kernel has no derivative of {step.op}")
        parts = _DERIVATIVES[step.op](build, gradients[index], values[index], *(values[at] for at in step.operands))
        for operand, part in zip(step.operands, parts, strict=True):
            if part is not None and operand in varying:
                gradients[operand] = build("add", gradients[operand], part) if operand in gradients else part
    return factored(build.finish(score.name, score.dtype, [(torch.float32, "bmn", [result])], 2), keep_factor=False)


def _product(build: Builder, value: Value, factor: float) -> Value:
    return value if math.isclose(factor, 1, rel_tol=1e-9) else build("mul", value, factor)


def _copy(build: Builder, step: Instruction, operands: list[Value], inputs: list[Value]) -> Value:
    match step.op:
        case "acc":
            return build.accumulator(int(step.literal or 0))
        case "input":
            return inputs[int(step.literal or 0)]  # already widened, so that the cast which follows does nothing
        case "const":
            assert step.literal is not None
            return build.constant(step.literal, step.dtype)
        case "cast":
            return build.cast(operands[0], step.dtype)
    return build(step.op, *operands)
