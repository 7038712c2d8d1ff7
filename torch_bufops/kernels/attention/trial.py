"""Scratch tensors for attention, the check against the reference, and PyTorch's own attention as the baseline.

The user's tensors are never touched. Only the baseline's dropout draws from PyTorch's generator, which Dynamo restores.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from ...runtime.launch import new_route
from ...runtime.plan import Plan, Tensors
from ...runtime.timing import Call
from ...runtime.views import View, ceil_div
from ...toolchain.autograd import plain_gradients
from .config import LIST_BLOCK, Tiling
from .listing import lists_of
from .plan import plan_for
from .problem import Operands, Problem
from .reference import reference, window_mask
from .summarize import summarize
from .variant import Variant

CHECKED_LENGTH = 640  # several laps of every ring
LISTED_REACH = 8  # blocks on each side of the diagonal
TOLERANCE = 0.02  # of the error's norm in a row, against the largest row's


def scratch(problem: Problem, forward_tilings: Sequence[Tiling] = (), filled: float = 1) -> Operands[torch.Tensor]:
    """Random tensors of the problem's geometry. A boolean mask hides the last keys, as padding does.

    It also hides all keys past the share that is `filled`. Backward starts from what a forward pass with
    `forward_tilings` leaves.
    """
    generator = torch.Generator(problem.device).manual_seed(0)
    tensors = problem.views.refilled([_random(view, problem.device, generator) for view in problem.views.flat()])
    if tensors.mask and (mask := tensors.mask[0]).dtype == torch.bool:
        distinct = _distinct(mask)
        distinct[..., : distinct.shape[-1] * 7 // 8 + 1] = True
        distinct[..., math.ceil(distinct.shape[-1] * filled) :] = False
    tensors = _summarized(problem.variant, tensors)
    for each in tensors.of_bias:
        each.zero_()  # blocks that are skipped stay so
    if tensors.lists:
        _fill_lists(problem.variant, tensors)
    if forward_tilings:
        _run(problem.variant, tensors.of_forward(), partial(plan_for, tilings=forward_tilings))
    return tensors


def agrees(problem: Problem, planner: Callable[[Problem], Plan], forward_tilings: Sequence[Tiling] = ()) -> bool:
    """Whether `planner`'s kernels compute the variant, on a problem cut down to where a plain reference is cheap."""
    tensors = scratch(_cut_down(problem), forward_tilings)
    _run(problem.variant, tensors, planner)
    return all(map(_close, tensors.results(), reference(problem.variant, tensors)))


def sdpa_calls(problem: Problem, sets: Sequence[Tensors]) -> list[Call]:
    """PyTorch's forward, or its backward, on whichever backend the current `sdpa_kernel` settings give."""
    variant, operands = problem.variant, [problem.views.refilled(tensors) for tensors in sets]
    is_causal = (variant.left, variant.right) == (None, 0)
    mask = next(iter((*operands[0].mask, *operands[0].inputs)), None)  # the one input of a call is its learned mask
    if variant.has_window and not is_causal:
        mask = window_mask(problem.queries, problem.keys, variant.left, variant.right, problem.device)
    if mask is not None:  # a graph converts a boolean mask once for all its layers, so that is not timed
        mask = (torch.where(mask, 0, -torch.inf) if mask.dtype == torch.bool else mask).to(problem.views.q.dtype)
    sdpa = partial(
        torch.nn.functional.scaled_dot_product_attention,
        attn_mask=mask,
        dropout_p=variant.dropout,
        is_causal=is_causal,
        enable_gqa=problem.group > 1,
    )

    def backward_of(tensors: Operands[torch.Tensor]) -> Call:
        # The hooks keep these tensors out of a checkpoint that the compilation may have started in.
        with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach):
            leaves = [each.detach().requires_grad_() for each in tensors[:3]]
            learned: Any = {"attn_mask": tensors.inputs[0].detach().requires_grad_()} if tensors.inputs else {}
            result = sdpa(*leaves, **learned)
            return partial(plain_gradients, result, [*leaves, *learned.values()], tensors.gradients[0])

    return [backward_of(each) if each.gradients else partial(sdpa, *each[:3]) for each in operands]


def _run(variant: Variant, tensors: Operands[torch.Tensor], planner: Callable[[Problem], Plan]) -> None:
    planner(Problem.of(variant, tensors)).run(new_route(), tensors.flat())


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
    limits += [like_scores] * (len(views.flat()) - len(limits))
    small = views.refilled([cut(view, *limit) for view, limit in zip(views.flat(), limits, strict=True)])
    statistics = View.dense(views.statistics.source, torch.float32, (*small.q.shape[:2], 2, queries))
    of_sinks, of_totals, of_bias = (
        tuple(View.dense(view.source, view.dtype, view.shape) for view in each)
        for each in (small.sinks[1:], small.of_totals, small.of_bias)
    )
    blocks = ceil_div(max(queries, keys), LIST_BLOCK)
    lists = (
        View.dense(view.source, view.dtype, (*view.shape[:2], blocks, blocks if at % 2 else 1))
        for at, view in enumerate(small.lists)
    )
    small = small._replace(sinks=(*small.sinks[:1], *of_sinks), of_totals=of_totals, lists=tuple(lists))
    return replace(problem, views=small._replace(statistics=statistics, of_bias=of_bias))


def _summarized(variant: Variant, tensors: Operands[torch.Tensor]) -> Operands[torch.Tensor]:
    rule = variant.summary_rule(tensors.mask[0].dtype) if len(tensors.mask) == 2 else None
    if rule is None:
        return tensors
    mask = tensors.mask[0]
    return tensors._replace(mask=(mask, summarize(mask, tensors.q.shape[2], tensors.k.shape[2], *rule)))


def _fill_lists(variant: Variant, tensors: Operands[torch.Tensor]) -> None:
    """Partial, full and hidden blocks alternate, in a window that differs by batch and head."""
    blocks = map(ceil_div, (tensors.q.shape[2], tensors.k.shape[2]), variant.block_size)
    ranges = (torch.arange(size, device=tensors.q.device) for size in (*tensors.lists[0].shape[:2], *blocks))
    batch, head, row, column = torch.meshgrid(*ranges, indexing="ij")
    near, kinds = (row - column).abs() <= LISTED_REACH, (row - column + batch + head) % 6
    for target, source in zip(tensors.lists, lists_of(near & (kinds == 0), near & (kinds % 3 != 0)), strict=False):
        common = tuple(slice(min(sizes)) for sizes in zip(_distinct(target).shape, source.shape, strict=True))
        target[common] = source[common]


def _distinct(tensor: torch.Tensor) -> torch.Tensor:
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _random(view: View, device: torch.device, generator: torch.Generator) -> torch.Tensor:
    tensor = view.allocate(device)
    flat = view.flat(tensor)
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
