"""A variant says what one attention call computes, whatever the sizes and strides of its tensors."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch

from ...epilogue.builder import Builder, Value
from ...epilogue.spec import Instruction, Spec
from ...epilogue.text import parse, to_text
from .programs import derivative, factored

MAX_HEAD_SIZE = 256
MAX_BOUNDED_SCALE = 1024.0
# Adding this much hides a key unless the scores themselves are about to overflow float32. The lowest float16,
# -65504, does not qualify: scores are kept in float32 and can outweigh it.
HIDING_BIAS = -1e38


@dataclass(frozen=True)
class Variant:
    """softmax(mask(scale * score(q @ k.mT, inputs))) @ v, over the keys from `left` before a query to `right` after.

    Where a call has sinks, each row's joins its softmax as it is, without scale or mask.

    A program's three indices are batch * heads + head, the query and the key. All programs take the same inputs.
    """

    score: Spec
    scale: float = 1.0  # positive, and 1 under a mask that holds finite values
    left: int | None = None
    right: int | None = None
    fill: float = -math.inf  # the score where a boolean mask is false
    zero_empty_rows: bool = True  # or else a row whose keys all score -inf gives NaN, even beside a sink
    exact_deltas: bool = False  # backward passes over the keys once more, to match a peer that computes in float32
    dropout: float = 0.0  # the probability that a weight is dropped, in a call that has seeds
    block_size: tuple[int, int] = (0, 0)  # the queries and keys of an entry, in a call that has block lists
    mask_program: Spec | None = None  # from a score to itself or -inf, in the blocks that are listed as partial
    gradient: Spec | None = None  # from the products and the scores' gradient to the products', if not `derivative`'s
    learned: int | None = None  # the input whose gradient backward finds, in a call without block lists
    saves_memory: bool = False  # backward holds no float32 sums of the queries' gradients, and so takes seven products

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
    ) -> "Variant":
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

    @cached_property
    def derivative(self) -> tuple[Spec, float]:
        """A program from the products and the scores' gradient, and the factor that makes it the products' gradient."""
        if self.gradient:
            return factored(self.gradient, keep_factor=False)
        program, factor = derivative(self.score)
        return program, factor * self.scale

    @cached_property
    def bias_derivative(self) -> Spec:
        """A program from the products and the scores' gradient to the learned input's, short of the factor `scale`."""
        return derivative(self.score, self.learned)[0]

    @cached_property
    def tables(self) -> frozenset[int]:
        """The inputs that are looked up."""
        return frozenset(step.table for step in self._steps if step.table is not None)

    @cached_property
    def reads_positions(self) -> bool:
        return bool(self.tables) or any(step.op == "index" for step in self._steps)

    @property
    def _steps(self) -> list[Instruction]:
        return [step for each in (self.score, self.mask_program, self.gradient) if each for step in each.program]

    def generic_programs(self, backward: bool) -> tuple[tuple[Spec, ...], tuple[float, ...]]:
        """The score program, for backward its derivative, and any third; and their last inputs, the numbers."""
        third = self.bias_derivative if backward and self.learned is not None else self.mask_program
        programs = list(filter(None, (self.score, self.derivative[0] if backward else None, third)))
        numbers = tuple(dict.fromkeys(number for each in programs for number in each.numbers))
        return tuple(each.generic(numbers) for each in programs), numbers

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
        flags = f"{self.zero_empty_rows:d}{self.exact_deltas:d}{self.saves_memory:d}"
        numbers = self.scale, self.left, self.right, self.fill, flags, self.dropout, *self.block_size, self.learned
        programs = (to_text(each) if each else "" for each in (self.score, self.mask_program, self.gradient))
        return f"{' '.join(map(str, numbers))} {'|'.join(programs)}"


@lru_cache(maxsize=4096)
def parse_variant(text: str) -> Variant:
    scale, *window, fill, flags, dropout, queries, keys, learned, programs = text.split(" ", 9)
    left, right, bias = (None if each == "None" else int(each) for each in (*window, learned))
    zero_empty_rows, exact_deltas, saves_memory = (flag == "1" for flag in flags)
    score, *others = programs.split("|")
    mask_program, gradient = (parse(each) if each else None for each in others)
    numbers = float(scale), left, right, float(fill), zero_empty_rows, exact_deltas, float(dropout)
    return Variant(parse(score), *numbers, (int(queries), int(keys)), mask_program, gradient, bias, saves_memory)
