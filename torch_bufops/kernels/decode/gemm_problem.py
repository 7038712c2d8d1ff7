"""One launch of matmuls for few rows: their specs, what is folded in around them, and the geometry of a call."""

import itertools
import json
import math
from dataclasses import astuple, dataclass, replace
from functools import cached_property

import torch

from ...epilogue.spec import Spec
from ...runtime.views import View
from ..access import Reached
from ..gemm.problem import Problem
from ..hopper import BAND_ROWS
from .norms import Normalization

MAX_ROWS = BAND_ROWS


@dataclass(frozen=True)
class CacheWrite:
    """An output that goes into a cache, at positions that the device holds."""

    output: int  # counted over all specs
    row_axes: tuple[int, ...]  # the cache's axes that the product's rows run along, outermost first
    column_axes: tuple[int, ...]
    position_axis: int
    tokens: int
    consecutive: bool  # only the first token's position is given


@dataclass(frozen=True)
class Folded:
    """What a launch does beyond its specs."""

    early: bool = False  # the weights may be read while the previous kernel runs
    norm: Normalization | None = None  # of the left operand
    writes: tuple[CacheWrite, ...] = ()

    def __str__(self) -> str:
        return json.dumps(astuple(self))

    @classmethod
    def parse(cls, text: str) -> "Folded":
        early, norm, writes = json.loads(text)
        fields = ([tuple(field) if isinstance(field, list) else field for field in write] for write in writes)
        return cls(early, norm and Normalization(*norm), tuple(itertools.starmap(CacheWrite, fields)))


@dataclass(frozen=True)
class Group:
    """Its tensors are each spec's in turn, with caches in the place of outputs; the norm's; each write's positions."""

    specs: tuple[Spec, ...]
    folded: Folded
    views: tuple[View, ...]
    device: torch.device

    @cached_property
    def problems(self) -> list[Problem]:
        """The matmuls as they would run with nothing folded in, each with its own numbering."""
        problems, rest = [], iter(self.views)
        for spec in self.specs:
            own = list(itertools.islice(rest, spec.operand_count + len(spec.outputs)))
            for index, output in enumerate(spec.outputs, spec.operand_count):
                if own[index].source in self.writes:
                    own[index] = View.dense(0, output.dtype, spec.shape_of(output, own[0].shape, own[1].shape[1]))
            views = tuple(replace(view, source=source) for source, view in enumerate(own))
            problems.append(Problem(spec, views, self.device))
        return problems

    @cached_property
    def writes(self) -> dict[int, tuple[CacheWrite, View]]:
        """Each with its positions, by the source of its cache."""
        is_output = [index >= spec.operand_count for spec in self.specs for index in range(_tensor_count(spec))]
        outputs, writes = list(itertools.compress(itertools.count(), is_output)), self.folded.writes
        positions = self.views[len(self.views) - len(writes) :]
        return {outputs[write.output]: (write, view) for write, view in zip(writes, positions, strict=True)}

    @property
    def vectors(self) -> tuple[View, ...]:
        """The norm's gain and bias, as far as there are any."""
        start, norm = sum(map(_tensor_count, self.specs)), self.folded.norm
        return self.views[start : start + norm.vectors] if norm else ()

    @property
    def widens(self) -> bool:
        """Whether some weights are stored in 8 bits, beside rows of 16."""
        return any(each.b[0].dtype.itemsize < each.spec.dtype.itemsize for each in self.problems)

    @property
    def rows(self) -> int:
        return self.views[0].shape[0]

    def destination(self, source: int) -> tuple[Reached, int]:
        """A cache as a tensor whose batch is the position, and the number of neighbouring rows that share a token."""
        (write, _), cache = self.writes[source], self.views[source]
        parts = [("b", cache.shape[write.position_axis], cache.strides[write.position_axis])]
        for letter, axes in (("m", write.row_axes), ("n", write.column_axes)):
            for axis in axes:
                is_token = axis == write.position_axis
                parts.append(
                    (letter, write.tokens, 0) if is_token else (letter, cache.shape[axis], cache.strides[axis])
                )
        inner = itertools.takewhile(lambda axis: axis != write.position_axis, reversed(write.row_axes))
        letters, shape, strides = zip(*parts, strict=True)
        reached = Reached(replace(cache, shape=shape, strides=strides), "".join(letters), stored=True)
        return reached, math.prod(cache.shape[axis] for axis in inner)


def suits(problem: Problem) -> bool:
    """Whether the kernel can run `problem`."""
    is_one_product = type(problem) is Problem and problem.spec.k_segments == 1 and len(problem.a[0].shape) == 2
    return is_one_product and not problem.block_scales and problem.rows <= MAX_ROWS and all(problem.sizes.values())


def _tensor_count(spec: Spec) -> int:
    return spec.operand_count + len(spec.outputs)
