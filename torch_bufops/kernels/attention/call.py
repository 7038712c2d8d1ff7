"""Run attention on tensors of any sizes, strides and alignment."""

from functools import lru_cache, partial

import torch

from ...runtime import tuning
from ...runtime.dispatch import Dispatcher
from ...runtime.plan import Plan, Tensors
from ...runtime.template import Policy
from ...runtime.views import View
from ..decode.attention_template import attention_template
from .problem import Operands, Problem
from .recipe import parse_recipe


def attend(recipe: str, tensors: Operands[torch.Tensor]) -> None:
    """Fill the result and its statistics or, if `tensors` has gradients, those of q, k and v."""
    timed = not torch.are_deterministic_algorithms_enabled()
    _dispatcher(recipe, timed, len(tensors.gradients), len(tensors.mask))(*tensors.flat())


@lru_cache(maxsize=4096)
def _dispatcher(recipe: str, timed: bool, gradients: int, masks: int) -> Dispatcher:
    def plan(views: tuple[View, ...], device: torch.device) -> Plan:
        q, k, v, out, statistics = views[:5]
        sides = views[5 + gradients :]
        operands = Operands(q, k, v, out, statistics, views[5 : 5 + gradients], sides[:masks], sides[masks:])
        if not (out.span and k.shape[2]):
            results = operands.results() if gradients else (out, statistics)
            return Plan(afterwards=tuple(partial(_zero, view) for view in results))
        template = attention_template(Problem(parse_recipe(recipe), operands, device), Policy(timed=timed))
        return template.plan(tuning.choose(template))

    return Dispatcher(plan)


def _zero(view: View, tensors: Tensors) -> None:
    tensors[view.source].zero_()
