"""The spellings of dropout between the softmax and the second product."""

from dataclasses import dataclass

from ....epilogue.builder import Unsupported
from ...dynamo import Step
from .found import number


@dataclass(frozen=True)
class Dropout:
    probability: float
    steps: tuple[Step, ...]  # the last meets the weights; any others draw the mask


def dropout_at(step: Step) -> Dropout | None:
    if step.name == "native_dropout":
        return Dropout(0.0 if step["train"] is False else number(step["p"]), (step,))
    # In place, it is weights.mul_(empty_like(weights).bernoulli_(1 - p).div_(1 - p)).
    if step.name != "mul" or len(step.inputs) != 2 or (division := step["other"].step).name != "div":
        return None
    draw = division.source.step
    if draw.name != "bernoulli" or len(division.inputs) != 1 or division.arguments.get("rounding_mode"):
        return None
    if len(draw.inputs) != 1 or draw["generator"] is not None or draw.result.shape != step.result.shape:
        raise Unsupported("its dropout has a generator of its own, or is not alike and independent for all weights")
    kept, blank = number(draw.arguments.get("p")), draw.source.step
    if kept != number(division["other"]) or blank.name != "empty_like":
        return None
    return Dropout(1 - kept, (blank, draw, division, step))
