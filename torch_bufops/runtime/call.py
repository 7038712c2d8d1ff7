"""The callable that a compiled graph holds for one spec."""

from functools import cache, lru_cache

import torch

from ..epilogue.spec import Spec
from ..epilogue.text import parse
from .launch import new_route
from .native import operators
from .plan import Plan
from .problem import Problem
from .tuning import Policy, choose
from .views import View


class Kernel:
    """Call it with the spec's tensors, outputs included. Any sizes, strides and alignment are right."""

    def __init__(self, spec: Spec, policy: Policy) -> None:
        self.spec, self.policy = spec, policy
        self._route = new_route()
        self._launch_known = operators._launch_known.default
        self._plan_for = lru_cache(maxsize=1024)(self._plan)

    def __call__(self, *tensors: torch.Tensor) -> None:
        if not self._launch_known(self._route, tensors):
            geometry = tuple(
                (each.dtype, each.shape, each.stride(), each.data_ptr() % 16, each.device) for each in tensors
            )
            self._plan_for(geometry).run(self._route, tensors)

    def _plan(self, geometry: tuple[tuple[torch.dtype, torch.Size, tuple[int, ...], int, torch.device], ...]) -> Plan:
        if len(devices := {device for *_, device in geometry}) > 1:
            raise ValueError(f"bufops: the tensors of one kernel are on {sorted(map(str, devices))}")
        views = tuple(
            View(source, dtype, tuple(shape), strides, misalignment)
            for source, (dtype, shape, strides, misalignment, _) in enumerate(geometry)
        )
        problem = Problem(self.spec, views, devices.pop())
        return choose(problem, self.policy).plan(problem) if views[-1].span else Plan()


kernel_for = cache(Kernel)


@cache
def kernel(spec: str, dynamic: str, forced: bool, timed: bool) -> Kernel:
    """Inductor's generated code calls this once for each spec, with the fields of a Policy."""
    return kernel_for(parse(spec), Policy(dynamic, forced, timed))
