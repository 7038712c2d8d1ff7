"""A variant together with the geometry of one call."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

import torch

from ...epilogue.spec import Spec
from ...runtime.launch import Pointer, Wide
from ...runtime.views import ALIGNED_COLUMNS, View, round_up
from ..access import Access, Passed, Reached
from ..hopper import BAND_ROWS
from .config import Config, Tiling
from .dropout import threshold_and_factor
from .listing import LIST_TENSORS, Listing
from .variant import Variant

LENGTH_LIMIT = 2**30 - 2**10  # a position plus a window's reach must fit 32 bits
FEW_KEYS = 64  # up to this many, the rounding of the result can show in the gradients
NARROW_REACH = 96  # the keys that 64 queries reach together, as under a window of 33
ROW_TERMS = 3  # that backward keeps for each query: the exponent's offset, the delta, and the largest score
_TABLE = Access(0, False, False, False, False, gathered=True)

T = TypeVar("T")


class Operands(NamedTuple, Generic[T]):
    """The tensors of a call, or their views. Those that attend have four dimensions."""

    q: T
    k: T
    v: T
    out: T
    statistics: T  # [batch, head, 2, query]: the largest score and the total weight
    gradients: tuple[T, ...]  # of out, q, k and v; none in forward
    mask: tuple[T, ...]  # nothing, a mask, or a mask and its summary
    inputs: tuple[T, ...]
    sinks: tuple[T, ...] = ()  # nothing, or one score for each row; then in backward each row's gradient of it
    seeds: tuple[T, ...] = ()  # nothing, or one for each head's dropout
    lists: tuple[T, ...] = ()  # nothing, or block lists by queries; then in backward those by keys
    of_totals: tuple[T, ...] = ()  # nothing, or in backward the gradient of each row's log-sum-exp, with one column
    of_bias: tuple[T, ...] = ()  # nothing, or in backward each score's gradient of the learned input. It is dense.

    @staticmethod
    def from_flat(items: Sequence[Any], counts: Sequence[int]) -> "Operands[Any]":
        rest = iter(items[5:])
        return Operands._make([*items[:5], *(tuple(next(rest) for _ in range(count)) for count in counts)])

    def counts(self) -> tuple[int, ...]:
        """Of the tensors in each field that is a tuple."""
        return tuple(map(len, self[5:]))

    def flat(self) -> list[T]:
        return [*self[:5], *itertools.chain(*self[5:])]

    def results(self) -> tuple[T, ...]:
        """The gradients of q, k, v, any sinks and any bias, or in forward the result."""
        return (*self.gradients[1:], *self.sinks[1:], *self.of_bias) or (self.out,)

    def of_forward(self) -> "Operands[T]":
        return self._replace(
            gradients=(), sinks=self.sinks[:1], lists=self.lists[:LIST_TENSORS], of_totals=(), of_bias=()
        )

    def refilled(self, items: Sequence[Any]) -> "Operands[Any]":
        """The same structure, around another flat list."""
        return self.from_flat(items, self.counts())


@dataclass(frozen=True)
class Problem:
    variant: Variant
    views: Operands[View]
    device: torch.device

    def __post_init__(self) -> None:
        if max(self.queries, self.keys, math.prod(self.views.q.shape[:3]) // 64) > LENGTH_LIMIT:
            raise ValueError(f"bufops.attention: {self.queries} queries and {self.keys} keys are too many")

    @classmethod
    def of(cls, variant: Variant, tensors: Operands[torch.Tensor]) -> "Problem":
        views = [View.of(source, tensor) for source, tensor in enumerate(tensors.flat())]
        return cls(variant, tensors.refilled(views), tensors.q.device)

    def padded(self) -> tuple["Problem", list[tuple[View, View]]]:
        """The problem as TMA can move it, and each tensor that needs a copy with padded rows for that, with the copy.

        The copies are numbered after the caller's tensors.
        """
        views = self.views.flat()
        copies: list[tuple[View, View]] = []
        for view in (*self.views[:4], *self.views.gradients):
            *outer, size = view.shape
            if not (size and size % ALIGNED_COLUMNS == 0 and view.for_tma()):
                shape = (*outer, round_up(max(size, 1), ALIGNED_COLUMNS))
                views[view.source] = View.dense(len(views) + len(copies), view.dtype, shape)
                copies.append((view, views[view.source]))
        return replace(self, views=self.views.refilled(views)), copies

    def forward(self) -> "Problem":
        """The forward pass that a backward pass follows."""
        views = self.views.of_forward()
        renumbered = [replace(view, source=source) for source, view in enumerate(views.flat())]
        return replace(self, views=views.refilled(renumbered))

    @property
    def programs(self) -> tuple[Spec, ...]:
        return self.variant.generic_programs(bool(self.views.gradients))[0]

    @property
    def numbers(self) -> list[Passed]:
        return list(map(Passed, self.variant.generic_programs(bool(self.views.gradients))[1]))

    @property
    def queries(self) -> int:
        return self.views.q.shape[2]

    @property
    def keys(self) -> int:
        return self.views.k.shape[2]

    @property
    def group(self) -> int:
        return self.views.q.shape[1] // self.views.k.shape[1]

    @property
    def window(self) -> tuple[int, ...]:
        """How many keys a query sees before its own position, and after."""
        sides = ((self.variant.left, self.queries), (self.variant.right, self.keys))
        return tuple(size if side is None else min(side, size) for side, size in sides)

    @property
    def workspace(self) -> int:
        """Its number, which follows those of the caller's tensors and of any padded copies."""
        views = self.views.flat()
        return max(len(views), *(view.source + 1 for view in views))

    @property
    def terms(self) -> View:
        """The start of backward's workspace, with rows that are padded to whole bands."""
        shape = (*self.views.q.shape[:2], ROW_TERMS, round_up(self.queries, BAND_ROWS) * bool(self.views.gradients))
        return View.dense(self.workspace, torch.float32, shape)

    def query_sums(self, tiling: Tiling) -> View:
        """They follow the terms, and are empty unless `tiling` adds them up."""
        shape = sums_shape(self.views.q.shape, self.views.v.shape) if tiling.adds_queries else (0,)
        return replace(View.dense(self.workspace, torch.float32, shape), offset=self.terms.span)

    def listing(self, config: Config) -> Listing:
        """Each launch's lists take the place of the last one's."""
        given = self.views.lists[config.by_keys * LIST_TENSORS :][:LIST_TENSORS]
        way = -1 if config.by_keys else 1
        rows, columns = (self.queries, self.keys)[::way]
        start = self.terms.span + self.query_sums(config.tiling).span
        return Listing(given, self.variant.block_size[::way], rows, columns, self.workspace, start)

    @property
    def value_width(self) -> int:
        return _padded_size(self.views.v.shape[3])

    @property
    def width(self) -> int:
        return max(_padded_size(self.views.q.shape[3]), self.value_width)

    @property
    def passes(self) -> tuple[str, ...]:
        """The gradients that each main launch finds. Those of the widest keys and values do not fit together."""
        if not self.views.gradients:
            return ("",)
        return ("q", "kv") if self.width <= 128 else ("q", "k", "v")

    @property
    def needs_query_pass(self) -> bool:
        """Whether backward has work that only a launch that owns queries does."""
        return bool(self.views.sinks or self.views.of_bias or self._few_keys())

    def config(self, gradients: str, tiling: Tiling) -> Config:
        depth = 192 if 128 < self.views.q.shape[3] <= 192 else self.width
        variant, config = self.variant, Config(tiling, self.width, self.value_width, depth, gradients=gradients)
        inputs = [
            _TABLE if index in variant.tables else self._side(view, config).access
            for index, view in enumerate(self.views.inputs)
        ]
        fill = variant.fill if self.views.mask and self.views.mask[0].dtype == torch.bool else None
        hides_for_certain = not self.views.mask or fill == -math.inf
        last_step = variant.score.program[variant.score.stored[0]].op
        is_bounded = not gradients or (hides_for_certain and last_step in ("acc", "tanh"))
        return replace(
            config,
            inputs=(*inputs, *(Passed.access for _ in self.numbers)),
            mask=self._side(self.views.mask[0], config).access if self.views.mask else None,
            fill=fill,
            summarized=len(self.views.mask) == 2,
            listed=bool(self.views.lists),
            bounded_below=config.by_keys or variant.left is not None,
            zero_empty_rows=variant.zero_empty_rows or bool(gradients),
            sinks=bool(self.views.sinks) and not config.by_keys,
            dropout=bool(self.views.seeds),
            of_bias=self._of_bias().access if self.views.of_bias and gradients == "q" else None,
            plain=not gradients or (variant.plain and fill in (None, -math.inf) and variant.zero_empty_rows),
            # A variant that brings its gradient follows a forward pass that has kept only the log-sum-exp.
            moderate=is_bounded or bool(variant.gradient),
            capped=not is_bounded and bool(variant.gradient),
            few_keys=self._few_keys() if gradients == "q" else 0,
        )

    def _few_keys(self) -> int:
        """0 where no tile can have so few, which spares the kernel the code."""
        variant = self.variant
        if variant.gradient or self.views.lists:
            return 0
        if variant.exact_deltas:
            return LENGTH_LIMIT
        left = 0 if self.queries <= BAND_ROWS else variant.left  # the first band has no keys before it
        is_narrow = left is not None and variant.right is not None and left + BAND_ROWS + variant.right <= NARROW_REACH
        return NARROW_REACH if is_narrow or self.keys <= FEW_KEYS or len(self.views.mask) == 2 else 0

    def sides(self, config: Config) -> tuple[Any, ...]:
        """The kernels' argument: inputs, mask, summary or lists, sinks, dropout, and a bias's gradient."""
        inputs = tuple(
            (Pointer(view, False), view.span - 1) if access.gathered else self._strided(view, config)
            for view, access in zip(self.views.inputs, config.inputs, strict=False)
        )
        inputs += tuple(each.by_pointer() for each in self.numbers)
        mask = self._strided(self.views.mask[0], config) if self.views.mask else ()
        of_bias = (self._of_bias().by_pointer(), self.variant.scale) if config.of_bias else ()
        return inputs, mask, self._summary(config), self.sinks(config), self._dropout(), of_bias

    def _of_bias(self) -> Reached:
        (view,) = self.views.of_bias
        return Reached(View.dense(view.source, view.dtype, (math.prod(view.shape[:2]), *view.shape[2:])), "bmn", True)

    def _dropout(self) -> tuple[Any, ...]:
        if not self.views.seeds:
            return ()
        seeds = self.views.seeds[0]
        return (
            Pointer(seeds, False),
            *map(Wide, broadcast_strides(seeds)[:2]),
            *threshold_and_factor(self.variant.dropout),
        )

    def sinks(self, config: Config) -> tuple[Any, ...]:
        """What `load_sinks` takes; in backward, that and where the gradients go."""
        if not config.sinks:
            return ()
        view, *gradients = self.views.sinks
        sinks = (Pointer(view, False), *map(Wide, broadcast_strides(view)[:3]), 1 / self.variant.scale)
        return (sinks, Pointer(gradients[0], False)) if gradients else sinks

    def _summary(self, config: Config) -> tuple[Any, ...]:
        if config.listed:
            return self.listing(config).lists
        if not config.summarized:
            return ()
        summary = self.views.mask[1]
        first_band = -(-self.queries // 64) if config.by_keys else 0
        batch_stride, head_stride, _, _ = broadcast_strides(summary)
        entries = View(summary.source, summary.dtype, (1,), (1,), offset=first_band * summary.shape[3])
        return Pointer(entries, False), Wide(batch_stride), Wide(head_stride)

    def _strided(self, view: View, config: Config) -> tuple[Any, ...]:
        strides = broadcast_strides(view.transposed() if config.by_keys else view)
        return Pointer(view, self._side(view, config).access.vectorized), *map(Wide, strides)

    def _side(self, view: View, config: Config) -> Reached:
        side = replace(view, shape=(*self.views.q.shape[:3], self.keys), strides=broadcast_strides(view))
        return along_axes(side.transposed() if config.by_keys else side)


def sums_shape(q: Sequence[int], v: Sequence[int]) -> tuple[int, ...]:
    """Of the float32 sums in which five products add up the queries' gradients."""
    return *q[:2], round_up(q[2], BAND_ROWS), _padded_size(max(q[3], v[3]))


def _padded_size(size: int) -> int:
    return max(64, 1 << (size - 1).bit_length())


def broadcast_strides(view: View) -> tuple[int, ...]:
    return tuple(stride * (size > 1) for size, stride in zip(view.shape, view.strides, strict=True))


def along_axes(view: View) -> Reached:
    """A [batch, head, row, column] tensor, without the rows or columns that it only repeats."""
    kept = [0, 1, *(axis for axis in (2, 3) if view.strides[axis])]
    shape, strides = (tuple(numbers[axis] for axis in kept) for numbers in (view.shape, view.strides))
    return Reached(replace(view, shape=shape, strides=strides), "".join("bbmn"[axis] for axis in kept))
