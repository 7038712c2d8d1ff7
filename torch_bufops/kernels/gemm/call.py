"""The callable that a compiled graph holds for one spec, or for several that share a launch."""

import itertools
from dataclasses import replace
from functools import lru_cache, partial

import torch

from ...epilogue.spec import Spec
from ...epilogue.text import BETWEEN_SPECS, parse
from ...runtime import tuning
from ...runtime.dispatch import Dispatcher
from ...runtime.plan import Plan
from ...runtime.template import Policy
from ...runtime.views import View
from ..grouped.problem import GroupedProblem
from ..grouped.template import GroupedTemplate
from ..indexed.template import IndexedTemplate
from .horizontal import APART, HorizontalTemplate
from .problem import Problem
from .template import GemmTemplate, tuned_plan


@lru_cache(maxsize=4096)
def kernel_for(spec: Spec, policy: Policy) -> Dispatcher:
    """Call it with the spec's tensors, outputs included. Any sizes, strides and alignment are right."""
    return Dispatcher(lambda views, device: tuned_plan(template_for(problem_for(spec, views, device), policy)))


def problem_for(spec: Spec, views: tuple[View, ...], device: torch.device) -> Problem:
    return (GroupedProblem if spec.ragged else Problem)(spec, views, device)


def template_for(
    problem: Problem, policy: Policy, unfused_bytes: int | None = None, stays_cached: bool = False
) -> GemmTemplate | GroupedTemplate | IndexedTemplate:
    if isinstance(problem, GroupedProblem) and problem.spec.ragged == "i":
        return IndexedTemplate(problem, policy)
    if isinstance(problem, GroupedProblem):
        return GroupedTemplate(problem, policy, unfused_bytes)
    return GemmTemplate(problem, policy, unfused_bytes, stays_cached)


@lru_cache(maxsize=4096)
def kernel(text: str, dynamic: str, forced: bool, timed: bool) -> Dispatcher:
    """Inductor's generated code calls this once for each text, of one spec or several, with the fields of a Policy.

    Call the result with each spec's tensors in turn.
    """
    specs, policy = specs_in(text), Policy(dynamic, forced, timed)
    return Dispatcher(partial(_plan_together, specs, policy)) if len(specs) > 1 else kernel_for(specs[0], policy)


@lru_cache(maxsize=4096)
def specs_in(text: str) -> tuple[Spec, ...]:
    return tuple(map(parse, text.split(BETWEEN_SPECS)))


def _plan_together(specs: tuple[Spec, ...], policy: Policy, views: tuple[View, ...], device: torch.device) -> Plan:
    members, rest = [], iter(views)
    for spec in specs:
        own = itertools.islice(rest, spec.operand_count + len(spec.outputs))
        renumbered = tuple(replace(view, source=source) for source, view in enumerate(own))
        members.append(GemmTemplate(Problem(spec, renumbered, device), policy))
    template = HorizontalTemplate(tuple(members), policy)
    try:
        return template.plan(tuning.choose(template))
    except tuning.NoKernel:
        return template.plan(APART)
