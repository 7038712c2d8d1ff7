"""Try our kernels for one site while it compiles, and time them against PyTorch's."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ....kernels.attention.call import template_for
from ....kernels.attention.dropout import draw_seeds
from ....kernels.attention.problem import Operands, Problem
from ....kernels.attention.summarize import allocate_summary
from ....kernels.attention.variant import Variant, parse_variant
from ....ops.attention_fused import backward_operands, forward_operands, with_bias_gradient
from ....runtime import tuning
from ....toolchain.sizes import as_meta
from ....toolchain.torch_private import real_tensors
from ...workers import compile_in_workers

Tensor = torch.Tensor


@dataclass(frozen=True)
class Contest:
    """The tensors are examples, of which only the geometry counts."""

    variant: Variant
    attending: list[Tensor]  # q, k and v
    mask: Tensor | None
    sinks: Tensor | None
    inputs: list[Tensor]
    heads_inner: bool
    differentiated: bool
    learned: int | None  # the input that needs a gradient

    def tilings(self, timed: bool) -> list[Any]:
        """Of forward, and of backward if there is one. Raises NoKernel if one is wrong, or fits no GPU."""
        return choose_tilings(self._problems(), timed)

    def times(self) -> list[float] | None:
        """Microseconds of our kernels and of `scaled_dot_product_attention`, with backward if there is one."""
        templates = [template_for(problem, tuning.Policy(), against_sdpa=True) for problem in self._problems()]
        times = list(map(tuning.time_against_baseline, templates))
        return list(map(sum, zip(*filter(None, times), strict=True))) if all(times) else None

    def _problems(self) -> list[Problem]:
        with real_tensors(self.attending[0].device):
            return [self._problem(backward) for backward in range(1 + self.differentiated)]

    def _problem(self, backward: int) -> Problem:
        q, k, v = map(as_meta, self.attending)
        masks = [] if self.mask is None else [as_meta(self.mask)]
        if masks and self.variant.summary_rule(masks[0].dtype):
            masks.append(allocate_summary(masks[0], q.shape[2], k.shape[2]))
        sinks = None if self.sinks is None else as_meta(self.sinks)
        seeds = draw_seeds(q) if self.variant.dropout else None
        tensors = forward_operands(q, k, v, masks, list(map(as_meta, self.inputs)), self.heads_inner, sinks, seeds)
        variant = str(self.variant)
        if backward:
            tensors = backward_operands(tensors, torch.empty_like(tensors.out), self.heads_inner)
            if self.learned is not None:
                variant, tensors = with_bias_gradient(tensors, variant, self.learned)
        return replace(Problem.of(parse_variant(variant), tensors), device=self.attending[0].device)


def choose_tilings(problems: list[Problem], timed: bool) -> list[Any]:
    templates = [template_for(problem, tuning.Policy(timed=timed)) for problem in problems]
    compile_in_workers(launch for template in templates for launch in tuning.launches_needed(template))
    return [tuning.choose(template) for template in templates]


def problem_like(variant: str, examples: Operands[Tensor]) -> Problem:
    with real_tensors(examples.q.device):
        tensors = examples.refilled(list(map(as_meta, examples.flat())))
        return replace(Problem.of(parse_variant(variant), tensors), device=examples.q.device)
