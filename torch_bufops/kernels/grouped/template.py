"""The template of one grouped GEMM with its epilogue."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from ...epilogue.text import to_text
from ...runtime.plan import Plan
from ...runtime.template import Baseline, Policy, Scratch
from ..gemm.config import Tiling
from ..gemm.cost_model import cycles, for_fp8, shortlist, tilings_for
from ..gemm.template import MAX_CANDIDATES, ProductTemplate, bucket_of
from ..hopper import processors
from . import trial
from .operands import Operands
from .plan import configure, grouped_plan
from .problem import GroupedProblem

WIDE_TILING = Tiling(128, 256, 64, pingpong=False)  # whose steps leave a gathering loader twice the time
SQUARE_FP8_TILING = Tiling(128, 128, 128, pingpong=False, itemsize=1)  # a gate's gradient spills in ping-pong tiles
SLOW_LOADER = (
    1.2  # how much longer the other tilings take with one: 1.04 for ragged rows, and up to 1.35 for a ragged K
)
WIDE_ENOUGH_TO_COPY = 8192  # at 1536 columns a copy was 10% slower, and at 5760 as fast


@dataclass(frozen=True)
class Choice:
    tiling: Tiling
    gathers: bool  # whether the loader gathers; otherwise a gathered operand is copied first

    def __str__(self) -> str:
        return f"{self.tiling}, gathering" if self.gathers else str(self.tiling)


@dataclass(frozen=True)
class GroupedTemplate(ProductTemplate[Choice]):
    problem: GroupedProblem
    policy: Policy
    unfused_bytes: int | None = None  # that the epilogue would move as kernels of its own, if the caller has those

    @cached_property
    def key(self) -> object:
        problem, operands = self.problem, Operands(self.problem, gathers=True)
        routes = [type(each).__name__ for each in operands.a + operands.b], len(operands.stages), operands.b_transposed
        accesses = [each.access for each in (*problem.inputs, *problem.outputs)]
        return to_text(problem.spec.generic()), bucket_of(problem, self.policy), routes, accesses

    def candidates(self) -> list[Choice]:
        """Where rows are gathered for very many columns, one copy can cost less than the slower loader."""
        gathering, copying = self._ranked(gathers=True), self._ranked(gathers=False)
        if not gathering:
            return shortlist(copying, MAX_CANDIDATES)
        problem = self.problem
        readers = problem.columns * problem.spec.n_segments if 0 in problem.tables else problem.rows
        return [choice for _, choice in (*gathering[:2], *copying[: readers >= WIDE_ENOUGH_TO_COPY])]

    def fallbacks(self) -> Iterable[Choice]:
        return [choice for gathers in (True, False) for _, choice in self._ranked(gathers)]

    def restore(self, fields: list[Any]) -> Choice:
        tiling, gathers = fields
        return Choice(Tiling(*tiling), gathers)

    def plan(self, choice: Choice) -> Plan:
        config = configure(self.problem, choice.tiling, choice.gathers)
        assert config is not None, "only tilings that fit are offered"
        return grouped_plan(self.problem, config)

    def scratch(self) -> Scratch:
        return trial.scratch(self.problem)

    def agrees(self, choice: Choice) -> bool:
        return trial.agrees(self.problem, self.plan(choice))

    @property
    def baseline(self) -> Baseline | None:
        if self.unfused_bytes is None:
            return None
        return Baseline(self.unfused_bytes, partial(trial.unfused_calls, self.problem, self.unfused_bytes))

    def _ranked(self, gathers: bool) -> list[tuple[float, Choice]]:
        """The tilings whose loader gathers, or those whose loader does not, with their cycles, fastest first."""
        problem, estimates = self.problem, []
        spec, wide = problem.spec, for_fp8(WIDE_TILING) if problem.spec.fp8 else WIDE_TILING
        more = [wide, SQUARE_FP8_TILING] if spec.fp8 else [wide]
        for tiling in dict.fromkeys((*tilings_for(spec.span, bool(self.policy.dynamic), spec.fp8), *more)):
            if (config := configure(problem, tiling, gathers)) and config.gathers == gathers:
                estimate = cycles(problem.typical(tiling), config, processors(self.device), 1)
                estimate *= SLOW_LOADER if gathers and tiling != wide else 1
                estimates.append((estimate, Choice(tiling, gathers)))
        return sorted(estimates, key=lambda estimate: estimate[0])
