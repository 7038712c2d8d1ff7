"""The spellings of a softmax over the keys, and of a sink in it."""

from dataclasses import dataclass, replace

import torch

from ....epilogue.calls import COPIES
from ...dynamo import Build, Step, Value

SOFTMAX = "_softmax"
ANCHORS = (SOFTMAX, "div")  # the last step of a softmax
RESHAPES = ("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "expand", "slice")
SCORE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
_CASTS = (*COPIES, "_to_copy")


@dataclass(frozen=True)
class Softmax:
    """`steps` make `weights` from `scores`, and from `sinks`, which have one column."""

    scores: Value
    weights: Value
    steps: tuple[Step, ...]
    shift: tuple[Step, ...] = ()  # those of the steps that find the rows' maxima, which cancel
    sinks: Value | None = None
    obstacle: str = ""


@dataclass(frozen=True)
class Gate:
    """`steps` multiply attention's result by sigmoid(logsumexp(scores) - sinks), as a sink in the softmax would."""

    result: Value
    steps: tuple[Step, ...]
    sinks: Value
    has_column: bool  # or else the last axis of `sinks` runs along the queries

    def column(self, build: Build) -> Value:
        return self.sinks if self.has_column else build(torch.ops.aten.unsqueeze.default, self.sinks, -1)


def softmax_at(anchor: Step) -> Softmax | None:
    if anchor.name == SOFTMAX:
        softmax = Softmax(anchor.source, anchor.result, (anchor,))
        if not _is_last_axis(anchor):
            return replace(softmax, obstacle="the softmax is not over the keys")
        return _without_sink_column(_unshifted(softmax) or softmax)
    if quotient := _quotient(anchor):
        # Where eager overflows, the kernel would not.
        unguarded = replace(quotient, obstacle="its `exp` can overflow: the row's maximum is not subtracted first")
        return _without_sink_column(_unshifted(quotient) or unguarded)
    return None


def gate_after(softmax: Softmax, mixed: Value) -> Gate | None:
    """`mixed` is the product of the weights and the values."""
    steps: list[Step] = []
    widened = _sole_use(mixed, steps)
    if len(widened.users) != 1 or (product := widened.users[0]).name != "mul" or len(product.inputs) != 2:
        return None
    factor = _origin(product.inputs[product.source is widened], steps)
    if product.result.shape != mixed.shape or factor.shape != (*softmax.scores.shape[:-1], 1):
        return None
    sigmoid = _without_column(factor, steps).step
    if sigmoid.name != "sigmoid" or not _is_difference(difference := _origin(sigmoid.source, steps).step):
        return None
    total = _without_column(_origin(difference.source, steps), steps).step
    if total.name != "logsumexp" or not _is_last_axis(total) or difference.result.shape != difference.source.shape:
        return None
    if _origin(total.source, steps) is not softmax.scores or mixed.shape[:-1] != factor.shape[:-1]:
        return None
    steps += [product, sigmoid, difference, total]
    return Gate(product.result, tuple(steps), difference["other"], difference.result.rank == factor.rank)


def _quotient(division: Step) -> Softmax | None:
    """exp(scores) / exp(scores).sum(-1, keepdim=True)"""
    if division.name != "div" or len(division.inputs) != 2 or division.arguments.get("rounding_mode"):
        return None
    steps = [division]
    powers, total = _origin(division.source, steps), _row_reduction(division["other"], ("sum",), steps)
    if powers.step.name != "exp" or not total or _origin(total.source, steps) is not powers:
        return None
    return Softmax(powers.step.source, division.result, (*steps, powers.step))


def _unshifted(softmax: Softmax) -> Softmax | None:
    """`softmax` from the scores as they were before each row's maximum was subtracted."""
    steps: list[Step] = []
    shift: list[Step] = []
    if not _is_difference(difference := _origin(softmax.scores, steps).step):
        return None
    scores = _origin(difference.source, steps)
    maximum = _row_reduction(difference["other"], ("amax", "max"), shift, (*_CASTS, "detach"))
    if not maximum or _origin(maximum.source, shift, (*_CASTS, "detach")) is not scores:
        return None
    own_shift = tuple(step for step in shift if step not in steps)
    return replace(softmax, scores=scores, steps=(*softmax.steps, difference, *steps, *own_shift), shift=own_shift)


def _without_sink_column(softmax: Softmax) -> Softmax:
    """`softmax` from before any casts; and without a column that is joined to its scores and cut from its weights."""
    steps = list(softmax.steps)
    joined = _origin(softmax.scores, steps).step
    plain = replace(softmax, scores=_origin(softmax.scores, []), steps=tuple(steps))
    users = _sole_use(softmax.weights, steps).users
    if joined.name != "cat" or len(joined.inputs) != 2 or len(users) != 1 or (cut := users[0]).name != "slice":
        return plain
    if not (_is_last_axis(cut) and cut["step"] == 1 and isinstance(cut["start"], int | None)):
        return plain
    scores, sinks = joined.inputs[::-1] if cut["start"] == 1 else joined.inputs
    is_column = sinks.shape == (*scores.shape[:-1], 1) and sinks.dtype in SCORE_DTYPES and _is_last_axis(joined)
    if not is_column or cut["start"] not in (None, 0, 1) or cut.result.shape != scores.shape:
        return plain
    return replace(softmax, scores=scores, weights=cut.result, steps=(*steps, joined, cut), sinks=sinks)


def _row_reduction(
    value: Value, names: tuple[str, ...], steps: list[Step], through: tuple[str, ...] = _CASTS
) -> Step | None:
    """The step that makes `value`, a column, by reducing the last axis of a tensor with the same rows."""
    reduced = _origin(_without_column(_origin(value, steps, through), steps), steps, through)
    step = reduced.step
    if step.name not in names or reduced is not step.result or not _is_last_axis(step):
        return None
    steps.append(step)
    return step if value.shape == (*step.source.shape[:-1], 1) and reduced.dtype in SCORE_DTYPES else None


def _is_last_axis(step: Step) -> bool:
    axes, last = step.arguments.get("dim"), step.source.rank - 1
    return (list(axes) if isinstance(axes, list | tuple) else [axes]) in ([-1], [last])


def _is_difference(step: Step) -> bool:
    return step.name == "sub" and len(step.inputs) == 2 and isinstance(step["alpha"], int) and step["alpha"] == 1


def _keeps_values(step: Step, names: tuple[str, ...] = _CASTS) -> bool:
    if step.name not in names:
        return False
    before, after = step.source, step.result
    return {before.dtype, after.dtype} <= set(SCORE_DTYPES) and before.example.device == after.example.device


def _origin(value: Value, steps: list[Step], through: tuple[str, ...] = _CASTS) -> Value:
    """`value` before any casts and copies, which are added to `steps`."""
    while _keeps_values(value.step, through):
        steps.append(value.step)
        value = value.step.source
    return value


def _sole_use(value: Value, steps: list[Step]) -> Value:
    """`value` after any casts and copies that alone use it, which are added to `steps`."""
    while len(value.users) == 1 and _keeps_values(value.users[0]):
        steps.append(value.users[0])
        value = value.users[0].result
    return value


def _without_column(value: Value, steps: list[Step]) -> Value:
    """`value` before it got a last axis of size 1, by a step that is added to `steps`."""
    if value.step.name != "unsqueeze" or value.shape != (*value.step.source.shape, 1):
        return value
    steps.append(value.step)
    return value.step.source
