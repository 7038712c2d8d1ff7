"""Try attention plans out on scratch tensors. The user's tensors and random state are never touched."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from ...kernels.attention.config import Tiling
from ..launch import new_route
from ..plan import Plan
from ..views import View
from .plan import plan_for
from .problem import Operands, Problem
from .recipe import Recipe
from .reference import reference
from .summary import summarize

CHECKED_LENGTH = 640  # several laps of every ring
TOLERANCE = 0.02  # of the error's norm in a row, against the largest row's


def scratch(problem: Problem) -> Operands[torch.Tensor]:
    """Random tensors of the problem's geometry. A boolean mask hides the last keys, as padding does."""
    generator = torch.Generator(problem.device).manual_seed(0)
    tensors = problem.views.refilled([_random(view, problem.device, generator) for view in problem.views.flat()])
    if tensors.mask and (mask := tensors.mask[0]).dtype == torch.bool:
        distinct = mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
        distinct[..., : distinct.shape[-1] * 7 // 8 + 1] = True
    return _summarized(problem.recipe, tensors)


def runner(plan: Plan, tensors: Operands[torch.Tensor]) -> Callable[[], None]:
    return partial(plan.run, new_route(), tensors.flat())


def agrees(problem: Problem, tilings: Sequence[Tiling], forward_tilings: Sequence[Tiling] = ()) -> bool:
    """Whether these kernels compute the recipe, on a problem cut down to where a plain reference is cheap.

    Backward starts from what a forward pass with `forward_tilings` leaves.
    """
    tensors = scratch(_cut_down(problem))
    for operands, chosen in ((tensors._replace(gradients=()), forward_tilings), (tensors, tilings)):
        if chosen:
            runner(plan_for(Problem.of(problem.recipe, operands), chosen), operands)()
    return all(map(_close, tensors.gradients[1:] or [tensors.out], reference(problem.recipe, tensors)))


def _cut_down(problem: Problem) -> Problem:
    """Lengths keep their remainders and strides their alignment, so the same compiled kernels serve."""
    views = problem.views
    queries, keys = (min(size, CHECKED_LENGTH + size % 128) for size in (problem.queries, problem.keys))
    key_heads = min(views.k.shape[1], 2)

    def cut(view: View, *limits: int) -> View:
        shape = tuple(map(min, view.shape, (2, *limits)))
        strides, span = list(view.strides), 1
        for axis in sorted(range(4), key=view.strides.__getitem__):
            if strides[axis] > span:
                strides[axis] = span + (strides[axis] - span) % 16
            span += (shape[axis] - 1) * strides[axis]
        return replace(view, shape=shape, strides=tuple(strides))

    heads = key_heads * problem.group
    like_q, like_k, like_scores = (heads, queries, 256), (key_heads, keys, 256), (heads, queries, keys)
    limits = [like_q, like_k, like_k, like_q, like_q, *[like_q, like_q, like_k, like_k][: len(views.gradients)]]
    limits += [like_scores] * (len(views.mask) + len(views.inputs))
    small = views.refilled([cut(view, *limit) for view, limit in zip(views.flat(), limits, strict=True)])
    statistics = View.dense(views.statistics.source, torch.float32, (*small.q.shape[:2], 2, queries))
    return replace(problem, views=small._replace(statistics=statistics))


def _summarized(recipe: Recipe, tensors: Operands[torch.Tensor]) -> Operands[torch.Tensor]:
    rule = recipe.summary_rule(tensors.mask[0].dtype) if len(tensors.mask) == 2 else None
    if rule is None:
        return tensors
    mask = tensors.mask[0]
    return tensors._replace(mask=(mask, summarize(mask, tensors.q.shape[2], tensors.k.shape[2], *rule)))


def _random(view: View, device: torch.device, generator: torch.Generator) -> torch.Tensor:
    tensor = view.allocate(device)
    flat = tensor.as_strided((view.span,), (1,))
    if view.dtype.is_floating_point:
        flat.normal_(generator=generator)
    else:
        flat.random_(0, 2, generator=generator).add_(view.dtype != torch.bool)
    return tensor


def _close(got: torch.Tensor, wanted: torch.Tensor) -> bool:
    """Random inputs may leave the score function's domain, so only rows that are finite in the reference count."""
    finite = wanted.isfinite().all(-1)
    errors, norms = ((each.norm(dim=-1).where(finite, 0)) for each in (got.float() - wanted, wanted))
    return bool(errors.max() <= TOLERANCE * (norms.max() + 1))
