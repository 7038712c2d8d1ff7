"""Try our kernels for one site while it compiles, and time them against PyTorch's."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ....kernels.attention.dropout import draw_seeds
from ....kernels.attention.problem import Problem
from ....kernels.attention.recipe import Recipe
from ....kernels.attention.summarize import allocate_summary
from ....kernels.decode.attention_template import attention_template
from ....ops.attention_fused import backward_operands, forward_operands
from ....runtime import tuning
from ....runtime.template import Template
from ....toolchain.sizes import hint_of
from ....toolchain.torch_private import real_tensors
from ...workers import compile_in_workers

Tensor = torch.Tensor


@dataclass(frozen=True)
class Contest:
    """The tensors are examples, of which only the geometry counts."""

    recipe: Recipe
    attending: list[Tensor]  # q, k and v
    mask: Tensor | None
    sinks: Tensor | None
    inputs: list[Tensor]
    heads_inner: bool
    differentiated: bool

    def tilings(self, timed: bool) -> list[Any]:
        """Of forward, and of backward if there is one. Raises NoKernel if one is wrong, or fits no GPU."""
        templates = self._templates(tuning.Policy(timed=timed), against_sdpa=False)
        compile_in_workers(launch for template in templates for launch in tuning.launches_needed(template))
        return [tuning.choose(template) for template in templates]

    def times(self) -> list[float] | None:
        """Microseconds of our kernels and of `scaled_dot_product_attention`, with backward if there is one."""
        times = [tuning.time_against_baseline(each) for each in self._templates(tuning.Policy(), against_sdpa=True)]
        return list(map(sum, zip(*filter(None, times), strict=True))) if all(times) else None

    def _templates(self, policy: tuning.Policy, against_sdpa: bool) -> list[Template[Any]]:
        with real_tensors(self.attending[0].device):
            problems = [self._problem(backward) for backward in range(1 + self.differentiated)]
        return [attention_template(problem, policy, against_sdpa) for problem in problems]

    def _problem(self, backward: int) -> Problem:
        q, k, v = map(_meta, self.attending)
        masks = [] if self.mask is None else [_meta(self.mask)]
        if masks and self.recipe.summary_rule(masks[0].dtype):
            masks.append(allocate_summary(masks[0], q.shape[2], k.shape[2]))
        sinks = None if self.sinks is None else _meta(self.sinks)
        seeds = draw_seeds(q) if self.recipe.dropout else None
        tensors = forward_operands(q, k, v, masks, list(map(_meta, self.inputs)), self.heads_inner, sinks, seeds)
        if backward:
            tensors = backward_operands(tensors, torch.empty_like(tensors.out), self.heads_inner)
        return replace(Problem.of(self.recipe, tensors), device=self.attending[0].device)


def _meta(tensor: Tensor) -> Tensor:
    shape, strides = ([hint_of(number) for number in numbers] for numbers in (tensor.shape, tensor.stride()))
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")
