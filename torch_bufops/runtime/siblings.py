"""Matmuls that read the same left operand, such as Q, K and V, as one launch.

Apart, each would start up, leave part of its last wave idle, and end on an epilogue that nothing hides.
"""

import itertools
import logging
import statistics
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass, replace
from functools import partial
from typing import Any

from ..kernels.config import Config, Tiling
from ..kernels.hopper import processors
from . import cache
from .choices import cycles, power_factor, tilings_for
from .launch import Launch, compile_all, with_views
from .plan import Operands, Plan, configure, fused_plan, schedule_for
from .problem import Problem
from .source import siblings_module, siblings_name
from .trial import Trial, race
from .tuning import CLEAR_LOSS, Policy, choose, key_of
from .views import View, ceil_div

log = logging.getLogger(__name__)

MAX_CONTENDERS = 2
Problems = tuple[Problem, ...]


@dataclass(frozen=True)
class Configs:
    each: tuple[Config, ...]


def joint_plan(problems: Problems, tiling: Tiling) -> Plan:
    """Its tensors are those of each problem in turn."""
    starts = [0, *itertools.accumulate(len(problem.views) for problem in problems)]
    configs = _configs(problems, tiling)
    kinds: dict[Any, list[tuple[Launch, int]]] = {}
    for problem, config, start, blocks in zip(problems, configs, starts, _shares(problems, configs), strict=False):
        (alone,) = fused_plan(problem, config).launches
        moved = with_views(alone, partial(_renumbered, start=start, own=len(problem.views), workspace=starts[-1]))
        kinds.setdefault((problem.spec, alone.variant), []).append((moved, blocks))
    members, first_block = [], 0
    for kind in kinds.values():
        alike = []
        for launch, blocks in kind:
            *tensors, schedule = launch.arguments
            alike.append((*tensors, schedule._replace(share=(first_block, blocks))))
            first_block += blocks
        members.append(tuple(alike))
    module = siblings_module(tuple(spec for spec, _ in kinds), siblings_name([each.spec for each in problems]))
    constants = Configs(tuple(kind[0][0].config for kind in kinds.values()))
    return Plan((Launch(module.kernel, (first_block, 1, 1), (tuple(members),), constants),))


def launches_needed(problems: Problems, policy: Policy) -> list[Launch]:
    """What `choose_tiling` would compile."""
    if not _can_share(problems):
        return []
    known = cache.recall(_key(problems, policy))
    tilings = _contenders(problems, policy) if known is None else [Tiling(*fields) for fields in known]
    return [launch for tiling in tilings for launch in joint_plan(problems, tiling).launches]


def choose_tiling(problems: Problems, policy: Policy) -> Tiling | None:
    """None if they are better off apart."""
    if not _can_share(problems):
        return None
    if problems[0].device.type == "cuda":
        tune = partial(_tune, policy=policy)
        if (chosen := _measured(_key(problems, policy), problems, tune)) is not None:
            return Tiling(*chosen[0]) if chosen else None
    return next(iter(_fitting(problems, replace(policy, timed=False))), None)


def time_against_unfused(
    problems: Problems, tiling: Tiling, policy: Policy, tail_bytes: Sequence[int]
) -> tuple[float, float] | None:
    """Microseconds of the launch and of all the unfused forms, or None where nothing can be timed."""
    if problems[0].device.type != "cuda" or not policy.timed:
        return None

    def measure(trials: list[Trial]) -> list[float]:
        unfused = _in_turn([trial.unfused_runner(size) for trial, size in zip(trials, tail_bytes, strict=True)])
        return list(race({"fused": trials[0].runner(joint_plan(problems, tiling)), "unfused": unfused}).values())

    times = _measured(cache.digest(_key(problems, policy), tail_bytes), problems, measure)
    return times and (times[0] * power_factor(tiling, *problems), times[1])


def _can_share(problems: Problems) -> bool:
    """TMA must be able to read each operand as it lies."""
    return not any(0 in each.sizes.values() or Operands(each).stages for each in problems)


def _measured(key: str, problems: Problems, measure: Callable[[list[Trial]], Any]) -> Any:
    subject = f"{siblings_name([each.spec for each in problems])} at {[each.sizes for each in problems]}"
    return cache.measured(key, problems[0].device, lambda: measure(Trial.for_siblings(problems)), subject)


def _tune(trials: list[Trial], policy: Policy) -> list[tuple[Any, ...]]:
    """The fields of the best tiling, if one is right and beats separate launches."""
    problems = tuple(trial.problem for trial in trials)
    plans = {tiling: joint_plan(problems, tiling) for tiling in _fitting(problems, policy)}
    runners: dict[Tiling | None, Callable[[], None]] = {each: trials[0].runner(plan) for each, plan in plans.items()}
    power = {tiling: power_factor(tiling, *problems) for tiling in runners}
    if plans and policy.dynamic and policy.timed and not policy.forced:
        # No race at compile time has seen these sizes.
        apart = {trial: choose(trial.problem, policy) for trial in trials}
        runners[None] = _in_turn([trial.runner(choice.plan(trial.problem), True) for trial, choice in apart.items()])
        power[None] = statistics.fmean(power_factor(choice.tiling, *problems) for choice in apart.values())
    order = list(runners)
    if len(order) > 1:
        times = race(runners)
        order.sort(key=lambda tiling: times[tiling] * power[tiling])
        log.info("siblings: %s", "; ".join(f"{each or 'apart'} {times[each]:.1f} us" for each in order))
    for tiling in itertools.takewhile(bool, order):
        assert tiling
        if all(trial.agrees(plans[tiling]) for trial in trials):
            return [astuple(tiling)]
        log.warning("refused one launch (%s) for siblings: it differs from the unfused result", tiling)
    return []


def _contenders(problems: Problems, policy: Policy) -> list[Tiling]:
    estimates = {}
    for tiling in tilings_for(max(each.spec.span for each in problems), bool(policy.dynamic)):
        if configs := _configs(problems, tiling):
            estimates[tiling] = max(map(partial(cycles, slices=1), problems, configs, _shares(problems, configs)))
    best = sorted(estimates, key=estimates.__getitem__)
    best = best[: MAX_CONTENDERS if policy.timed and problems[0].device.type == "cuda" else 1]
    return [tiling for tiling in best if estimates[tiling] <= CLEAR_LOSS * estimates[best[0]]]


def _fitting(problems: Problems, policy: Policy) -> list[Tiling]:
    plans = {tiling: joint_plan(problems, tiling) for tiling in _contenders(problems, policy)}
    compile_all(launch for plan in plans.values() for launch in plan.launches)
    return [tiling for tiling, plan in plans.items() if plan.fits]


def _configs(problems: Problems, tiling: Tiling) -> list[Config]:
    """Empty unless the tiling suits all."""
    configs = [config for problem in problems if (config := configure(problem, tiling))]
    return configs if len(configs) == len(problems) else []


def _shares(problems: Problems, configs: Sequence[Config]) -> list[int]:
    """Each one's blocks, so that all finish in the fewest waves."""
    tiles = [schedule_for(*pair).units for pair in zip(problems, configs, strict=True)]
    blocks = max(processors(problems[0].device), len(problems))
    plans = ([ceil_div(count, waves) for count in tiles] for waves in itertools.count(ceil_div(sum(tiles), blocks)))
    return next(shares for shares in plans if sum(shares) <= blocks)


def _renumbered(view: View, start: int, own: int, workspace: int) -> View:
    return replace(view, source=start + view.source if view.source < own else workspace)


def _in_turn(runners: Sequence[Callable[[], None]]) -> Callable[[], None]:
    def run() -> None:
        for runner in runners:
            runner()

    return run


def _key(problems: Problems, policy: Policy) -> str:
    return cache.digest([key_of(problem, policy) for problem in problems])
