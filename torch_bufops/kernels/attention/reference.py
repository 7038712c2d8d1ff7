"""Run a variant with PyTorch's own operators. This defines what the kernels must compute."""

import math
from functools import partial

import torch

from ...epilogue.evaluate import evaluate
from .dropout import reference_factors
from .listing import listed_positions
from .problem import Operands
from .variant import Variant

Tensor = torch.Tensor


def window_mask(queries: int, keys: int, left: int | None, right: int | None, device: torch.device) -> Tensor:
    distance = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None]
    return (distance >= (-queries if left is None else -left)) & (distance <= (keys if right is None else right))


def softmax(scores: Tensor, zero_empty_rows: bool, sinks: Tensor | None = None) -> Tensor:
    """With `sinks`, their weights are one more column."""
    if sinks is not None:
        scores = torch.cat([scores, sinks.to(scores.dtype).expand(*scores.shape[:-1], 1)], -1)
    if not zero_empty_rows:
        return scores.softmax(-1)
    empty = (scores == -math.inf).all(-1, keepdim=True)
    return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)


def reference(variant: Variant, tensors: Operands[Tensor]) -> list[Tensor]:
    """In float32: the result, or the gradients. Autograd is of no use here, below an operator's dispatch."""
    q, group = tensors.q.float(), tensors.q.shape[1] // tensors.k.shape[1]
    k, v = (each.float().repeat_interleave(group, 1) for each in (tensors.k, tensors.v))
    products = q @ k.mT
    ranges = (torch.arange(size, device=q.device) for size in products.shape)
    batch, head, query, key = torch.meshgrid(*ranges, indexing="ij")
    run = partial(evaluate, inputs=tensors.inputs, indices=(batch * q.shape[1] + head, query, key))
    scores = run(variant.score, [products])[0] * variant.scale
    kept = inside = window_mask(q.shape[2], k.shape[2], variant.left, variant.right, q.device)
    if variant.mask_program:
        masked = run(variant.mask_program, [products])[0] != -math.inf
        in_partial, in_full = (
            listed_positions(tensors.lists[at], tensors.lists[at + 1], variant.block_size, products.shape)
            for at in (0, 2)
        )
        kept = inside = (in_partial & masked) | in_full
    for mask in tensors.mask[:1]:
        if mask.dtype == torch.bool:
            scores, kept = torch.where(mask, scores, variant.fill), inside & mask
        else:
            scores = scores + mask
    scores = torch.where(inside, scores, -math.inf).expand_as(products)
    weights, sink_weights = softmax(scores, True, *tensors.sinks[:1]).tensor_split([k.shape[2]], -1)
    if not variant.zero_empty_rows:
        weights = weights.masked_fill((scores == -math.inf).all(-1, keepdim=True), math.nan)
    factors = reference_factors(tensors.seeds[0], q.shape[2], k.shape[2], variant.dropout) if tensors.seeds else 1
    if not tensors.gradients:
        return [(weights * factors) @ v]
    of_result = tensors.gradients[0].float()
    of_weights = (of_result @ v.mT) * factors
    deltas = (weights * of_weights).sum(-1, keepdim=True) - sum(tensors.of_totals)
    of_scores = weights * (of_weights - deltas)
    program, factor = variant.derivative
    of_products = torch.where(kept, run(program, [products, of_scores])[0], 0) * factor
    of_bias = [
        torch.where(kept, run(variant.bias_derivative, [products, of_scores])[0], 0) * variant.scale
        for _ in tensors.of_bias
    ]
    repeated = (of_products.mT @ q, (weights * factors).mT @ of_result)
    of_sinks = [-sink_weights * deltas] if tensors.sinks else []
    return [of_products @ k, *(each.unflatten(1, (-1, group)).sum(2) for each in repeated), *of_sinks, *of_bias]
