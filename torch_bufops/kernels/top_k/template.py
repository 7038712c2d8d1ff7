"""The template of a top-k, and the callable that a graph holds."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ...runtime.dispatch import Dispatcher
from ...runtime.launch import Launch, Pointer, Wide, new_route
from ...runtime.plan import Plan, Tensors
from ...runtime.template import Baseline, Policy, Scratch, Template
from ...runtime.timing import Call
from ...runtime.views import View, ceil_div
from .kernel import Scores, bufops_top_k

MAX_COLUMNS, MAX_K = 1024, 16
DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Tile:
    """What a block of four warps takes."""

    columns: int

    @property
    def lanes(self) -> int:
        """That share a row. A whole warp finds its largest integer in one instruction."""
        return min(self.columns, 32)

    @property
    def rows(self) -> int:
        return 4 * 32 // self.lanes


@dataclass(frozen=True)
class TopKTemplate(Template[Tile]):
    """Its tensors are a matrix of scores, and the contiguous values and indices."""

    scores: View
    k: int
    device: torch.device
    policy: Policy

    @property
    def subject(self) -> str:
        return f"bufops_top_k of {self.k} at {self.scores.shape}"

    @property
    def key(self) -> object:
        return self.scores, self.k

    def candidates(self) -> list[Tile]:
        return [Tile(max(MAX_K, 1 << (self.scores.shape[1] - 1).bit_length()))]

    def restore(self, fields: list[Any]) -> Tile:
        return Tile(*fields)

    def plan(self, choice: Tile) -> Plan:
        (rows, columns), strides = self.scores.shape, map(Wide, self.scores.strides)
        scores = Scores(Pointer(self.scores, False), Wide(rows), columns, *strides)
        arguments = scores, *(Pointer(each, False) for each in self._results), self.k
        return Plan((Launch(bufops_top_k, (ceil_div(rows, choice.rows), 1, 1), arguments, choice),) if rows else ())

    def scratch(self) -> Scratch:
        tensors = [view.allocate(self.device) for view in (self.scores, *self._results)]
        self.scores.flat(tensors[0]).normal_(generator=torch.Generator(self.device).manual_seed(0))
        return Scratch(tensors)

    def agrees(self, choice: Tile) -> bool:
        scores, values, indices = tensors = self.scratch().tensors
        self.plan(choice).run(new_route(), tensors)
        wanted = scores.float().sort(dim=1, descending=True, stable=True)
        return torch.equal(values.float(), wanted.values[:, : self.k]) and torch.equal(
            indices, wanted.indices[:, : self.k]
        )

    @property
    def baseline(self) -> Baseline:
        return Baseline((), self._pytorchs)

    def _pytorchs(self, sets: Sequence[Tensors]) -> list[Call]:
        return [partial(torch.topk, tensors[0], self.k) for tensors in sets]

    @property
    def _results(self) -> tuple[View, View]:
        shape = self.scores.shape[0], self.k
        return View.dense(1, self.scores.dtype, shape), View.dense(2, torch.int64, shape)


def _plan(views: tuple[View, ...], device: torch.device) -> Plan:
    """The backend has checked and timed the only candidate, whose code does not depend on the number of rows."""
    template = TopKTemplate(views[0], views[1].shape[1], device, Policy())
    return template.plan(*template.candidates())


find_top_k = Dispatcher(_plan)
