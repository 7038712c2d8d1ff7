"""Run attention on tensors of any sizes, strides and alignment."""

from functools import cache, lru_cache

import torch

from ..launch import new_route
from ..native import operators
from ..plan import Plan
from ..views import ALIGNED_COLUMNS, View, round_up
from .plan import plan_for
from .problem import Operands, Problem
from .recipe import parse_recipe
from .tuning import choose

Tensor = torch.Tensor


def attend(recipe: str, tensors: Operands[Tensor]) -> None:
    """Fill the result and its statistics or, if `tensors` has gradients, those of q, k and v."""
    timed = not torch.are_deterministic_algorithms_enabled()
    route = _route(recipe, timed, len(tensors.gradients), len(tensors.mask))
    if operators._launch_known.default(route, tensors.flat()):
        return
    results = _results(tensors)
    if not (tensors.out.numel() and tensors.k.shape[2]):
        for result in (*results, *[tensors.statistics] * (not tensors.gradients)):
            result.zero_()
        return
    q, k, v, out, *gradients = map(addressable, (tensors.q, tensors.k, tensors.v, tensors.out, *tensors.gradients))
    staged = tensors._replace(q=q, k=k, v=v, out=out, gradients=tuple(gradients))
    _plan(Problem.of(parse_recipe(recipe), staged), timed).run(route, staged.flat())
    for result, written in zip(results, _results(staged), strict=True):
        if written is not result:
            result.copy_(written[..., : result.shape[-1]])


def addressable(tensor: Tensor) -> Tensor:
    """`tensor` itself where TMA can move it, or else a copy with its rows padded by zeros."""
    size = tensor.shape[-1]
    if size and size % ALIGNED_COLUMNS == 0 and View.of(0, tensor).for_tma():
        return tensor
    padded_shape = (*tensor.shape[:-1], round_up(max(size, 1), ALIGNED_COLUMNS))
    padded = tensor.new_empty(padded_shape) if padded_shape[-1] == size else tensor.new_zeros(padded_shape)
    padded[..., :size] = tensor
    return padded


def _results(tensors: Operands[Tensor]) -> tuple[Tensor, ...]:
    return tensors.gradients[1:] or (tensors.out,)


@cache
def _route(*arguments: object) -> int:
    return new_route()


@lru_cache(maxsize=1024)
def _plan(problem: Problem, timed: bool) -> Plan:
    return plan_for(problem, choose(problem, timed))
