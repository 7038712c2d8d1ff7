"""The callable that a compiled graph holds for one spec, or for those of siblings."""

import itertools
from functools import cache, lru_cache

import torch

from ..epilogue.spec import Spec
from ..epilogue.text import parse
from . import siblings
from .launch import new_route
from .native import operators
from .plan import Plan
from .problem import Problem
from .tuning import Policy, choose
from .views import View

Geometry = tuple[tuple[torch.dtype, torch.Size, tuple[int, ...], int, torch.device], ...]


class Kernel:
    """Call it with the spec's tensors, outputs included. Any sizes, strides and alignment are right."""

    def __init__(self, spec: Spec, policy: Policy) -> None:
        self.spec, self.policy = spec, policy
        self._route = new_route()
        self._launch_known = operators._launch_known.default
        self._plan_for = lru_cache(maxsize=1024)(self._plan)

    def __call__(self, *tensors: torch.Tensor) -> None:
        if not self._launch_known(self._route, tensors):
            self._plan_for(_geometry(tensors)).run(self._route, tensors)

    def _plan(self, geometry: Geometry) -> Plan:
        problem = _problem(self.spec, geometry)
        return choose(problem, self.policy).plan(problem) if problem.views[-1].span else Plan()


kernel_for = cache(Kernel)


class Siblings:
    """Call it with each spec's tensors in turn."""

    def __init__(self, specs: tuple[Spec, ...], policy: Policy) -> None:
        self.specs, self.policy = specs, policy
        ends = itertools.accumulate(spec.operand_count + len(spec.outputs) for spec in specs)
        self._parts = list(itertools.starmap(slice, itertools.pairwise((0, *ends))))
        self._route = new_route()
        self._launch_known = operators._launch_known.default
        self._plan_for = lru_cache(maxsize=1024)(self._plan)
        self._apart = [kernel_for(spec, policy) for spec in specs]

    def __call__(self, *tensors: torch.Tensor) -> None:
        if self._launch_known(self._route, tensors):
            return
        if plan := self._plan_for(_geometry(tensors)):
            plan.run(self._route, tensors)
        else:
            for alone, part in zip(self._apart, self._parts, strict=True):
                alone(*tensors[part])

    def _plan(self, geometry: Geometry) -> Plan | None:
        problems = tuple(_problem(spec, geometry[part]) for spec, part in zip(self.specs, self._parts, strict=True))
        tiling = siblings.choose_tiling(problems, self.policy)
        return siblings.joint_plan(problems, tiling) if tiling else None


@cache
def kernel(text: str, dynamic: str, forced: bool, timed: bool) -> Kernel | Siblings:
    """Inductor's generated code calls this once for each text, a spec to a line, with the fields of a Policy."""
    specs, policy = specs_in(text), Policy(dynamic, forced, timed)
    return Siblings(specs, policy) if len(specs) > 1 else kernel_for(specs[0], policy)


@cache
def specs_in(text: str) -> tuple[Spec, ...]:
    return tuple(map(parse, text.split("\n")))


def _geometry(tensors: tuple[torch.Tensor, ...]) -> Geometry:
    return tuple((each.dtype, each.shape, each.stride(), each.data_ptr() % 16, each.device) for each in tensors)


def _problem(spec: Spec, geometry: Geometry) -> Problem:
    if len(devices := {device for *_, device in geometry}) > 1:
        raise ValueError(f"bufops: the tensors of one kernel are on {sorted(map(str, devices))}")
    views = tuple(
        View(source, dtype, tuple(shape), strides, misalignment)
        for source, (dtype, shape, strides, misalignment, _) in enumerate(geometry)
    )
    return Problem(spec, views, devices.pop())
