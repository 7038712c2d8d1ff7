"""The template of one GEMM with its epilogue."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

import torch

from ...epilogue.text import to_text
from ...runtime import tuning
from ...runtime.plan import Plan
from ...runtime.template import Baseline, Policy, Scratch, Template
from . import trial
from .config import Tiling
from .cost_model import Choice, best_slices, ranked, shortlist
from .plan import Operands, configure, fused_plan, library_plan
from .problem import Problem
from .source import kernel_name

T = TypeVar("T")

MAX_CANDIDATES = 3
LONG_K = 16384
LIBRARY = Choice(None)


class ProductTemplate(Template[T]):
    """A template for one spec."""

    problem: Problem

    @property
    def device(self) -> torch.device:
        return self.problem.device

    @property
    def subject(self) -> str:
        return f"{kernel_name(self.problem.spec)} at {self.problem.sizes}"


@dataclass(frozen=True)
class GemmTemplate(ProductTemplate[Choice]):
    problem: Problem
    policy: Policy
    unfused_bytes: int | None = None  # that the epilogue would move as kernels of its own, if the caller has those
    stays_cached: bool = False  # all the caller's matmuls together fit in L2, so no operand is cold

    @cached_property
    def key(self) -> object:
        problem, operands = self.problem, Operands(self.problem)
        bucket = bucket_of(problem, self.policy)
        sources = [(view.source, len(view.shape)) for view in operands.a + operands.b]
        accesses = [each.access for each in (*problem.inputs, *problem.outputs)]
        text = to_text(problem.spec.generic())
        return text, bucket, operands.a_transposed, operands.b_transposed, sources, accesses

    def candidates(self) -> list[Choice]:
        if 0 in self.problem.depths:
            return [LIBRARY]  # TMA refuses an empty dimension
        return shortlist(self._ranked, MAX_CANDIDATES)

    def fallbacks(self) -> Iterable[Choice]:
        return [choice for _, choice in self._ranked] if all(self.problem.depths) else []

    def alternatives(self) -> list[Choice]:
        """cuBLAS is worth its extra pass at sizes that nobody timed against it, and where a long K dwarfs that pass."""
        problem, policy = self.problem, self.policy
        may_win = not problem.spec.fp8 and all(problem.depths) and (policy.dynamic or problem.sizes["k"] >= LONG_K)
        is_the_baseline = self.unfused_bytes == 0 and not policy.dynamic  # but for a pass over a product in fp32
        return [LIBRARY] if may_win and problem.spec.is_elementwise and not (policy.forced or is_the_baseline) else []

    def restore(self, fields: list[Any]) -> Choice:
        tiling, sliced = fields
        return Choice(tiling and Tiling(*tiling), sliced)

    def plan(self, choice: Choice) -> Plan:
        if choice.tiling is None:
            return library_plan(self.problem)
        config = configure(self.problem, choice.tiling)
        assert config is not None, "only tilings that fit are offered"
        return fused_plan(self.problem, config, best_slices(self.problem, config) if choice.sliced else 1)

    def scratch(self) -> Scratch:
        return trial.scratch([self.problem], self.stays_cached)

    def agrees(self, choice: Choice) -> bool:
        return trial.agrees([self.problem], self.plan(choice))

    @property
    def baseline(self) -> Baseline | None:
        if self.unfused_bytes is None:
            return None
        return Baseline(self.unfused_bytes, partial(trial.unfused_calls, [self.problem], [self.unfused_bytes]))

    @cached_property
    def _ranked(self) -> list[tuple[float, Choice]]:
        return ranked(self.problem, bool(self.policy.dynamic))


def bucket_of(problem: Problem, policy: Policy) -> list[int]:
    """Sizes that change from call to call share a choice up to the next power of two."""
    sizes = problem.sizes.items()
    return [size and (size - 1).bit_length() + 1 if axis in policy.dynamic else size for axis, size in sizes]


def tuned_plan(template: Any) -> Plan:
    """For a template with a `problem`. Nothing runs if the result is empty."""
    return template.plan(tuning.choose(template)) if template.problem.views[-1].span else Plan()
