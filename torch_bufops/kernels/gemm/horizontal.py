"""Horizontal fusion: matmuls that read the same left operand, such as Q, K and V, as one launch.

Apart, each would start up, leave part of its last wave idle, and end on an epilogue that nothing hides.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from ...runtime.launch import Launch, new_route, with_views
from ...runtime.plan import Plan, Tensors
from ...runtime.template import Baseline, Policy, Scratch, Template
from ...runtime.views import View, ceil_div
from ...toolchain.drift import SPILLS_SOONER
from ..hopper import processors
from . import trial
from .config import Config, Tiling
from .cost_model import cycles, shortlist, tilings_for
from .plan import Operands, configure, fused_plan, schedule_for
from .problem import Problem, tensor_ranges
from .source import joint_module, joint_name
from .template import GemmTemplate, tuned_plan

MAX_CANDIDATES = 2


@dataclass(frozen=True)
class Joint:
    """With no tiling, each matmul has its own launch."""

    tiling: Tiling | None
    shares_code: bool = True  # among matmuls of one kind, whose arguments then take registers

    def __str__(self) -> str:
        return str(self.tiling or "separate launches")


APART = Joint(None)


@dataclass(frozen=True)
class HorizontalTemplate(Template[Joint]):
    """Its tensors are those of each member in turn."""

    members: tuple[GemmTemplate, ...]
    policy: Policy

    @property
    def problems(self) -> list[Problem]:
        return [member.problem for member in self.members]

    @property
    def device(self) -> torch.device:
        return self.members[0].device

    @property
    def name(self) -> str:
        return joint_name([each.spec for each in self.problems])

    @property
    def subject(self) -> str:
        return f"{self.name} at {[each.sizes for each in self.problems]}"

    @property
    def key(self) -> object:
        return [member.key for member in self.members]

    def candidates(self) -> list[Joint]:
        problems, estimates = self.problems, []
        if any(0 in each.sizes.values() or Operands(each).stages for each in problems):
            return []  # TMA must be able to read each operand as it lies
        span = max(each.spec.span for each in problems)
        for tiling in tilings_for(span, bool(self.policy.dynamic), problems[0].spec.fp8):
            if configs := _configs(problems, tiling):
                slowest = max(map(partial(cycles, slices=1), problems, configs, _shares(problems, configs)))
                estimates.append((slowest, Joint(tiling)))
        return shortlist(sorted(estimates, key=lambda estimate: estimate[0]), MAX_CANDIDATES)

    def fallbacks(self) -> list[Joint]:
        return [replace(each, shares_code=False) for each in self.candidates()] if SPILLS_SOONER else []

    def alternatives(self) -> list[Joint]:
        """At sizes that change, nothing at compile time has timed the launch against separate ones."""
        return [APART] if self.policy.dynamic and not self.policy.forced else []

    def restore(self, fields: list[Any]) -> Joint:
        return Joint(fields[0] and Tiling(*fields[0]), fields[1])

    def plan(self, choice: Joint) -> Plan:
        if choice.tiling:
            return joint_plan(self.problems, choice.tiling, choice.shares_code)
        parts = zip(self.members, tensor_ranges(self.problems), strict=True)
        return Plan(afterwards=tuple(_Alone(replace(member, unfused_bytes=None), own) for member, own in parts))

    def scratch(self) -> Scratch:
        return trial.scratch(self.problems, self.members[0].stays_cached)

    def agrees(self, choice: Joint) -> bool:
        return trial.agrees(self.problems, self.plan(choice))

    @property
    def baseline(self) -> Baseline | None:
        sizes = [member.unfused_bytes for member in self.members if member.unfused_bytes is not None]
        return Baseline(sizes, partial(trial.unfused_calls, self.problems, sizes)) if sizes else None


class _Alone:
    """Runs one member on its own tensors. It is tuned at the first call, so that planning compiles nothing."""

    def __init__(self, member: GemmTemplate, own: slice) -> None:
        self._plan, self._own, self._route = cache(partial(tuned_plan, member)), own, new_route()

    def __call__(self, tensors: Tensors) -> None:
        self._plan().run(self._route, tensors[self._own])


@dataclass(frozen=True)
class Configs:
    each: tuple[Config, ...]


def joint_plan(problems: Sequence[Problem], tiling: Tiling, shares_code: bool) -> Plan:
    """Each problem gets a share of the grid. With `shares_code`, those of one spec and configuration run one copy."""
    ranges, configs = tensor_ranges(problems), _configs(problems, tiling)
    kinds: dict[Any, list[tuple[Launch, int]]] = {}
    for problem, config, own, blocks in zip(problems, configs, ranges, _shares(problems, configs), strict=True):
        (alone,) = fused_plan(problem, config).launches
        moved = with_views(
            alone, partial(_renumbered, start=own.start, own=len(problem.views), workspace=ranges[-1].stop)
        )
        kinds.setdefault((problem.spec, alone.specialization if shares_code else own.start), []).append((moved, blocks))
    members, first_block = [], 0
    for kind in kinds.values():
        alike = []
        for launch, blocks in kind:
            (arguments,) = launch.arguments
            alike.append(arguments._replace(schedule=arguments.schedule._replace(share=(first_block, blocks))))
            first_block += blocks
        members.append(tuple(alike))
    module = joint_module(tuple(spec for spec, _ in kinds), joint_name([each.spec for each in problems]))
    constants = Configs(tuple(kind[0][0].config for kind in kinds.values()))
    spill_limit = sum(config.spill_limit for config in constants.each)
    return Plan((Launch(module.kernel, (first_block, 1, 1), (tuple(members),), constants, spill_limit=spill_limit),))


def _configs(problems: Sequence[Problem], tiling: Tiling) -> list[Config]:
    """Empty unless the tiling suits all."""
    configs = [config for problem in problems if (config := configure(problem, tiling))]
    return configs if len(configs) == len(problems) else []


def _shares(problems: Sequence[Problem], configs: Sequence[Config]) -> list[int]:
    """Each one's blocks, so that all finish in the fewest waves."""
    tiles = [schedule_for(*pair).units for pair in zip(problems, configs, strict=True)]
    blocks = max(processors(problems[0].device), len(problems))
    plans = ([ceil_div(count, waves) for count in tiles] for waves in itertools.count(ceil_div(sum(tiles), blocks)))
    return next(shares for shares in plans if sum(shares) <= blocks)


def _renumbered(view: View, start: int, own: int, workspace: int) -> View:
    return replace(view, source=start + view.source if view.source < own else workspace)
