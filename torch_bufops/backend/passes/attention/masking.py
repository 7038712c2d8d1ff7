"""Take the masks off the end of a score tree: proven ones become the window, and one other is summarized by blocks."""

import math
from dataclasses import replace
from typing import Any

import torch

from ....kernels.attention.recipe import HIDING_BIAS
from ..masks.elements import Element, SymbolicTensor, boolean, truth
from ..masks.interpreter import Interpreter
from ..masks.logic import Linear, always, any_index, at_least, negate
from ..masks.patterns import ALL_TRUE, Window, find_pattern
from ..masks.program import Program
from .expressions import Side, Step, from_vectors, has_scores, walk
from .found import Found, Mask


class Masking:
    def __init__(self, program: Program) -> None:
        self._program, self._interpreter = program, Interpreter(program)
        self._windows: dict[tuple[Any, ...], Window | None] = {}

    def separated(self, found: Found, lengths: tuple[Linear, Linear]) -> Found:
        """`found`, with its masks out of its scores and what remains made from vectors where it can be."""
        if found.is_call:
            window = found.mask and self._window(found.mask, lengths)
            return replace(found, window=window, mask=None) if window else found
        while split := self._last_mask(found.scores):
            inner, mask = split
            window, values = self._window(mask, lengths), self._values(mask)
            if window and window.left is not None and not always(at_least(lengths[1] + window.left, lengths[0])):
                window = None  # an empty row's NaN reaches every key's gradient, even outside the window
            if window and self._can_drop(found, window, inner, values):
                found = replace(found, window=_overlap(found.window, window))
            elif found.mask is None and (values is not None or from_vectors(self._program, mask.side) is None):
                found = replace(found, mask=mask)
            else:
                break
            found = replace(found, scores=inner)
        return replace(found, scores=self._inlined(found.scores, {}))

    def _can_drop(self, found: Found, window: Window, inner: Step, values: set[float] | None) -> bool:
        if window == ALL_TRUE:
            return True
        if values is not None and values <= {0, -math.inf}:
            return found.mask is None or found.mask.fill in (None, -math.inf)  # a finite fill would undo it
        # A finite value hides a key only beside a visible one, which another mask or a bias could take away.
        is_alone = found.mask is None and found.window == ALL_TRUE and not any(isinstance(x, Side) for x in walk(inner))
        return is_alone and values is not None and all(value == 0 or value <= HIDING_BIAS for value in values)

    def _last_mask(self, scores: Step) -> tuple[Step, Mask] | None:
        if scores.name == "add" and scores.operands[2] == 1:
            for inner, side in (scores.operands[:2], scores.operands[1::-1]):
                if isinstance(side, Side) and side.example.dtype in (torch.bfloat16, torch.float16, torch.float32):
                    return inner, Mask(side)
        if scores.name == "where" and isinstance(side := scores.operands[0], Side) and side.example.dtype == torch.bool:
            for inverted, (inner, other) in enumerate((scores.operands[1:], scores.operands[:0:-1])):
                if has_scores(inner) and (fill := self._number(other)) is not None and fill <= 0:
                    return inner, Mask(side, float(fill), bool(inverted))
        return None

    def _number(self, tree: Any) -> Any:
        if isinstance(tree, Step):
            return tree.operands[0] if tree.name == "constant" else None
        if not isinstance(tree, Side):
            return tree
        (_, value), *others = self._element(tree)
        return value if isinstance(value, float) and not others and not tree.example.requires_grad else None

    def _element(self, side: Side) -> Element:
        tensor = self._interpreter.read(side.node, side.reader)
        return tensor.at(tuple(map(any_index, tensor.shape)))

    def _values(self, mask: Mask) -> set[float] | None:
        """What the mask does to a score, if the graph proves that to be one of a few constants."""
        values: set[Any] = {mask.fill} if mask.fill is not None else {value for _, value in self._element(mask.side)}
        return values if all(isinstance(value, float) for value in values) and mask.fill != 0 else None

    def _window(self, mask: Mask, lengths: tuple[Linear, Linear]) -> Window | None:
        tensor = self._interpreter.read(mask.side.node, mask.side.reader)
        key = (tensor, mask.inverted, lengths)
        if key not in self._windows:
            inverse = SymbolicTensor(tensor.shape, torch.bool, "", lambda _, at: boolean(negate(truth(tensor.at(at)))))
            self._windows[key] = find_pattern(inverse if mask.inverted else tensor, *lengths).window
        return None if mask.side.example.requires_grad else self._windows[key]

    def _inlined(self, tree: Any, done: dict[Any, Any]) -> Any:
        if isinstance(tree, Side):
            number = self._number(tree) if tree.example.dim() == 0 else None
            if number is not None:
                return Step("constant", (number,), tree.example)
            return tree if tree.example.requires_grad else from_vectors(self._program, tree) or tree
        if isinstance(tree, Step) and tree not in done:
            done[tree] = replace(tree, operands=tuple(self._inlined(each, done) for each in tree.operands))
        return done[tree] if isinstance(tree, Step) else tree


def _overlap(one: Window, other: Window) -> Window:
    pairs = ((one.left, other.left), (one.right, other.right))
    return Window(*(min((side for side in pair if side is not None), default=None) for pair in pairs))
