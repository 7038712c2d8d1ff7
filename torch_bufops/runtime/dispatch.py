"""The one way from a call's tensors to running kernels."""

from collections.abc import Callable
from functools import lru_cache

import torch

from ..toolchain.descriptors import TMA_ALIGNMENT
from .launch import new_route
from .native import operators
from .plan import Plan
from .views import View

Planner = Callable[[tuple[View, ...], torch.device], Plan]
Geometry = tuple[tuple[torch.dtype, torch.Size, tuple[int, ...], int, torch.device], ...]


class Dispatcher:
    """Call it with a kernel's tensors, outputs included.

    `planner` is asked once for each geometry of the tensors: their sizes, strides and alignment. After that, a plan
    that has only launches runs from C++.
    """

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._route = new_route()
        self._launch_known = operators._launch_known.default
        self._plan_for = lru_cache(maxsize=1024)(self._plan)

    def __call__(self, *tensors: torch.Tensor) -> None:
        if not self._launch_known(self._route, tensors):
            geometry = tuple(
                (each.dtype, each.shape, each.stride(), each.data_ptr() % TMA_ALIGNMENT, each.device)
                for each in tensors
            )
            self._plan_for(geometry).run(self._route, tensors)

    def _plan(self, geometry: Geometry) -> Plan:
        if len(devices := {device for *_, device in geometry}) > 1:
            raise ValueError(f"bufops: the tensors of one kernel are on {sorted(map(str, devices))}")
        views = tuple(
            View(source, dtype, tuple(shape), strides, misalignment)
            for source, (dtype, shape, strides, misalignment, _) in enumerate(geometry)
        )
        return self._planner(views, devices.pop())
