"""Run attention on tensors of any sizes, strides and alignment."""

from functools import lru_cache, partial
from typing import Any

import torch

from ...runtime import tuning
from ...runtime.dispatch import Dispatcher
from ...runtime.plan import Plan, Tensors
from ...runtime.template import Policy, Template
from ...runtime.views import View
from ..decode.attention_template import attention_template
from .problem import Operands, Problem
from .template import AttentionTemplate
from .variant import parse_variant


def attend(variant: str, tensors: Operands[torch.Tensor]) -> None:
    """Fill the result and its statistics or, if `tensors` has gradients, those of q, k, v and any sinks."""
    timed = not torch.are_deterministic_algorithms_enabled()
    _dispatcher(variant, timed, tensors.counts())(*tensors.flat())


def template_for(problem: Problem, policy: Policy, against_sdpa: bool = False) -> Template[Any]:
    """The kernel for a few queries knows neither block lists nor positions."""
    is_general = problem.views.lists or problem.variant.reads_positions
    return (AttentionTemplate if is_general else attention_template)(problem, policy, against_sdpa)


@lru_cache(maxsize=4096)
def _dispatcher(variant: str, timed: bool, counts: tuple[int, ...]) -> Dispatcher:
    def plan(views: tuple[View, ...], device: torch.device) -> Plan:
        operands = Operands.from_flat(views, counts)
        if not (operands.out.span and operands.k.shape[2]):
            results = operands.results() if operands.gradients else (operands.out, operands.statistics)
            return Plan(afterwards=tuple(partial(_zero, view) for view in results))
        template = template_for(Problem(parse_variant(variant), operands, device), Policy(timed=timed))
        return template.plan(tuning.choose(template))

    return Dispatcher(plan)


def _zero(view: View, tensors: Tensors) -> None:
    tensors[view.source].zero_()
