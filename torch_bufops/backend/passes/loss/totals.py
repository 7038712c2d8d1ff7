"""What follows a loss's results for each token: sums over the tokens, and the gradients that these send back."""

import math
from collections.abc import Collection
from typing import Any

import torch

from ....epilogue.builder import Unsupported
from ...dynamo import Rewrite, Step, Value
from .regions import CUTS, LIKELIHOODS, MAX_STEPS, REDUCTIONS, RESHAPES, Loss, one_class, reduced_axes, spans_tokens

aten = torch.ops.aten

_MEAN = 1  # as ATen numbers a loss's reductions
_LINEAR = {
    "sum",
    "mean",
    "neg",
    "add",
    "sub",
    "rsub",
    "mul",
    "div",
    "where",
    "masked_fill",
    "clone",
    "alias",
    "_to_copy",
}
_LINEAR |= RESHAPES | CUTS


def from_rows(draft: Rewrite, loss: Loss, value: Value, rows: Value) -> Value:
    """`value`, from the float32 vector that the loss's program gives for it."""
    step = value.step
    if step.name in LIKELIHOODS and spans_tokens(step):
        rows, count = draft(aten.sum.default, rows), divisor(draft, step)
        rows = rows if count is None else draft(aten.div.Tensor, rows, count)
    elif step.name in REDUCTIONS and spans_tokens(step):
        rows = draft(aten.view.default, rows, one_class(step.source, loss.class_axes[step.source]))
        rows = draft(aten.sum.dim_IntList if step.name == "sum" else aten.mean.dim, rows, reduced_axes(step))
    rows = draft(aten.view.default, rows, list(value.example.shape))
    return rows if rows.dtype == value.dtype else draft(aten.to.dtype, rows, value.dtype)


def divisor(draft: Rewrite, likelihood: Step) -> Any:
    """What its sum is divided by, if anything."""
    target, weights = likelihood["target"], likelihood["weight"]
    if likelihood["reduction"] != _MEAN:
        return None
    if target.dtype.is_floating_point:
        return target.example.numel() // target.example.shape[reduced_axes(likelihood)[0]]
    counts = _counted(draft, likelihood)
    if weights:
        labels = draft(aten.clamp.default, draft.in_time(target), 0, weights.example.shape[0] - 1)
        counts = draft(aten.where.ScalarOther, counts, draft(aten.index.Tensor, draft.in_time(weights), [labels]), 0)
    return draft(aten.sum.default, counts, dtype=torch.float32)


def expected_gradients(
    draft: Rewrite, loss: Loss, ends: list[Value], inner: Collection[Step], like: Value
) -> list[Value]:
    """For each of `ends`, the gradient of its rows up to one common factor. `like` has a row for each token.

    They are known ahead if only linear steps, with factors that do not depend on the loss, lead to one scalar. Raises
    Unsupported otherwise.
    """
    steps, scalar = _steps_to_scalar(ends, inner)
    varying = {*ends, *(step.result for step in steps)}
    one = draft(aten.new_ones.default, draft(aten.detach.default, like), [], dtype=torch.float32)
    gradients = {scalar: draft(aten.view.default, one, list(scalar.example.shape))}
    for step in (each for each in reversed(steps) if each.result in gradients):
        for name, operand in step.arguments.items():
            if isinstance(operand, Value) and operand in varying:
                part = _pulled_back(draft, step, name, gradients[step.result], varying)
                gradients[operand] = draft(aten.add.Tensor, gradients[operand], part) if operand in gradients else part
    tokens = like.example.shape[0]
    zeros = draft(aten.new_zeros.default, one, [tokens])
    return [_to_rows(draft, loss, each, gradients[each], zeros) if each in gradients else zeros for each in ends]


def _steps_to_scalar(ends: list[Value], inner: Collection[Step]) -> tuple[list[Step], Value]:
    def users(value: Value) -> set[Step]:
        """Those through which a gradient may come."""
        if any(write not in value.users for write in value.later_writes[:1]):
            raise Unsupported("a result is changed in place through another tensor")
        return {
            each
            for each in value.users
            if each not in inner and (each.obstacle or any(r.requires_grad for r in each.results))
        }

    steps: list[Step] = []
    waiting = {value: users(value) for value in ends}
    while waiting := {value: rest for value, rest in waiting.items() if rest}:
        last, *others = waiting
        if not others and all(size == 1 for size in last.shape):
            return steps, last
        step = min((each for rest in waiting.values() for each in rest), key=lambda each: each.position)
        is_near = step.context.graph is ends[0].step.context.graph and len(steps) < MAX_STEPS
        if step.obstacle or step.name not in _LINEAR or not step.context.modes.grad or not is_near:
            raise Unsupported(f"`{step.node.name}` comes before the loss is one number, and is not linear")
        steps.append(step)
        waiting = {value: rest - {step} for value, rest in waiting.items()} | {step.result: users(step.result)}
    raise Unsupported("no gradient reaches it")


def _pulled_back(draft: Rewrite, step: Step, name: str, gradient: Value, varying: set[Value]) -> Value:
    """The gradient of the operand with that name."""
    sizes = list(step[name].example.shape)

    def constant(other: str) -> Any:
        if not isinstance(given := step[other], Value):
            return given
        if given in varying or given.dtype == torch.float64:
            raise Unsupported(f"`{step.node.name}` multiplies the loss by itself, or in float64")
        return draft(aten.detach.default, draft.in_time(given))

    match step.name:
        case "sum" | "mean":
            return _spread(draft, step, gradient, sizes) if sizes else gradient
        case "slice":
            limits = step["start"] or 0, sizes[step["dim"]] if step["end"] is None else step["end"]
            return draft(aten.slice_backward.default, gradient, sizes, step["dim"], *limits, step["step"])
        case "select":
            return draft(aten.select_backward.default, gradient, sizes, step["dim"], step["index"])
        case _ if step.name in RESHAPES - {"expand"}:
            return draft(aten.reshape.default, gradient, sizes)
        case "neg":
            gradient = draft(aten.neg.default, gradient)
        case "add" | "sub" | "rsub" if name == ("self" if step.name == "rsub" else "other"):
            gradient = draft(aten.mul.Tensor, gradient, step["alpha"] * (1 if step.name == "add" else -1))
        case "mul":
            gradient = draft(aten.mul.Tensor, gradient, constant("other" if name == "self" else "self"))
        case "div" if name == "self" and not step.arguments.get("rounding_mode"):
            gradient = draft(aten.div.Tensor, gradient, constant("other"))
        case "div":
            raise Unsupported(f"`{step.node.name}` is not linear")
        case "where" | "masked_fill":
            condition = constant("condition" if step.name == "where" else "mask")
            is_chosen = (name == "self") == (step.name == "where")
            gradient = draft(
                aten.masked_fill.Scalar,
                gradient,
                draft(aten.logical_not.default, condition) if is_chosen else condition,
                0,
            )
    return draft(aten.sum_to_size.default, gradient, sizes)


def _spread(draft: Rewrite, step: Step, gradient: Value, sizes: list[Any]) -> Value:
    """The gradient of a sum or a mean over a tensor of these sizes."""
    axes = reduced_axes(step)
    if step.name == "mean":
        gradient = draft(aten.div.Tensor, gradient, math.prod(sizes[axis] for axis in axes))
    kept = [1 if axis in axes else size for axis, size in enumerate(sizes, -len(sizes))]
    return draft(aten.expand.default, draft(aten.reshape.default, gradient, kept), sizes)


def _to_rows(draft: Rewrite, loss: Loss, value: Value, gradient: Value, zeros: Value) -> Value:
    step, tokens = value.step, list(zeros.example.shape)
    if step.name in LIKELIHOODS and spans_tokens(step):
        count = divisor(draft, step)
        gradient = draft(
            aten.expand.default, gradient if count is None else draft(aten.div.Tensor, gradient, count), tokens
        )
        if not step["target"].dtype.is_floating_point:
            gradient = draft(
                aten.where.self, draft(aten.reshape.default, _counted(draft, step), tokens), gradient, zeros
            )
    elif step.name in REDUCTIONS and spans_tokens(step):
        gradient = _spread(draft, step, gradient, one_class(step.source, loss.class_axes[step.source]))
    return draft(aten.reshape.default, gradient, tokens)


def _counted(draft: Rewrite, likelihood: Step) -> Value:
    return draft(aten.ne.Scalar, draft.in_time(likelihood["target"]), likelihood["ignore_index"])
