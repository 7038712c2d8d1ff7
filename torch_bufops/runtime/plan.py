"""Everything that one call runs, described apart from any tensor's address."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from . import launch
from .launch import Launch

Tensors = Sequence[torch.Tensor]
Stage = Callable[[Tensors], torch.Tensor]


@dataclass(frozen=True)
class Plan:
    """The views in `launches` number the caller's tensors first, then the results of `stages`, then the workspace."""

    launches: tuple[Launch, ...] = ()
    stages: tuple[Stage, ...] = ()  # run first, through ATen; each makes one more tensor
    workspace_bytes: int = 0
    afterwards: tuple[Callable[[Tensors], object], ...] = ()  # run last, on the caller's and the staged tensors

    @property
    def fits(self) -> bool:
        """Whether the kernels, compiled here if need be, stay within registers and shared memory."""
        return all(each.fits for each in self.launches)

    def run(self, route: int, tensors: Tensors) -> None:
        tensors = [*tensors, *(stage(tensors) for stage in self.stages)]
        if self.launches:
            # A later call that finds this route in the launcher skips Python, which only bare launches allow.
            launch.run(~route if self.afterwards else route, self.launches, tensors, self.workspace_bytes)
        for step in self.afterwards:
            step(tensors)
