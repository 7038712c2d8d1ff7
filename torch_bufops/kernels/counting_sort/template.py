"""The template of a counting sort, and the callable that a graph holds."""

from dataclasses import dataclass
from typing import Any

import torch

from ...runtime.dispatch import Dispatcher
from ...runtime.launch import Launch, Pointer, new_route
from ...runtime.plan import Plan
from ...runtime.template import Policy, Scratch, Template
from ...runtime.views import View, ceil_div
from .kernel import BLOCK_KEYS, Keys, Results, bufops_add_counts, bufops_count_keys, bufops_place_keys

MAX_BINS, MAX_KEYS = 1024, 2**27  # so that 32 bits index the histograms


@dataclass(frozen=True)
class OnlyChoice:
    """One set of kernels serves any number of keys and of bins."""


@dataclass(frozen=True)
class CountingSortTemplate(Template[OnlyChoice]):
    """Its tensors are a vector of keys from 0 to below `bins`, and the `Results`. All are contiguous."""

    keys: View
    bins: int
    device: torch.device
    policy: Policy

    @property
    def subject(self) -> str:
        return f"bufops_place_keys of {self.keys.shape[0]} in {self.bins} bins"

    @property
    def key(self) -> object:
        return self.keys, self.bins

    def candidates(self) -> list[OnlyChoice]:
        return [OnlyChoice()]

    def restore(self, fields: list[Any]) -> OnlyChoice:
        return OnlyChoice()

    def plan(self, choice: OnlyChoice) -> Plan:
        (count,) = self.keys.shape
        if count > MAX_KEYS:
            raise ValueError(f"bufops: {count} choices of experts are too many to sort; the most is {MAX_KEYS}")
        blocks, bin_blocks = max(ceil_div(count, BLOCK_KEYS), 1), ceil_div(self.bins, BLOCK_KEYS)
        results = Results(*(Pointer(each, False) for each in self._results))
        histograms = View.dense(1 + len(results), torch.int32, (self.bins, blocks))
        arguments = Keys(Pointer(self.keys, False), count, self.bins, blocks, Pointer(histograms, False)), results
        launches = (
            Launch(bufops_count_keys, (blocks, bin_blocks, 1), arguments, choice),
            Launch(bufops_add_counts, (self.bins, 1, 1), arguments, choice),
            Launch(bufops_place_keys, (max(blocks, bin_blocks), 1, 1), arguments, choice),
        )
        return Plan(launches, workspace_bytes=histograms.span_bytes)

    def scratch(self) -> Scratch:
        tensors = [view.allocate(self.device) for view in (self.keys, *self._results)]
        self.keys.flat(tensors[0]).random_(self.bins, generator=torch.Generator(self.device).manual_seed(0))
        return Scratch(tensors)

    def agrees(self, choice: OnlyChoice) -> bool:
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
    """The backend has checked the only candidate."""
    template = CountingSortTemplate(views[0], views[-1].shape[0], device, Policy())
    return template.plan(*template.candidates())


sort_by_counting = Dispatcher(_plan)
