"""Take the masks off the end of the scores: proven ones become the window, and one other is summarized by blocks."""

import math
from dataclasses import replace
from typing import Any

import torch

from ....epilogue.calls import COPIES
from ....kernels.attention.variant import HIDING_BIAS
from ...dynamo import Value
from ..masks.interpreter import sizes_of
from ..masks.logic import always, at_least
from ..masks.patterns import ALL_TRUE, Prover, Window
from .found import Found, Mask, Side, number
from .scores import constant_in, element_of, from_vectors
from .softmaxes import RESHAPES


def without_masks(found: Found, prover: Prover, q: Value, k: Value) -> Found:
    """`found`, with its masks out of its steps."""

    def window_of(mask: Mask) -> Window | None:
        return None if mask.side.value.requires_grad else prover.pattern(mask.side.value, q, k, mask.inverted).window

    if found.is_call and found.mask and _is_learned(found, found.mask):
        return replace(found, addend=found.mask.side, mask=None)
    if found.is_call:
        window = found.mask and window_of(found.mask)
        return replace(found, window=window, mask=None) if window else found
    while split := _last_mask(found, prover):
        inner, mask = split
        if _is_learned(found, mask):
            break
        window, values = window_of(mask), _values(mask, prover)
        if window and window.left is not None and not always(at_least(sizes_of(k)[2] + window.left, sizes_of(q)[2])):
            window = None  # an empty row's NaN reaches every key's gradient, even outside the window
        if window and _can_drop(inner, window, values):
            found = replace(inner, window=_overlap(found.window, window))
        elif found.mask is None and (values is not None or from_vectors(found.rewrite, mask.side.value) is None):
            found = replace(inner, mask=mask)
        else:
            break
    return found


def _is_learned(found: Found, mask: Mask) -> bool:
    """Backward finds a gradient for an input of the score program, and none for the mask."""
    return mask.side.value.requires_grad and found.result.requires_grad


def _last_mask(found: Found, prover: Prover) -> tuple[Found, Mask] | None:
    """The mask that the scores met last, and the attention without it."""
    steps, scores = list(found.steps), found.scores
    while steps and steps[-1].name in (*RESHAPES, *COPIES, "_to_copy"):
        steps.pop()
    if not steps:
        addend = found.addend if found.addend_scale == 1 else None
        return (replace(found, addend=None, steps=()), Mask(addend)) if addend else None
    last = steps.pop()
    sides = [Side(each, last.result.rank == 3) for each in last.inputs if each not in scores]
    if len(last.inputs) - len(sides) != 1 or not sides:
        return None
    inner, side = replace(found, steps=tuple(steps)), sides[0]
    if last.name == "add" and number(last["alpha"]) == 1:
        return (inner, Mask(side)) if side.value.dtype in (torch.bfloat16, torch.float16, torch.float32) else None
    if last.name in ("where", "masked_fill") and side.value is last.arguments.get(
        "condition", last.arguments.get("mask")
    ):
        chosen, otherwise = (last["self"], last["other"]) if last.name == "where" else (last["value"], last["self"])
        inverted = otherwise in scores
        fill = constant_in(prover, chosen if inverted else otherwise)
        return (inner, Mask(side, float(fill), inverted)) if fill is not None and fill <= 0 else None
    return None


def _can_drop(inner: Found, window: Window, values: set[float] | None) -> bool:
    if window == ALL_TRUE:
        return True
    if values is not None and values <= {0, -math.inf}:
        return inner.mask is None or inner.mask.fill in (None, -math.inf)  # a finite fill would undo it
    # A finite value hides a key only beside a visible one, which another mask or a bias could take away.
    is_alone = inner.mask is None and inner.window == ALL_TRUE and not inner.sides
    return is_alone and values is not None and all(value == 0 or value <= HIDING_BIAS for value in values)


def _values(mask: Mask, prover: Prover) -> set[float] | None:
    """What the mask does to a score, if the graph proves that to be one of a few constants."""
    values: set[Any] = (
        {mask.fill} if mask.fill is not None else {each for _, each in element_of(prover, mask.side.value)}
    )
    return values if all(isinstance(value, float) for value in values) and mask.fill != 0 else None


def _overlap(one: Window, other: Window) -> Window:
    pairs = ((one.left, other.left), (one.right, other.right))
    return Window(*(min((side for side in pair if side is not None), default=None) for pair in pairs))
