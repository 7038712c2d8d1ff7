"""The template of a counting sort, and the callable that a graph holds."""

from dataclasses import dataclass
from typing import Any

import torch

from ...runtime.dispatch import Dispatcher
from ...runtime.launch import Launch, Pointer, Wide, new_route
from ...runtime.plan import Plan
from ...runtime.template import Policy, Scratch, Template
from ...runtime.views import View, ceil_div, round_up
from .kernel import Keys, Results, bufops_count_keys, bufops_place_keys

MAX_BINS, MAX_KEYS = 1024, 2**30
_THREADS = 128
_MAX_BLOCKS = 256  # each reads the histograms of all


@dataclass(frozen=True)
class Tile:
    """The keys and bins that a block compares at once."""

    bins: int

    @property
    def keys(self) -> int:
        return 32 * _THREADS // self.bins


@dataclass(frozen=True)
class CountingSortTemplate(Template[Tile]):
    """Its tensors are a vector of keys from 0 to below `bins`, and the contiguous `Results`."""

    keys: View
    bins: int
    place: torch.device
    policy: Policy

    @property
    def device(self) -> torch.device:
        return self.place

    @property
    def subject(self) -> str:
        return f"bufops_place_keys of {self.keys.shape[0]} in {self.bins} bins"

    @property
    def key(self) -> object:
        return self.keys, self.bins

    def candidates(self) -> list[Tile]:
        return [Tile(max(_THREADS, 1 << (self.bins - 1).bit_length()))]

    def restore(self, fields: list[Any]) -> Tile:
        return Tile(*fields)

    def plan(self, choice: Tile) -> Plan:
        (count,), (stride,) = self.keys.shape, self.keys.strides
        if count > MAX_KEYS:
            raise ValueError(f"bufops: {count} choices of experts are too many to sort; the most is {MAX_KEYS}")
        run = round_up(max(ceil_div(count, _MAX_BLOCKS), 1), choice.keys)
        grid = (max(ceil_div(count, run), 1), 1, 1)
        keys = Keys(Pointer(self.keys, False), Wide(stride), count, self.bins, run)
        results = Results(*(Pointer(each, False) for each in self._results))
        histograms = View.dense(1 + len(results), torch.int32, (grid[0], choice.bins))
        launches = (
            Launch(bufops_count_keys, grid, (keys, Pointer(histograms, True)), choice),
            Launch(bufops_place_keys, grid, (keys, Pointer(histograms, True), results), choice),
        )
        return Plan(launches, workspace_bytes=histograms.span_bytes)

    def scratch(self) -> Scratch:
        tensors = [view.allocate(self.device) for view in (self.keys, *self._results)]
        self.keys.flat(tensors[0]).random_(self.bins, generator=torch.Generator(self.device).manual_seed(0))
        return Scratch(tensors)

    def agrees(self, choice: Tile) -> bool:
        keys, *results = tensors = self.scratch().tensors
        self.plan(choice).run(new_route(), tensors)
        return all(map(torch.equal, results, reference(keys, self.bins)))

    @property
    def _results(self) -> list[View]:
        kinds = [(torch.int64, self.keys.shape)] * 2 + [(torch.int32, (self.bins,))] * 2
        return [View.dense(source, *kind) for source, kind in enumerate(kinds, 1)]


def reference(keys: torch.Tensor, bins: int) -> Results:
    order, counts = keys.argsort(stable=True), keys.bincount(minlength=bins).int()
    return Results(order, order.argsort(), counts, counts.cumsum(0, dtype=torch.int32))


def _plan(views: tuple[View, ...], device: torch.device) -> Plan:
    """The backend has checked the only candidate, whose code does not depend on the number of keys."""
    template = CountingSortTemplate(views[0], views[-1].shape[0], device, Policy())
    return template.plan(*template.candidates())


sort_by_counting = Dispatcher(_plan)
