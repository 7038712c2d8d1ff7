"""A recipe says what one attention call computes, whatever the sizes and strides of its tensors."""

import math
from dataclasses import dataclass
from functools import lru_cache

import torch

from ...epilogue.builder import Builder, Value
from ...epilogue.spec import Spec
from ...epilogue.text import parse, to_text
from .programs import factored

MAX_HEAD_SIZE = 256
MAX_BOUNDED_SCALE = 1024.0
# Adding this much hides a key unless the scores themselves are about to overflow float32. The lowest float16,
# -65504, does not qualify: scores are kept in float32 and can outweigh it.
HIDING_BIAS = -1e38


@dataclass(frozen=True)
class Recipe:
    """softmax(mask(scale * score(q @ k.mT, inputs))) @ v, over the keys from `left` before a query to `right` after.

    Where a call has sinks, each row's joins its softmax as it is, without scale or mask.
    """

    score: Spec
    scale: float = 1.0  # positive, and 1 under a mask that holds finite values
    left: int | None = None
    right: int | None = None
    fill: float = -math.inf  # the score where a boolean mask is false
    zero_empty_rows: bool = True  # or else a row whose keys all score -inf gives NaN, even beside a sink
    exact_deltas: bool = False  # backward passes over the keys once more, to match a peer that computes in float32
    dropout: float = 0.0  # the probability that a weight is dropped, in a call that has seeds

    @classmethod
    def of(
        cls,
        build: Builder,
        score: Value,
        dtype: torch.dtype,
        window: tuple[int | None, int | None] = (None, None),
        mask_dtype: torch.dtype | None = None,
        fill: float = -math.inf,
        zero_empty_rows: bool = True,
    ) -> "Recipe":
        """Where it is safe, a last constant factor moves out of the program and into the exponent, where it is free."""
        whole = build.finish("attention", dtype, [(torch.float32, "bmn", [score])])
        inner, scale = factored(whole, keep_factor=False)
        limit = MAX_BOUNDED_SCALE if inner.program[inner.stored[0]].op == "tanh" else 1
        if not 2.0**-64 <= scale <= limit or mask_dtype not in (None, torch.bool) or fill != -math.inf:
            inner, scale = factored(whole, keep_factor=True)
        return cls(inner, scale, *window, fill, zero_empty_rows)

    @property
    def plain(self) -> bool:
        return len(self.score.program) == 1

    @property
    def has_window(self) -> bool:
        return (self.left, self.right) != (None, None)

    def summary_rule(self, mask_dtype: torch.dtype) -> tuple[bool, bool] | None:
        """Whether a huge finite bias hides a key, and whether empty rows need all keys; None if nothing hides."""
        # A finite bias hides a key only beside a visible one, which a window or an input could take away.
        finite_hides = not self.has_window and not self.score.inputs
        if mask_dtype != torch.bool:
            return finite_hides, finite_hides or not self.zero_empty_rows
        if self.fill == -math.inf:
            return False, not self.zero_empty_rows
        return (True, True) if finite_hides and self.fill <= HIDING_BIAS else None

    def __str__(self) -> str:
        flags = f"{self.zero_empty_rows:d}{self.exact_deltas:d}"
        return f"{self.scale!r} {self.left} {self.right} {self.fill!r} {flags} {self.dropout!r} {to_text(self.score)}"


@lru_cache(maxsize=4096)
def parse_recipe(text: str) -> Recipe:
    scale, *window, fill, flags, dropout, score = text.split(" ", 6)
    left, right = (None if side == "None" else int(side) for side in window)
    zero_empty_rows, exact_deltas = (flag == "1" for flag in flags)
    return Recipe(parse(score), float(scale), left, right, float(fill), zero_empty_rows, exact_deltas, float(dropout))
