"""`bufops::attention`: softmax(cap(scale * q @ k.mT) + mask) @ v, over a window of keys."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch.distributed.tensor import Shard
from torch.fx.experimental.symbolic_shapes import guard_or_false

from ..epilogue.builder import Builder
from ..epilogue.spec import MATMUL_DTYPES
from ..kernels.attention.dropout import draw_seeds
from ..kernels.attention.reference import softmax, window_mask
from ..kernels.attention.variant import MAX_HEAD_SIZE, Variant
from ..kernels.hopper import is_hopper
from ..runtime.native import operators
from ..toolchain.autograd import needs_derivative
from . import switches
from .attention_fused import fused_attention, in_order, summarize_mask
from .batching import Batch, batched_attention
from .registration import autocast_all, register
from .sharding import Split, broadcast_axis, choose, on_shards
from .snapshots import snapshot

Tensor = torch.Tensor
Sides = tuple[int | None, int | None]
attention = operators.attention.default
SINKS = 4  # their place among the arguments


@lru_cache(maxsize=1024)
def standard_variant(
    dtype: torch.dtype,
    scale: float,
    softcap: float | None,
    window: Sides,
    mask_dtype: torch.dtype | None,
    dropout: float = 0.0,
) -> tuple[Variant, str]:
    """The variant and its text."""
    build = Builder()
    score = build("mul", build.accumulator(), scale)
    if softcap is not None:
        score = build("mul", build("tanh", build("div", score, softcap)), softcap)
    variant = replace(Variant.of(build, score, dtype, window, mask_dtype), dropout=dropout)
    return variant, str(variant)


def window_sides(is_causal: bool, window: Sequence[int] | None) -> Sides:
    left, right = (None if side < 0 else side for side in window or (-1, -1))
    return left, 0 if is_causal else right


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    sinks: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    window: Sequence[int] | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """Made of differentiable operators, so it serves autograd too."""
    scale = max(int(q.shape[3]), 1) ** -0.5 if scale is None else scale
    sides, heads_inner = window_sides(is_causal, window), guard_or_false(q.stride(1) < q.stride(2))
    mask = None if attn_mask is None else attn_mask[(None,) * (4 - attn_mask.dim())]
    sinks = None if sinks is None else sinks[(*(None,) * (2 - sinks.dim()), ..., None, None)]
    if obstacle := _obstacle(q, v, mask):
        if q.dtype in MATMUL_DTYPES and switches.is_set("strict"):
            raise RuntimeError(f"bufops.attention: BUFOPS_STRICT is set, and {obstacle}")
        result = _through_aten(q, k, v, mask, sinks, scale, softcap, sides, dropout_p)
        return in_order(result, (0, 2, 1, 3) if heads_inner else (0, 1, 2, 3))
    if mask is not None and mask.dtype == torch.bool and needs_derivative(q, k, v, sinks):
        mask = snapshot(mask)  # PyTorch's attention saves a converted copy, so callers may refill theirs
    variant, text = standard_variant(q.dtype, scale, softcap, sides, None if mask is None else mask.dtype, dropout_p)
    rule = None if mask is None else variant.summary_rule(mask.dtype)
    summary = rule and summarize_mask(mask, q.shape[2], k.shape[2], *rule)
    seeds = draw_seeds(q) if dropout_p else None
    return fused_attention(q, k, v, mask, summary, sinks, seeds, [], text, heads_inner)[0]


def _obstacle(q: Tensor, v: Tensor, mask: Tensor | None) -> str | None:
    if not (is_hopper(q.device) or (q.device.type == "cpu" and switches.is_set("simulate"))):
        return "kernels need a Hopper GPU, or BUFOPS_SIMULATE=1 on the CPU"
    if q.dtype not in MATMUL_DTYPES or q.shape[3] > MAX_HEAD_SIZE or v.shape[3] > MAX_HEAD_SIZE:
        return f"kernels need bfloat16 or float16, and head sizes up to {MAX_HEAD_SIZE}"
    if mask is not None and mask.requires_grad and torch.is_grad_enabled():
        return "the kernels find no gradient for attn_mask"
    return None


def _through_aten(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    sinks: Tensor | None,
    scale: float,
    softcap: float | None,
    sides: Sides,
    dropout_p: float,
) -> Tensor:
    k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    fusable = softcap is None and sinks is None and scale > 0
    is_causal = fusable and mask is None and sides == (None, 0)
    if sides != (None, None) and not is_causal:
        visible = window_mask(q.shape[2], k.shape[2], *sides, q.device)
        mask = visible if mask is None else mask.masked_fill(~visible, False if mask.dtype == torch.bool else -math.inf)
    if fusable and (mask is None or mask.dtype in (torch.bool, q.dtype)):
        return torch.nn.functional.scaled_dot_product_attention(
            q, k, v, mask, dropout_p, is_causal=is_causal, scale=scale
        )
    wide = torch.promote_types(q.dtype, torch.float32)
    scores = q.to(wide) @ k.to(wide).mT * scale
    scores = scores if softcap is None else (scores / softcap).tanh() * softcap
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights = softmax(scores, zero_empty_rows=True, sinks=sinks)[..., : k.shape[2]]
    return (torch.nn.functional.dropout(weights, dropout_p) @ v.to(wide)).to(q.dtype)


def _check(q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, sinks: Any = None, **options: Any) -> None:
    numbers = *map(options.get, ("scale", "softcap", "window")), options.get("dropout_p", 0.0)
    operators._check_attention.default(q, k, v, attn_mask, sinks, *numbers)


def _has_dropout(options: dict[str, Any]) -> bool:
    return bool(options.get("dropout_p"))


def _autocast(dtype: torch.dtype, *tensors: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """Sinks keep their type: they meet the scores in float32."""
    return [*autocast_all(dtype, *tensors[:SINKS])[0], *tensors[SINKS:]], options


def _batched(op: Callable[..., Tensor], batch: Batch, **options: Any) -> Tensor:
    if _has_dropout(options):
        raise RuntimeError("bufops.attention: dropout_p under vmap is not supported; fold the samples into the batch")
    if len(batch.arguments) <= SINKS:
        return batched_attention(op, batch, **options)
    batch.arguments[SINKS] = batch.arguments[SINKS][..., None, None]
    return batched_attention(lambda *tensors: op(*tensors[:SINKS], tensors[SINKS][..., 0, 0], **options), batch)


def _sharded(q: Tensor, k: Tensor, v: Tensor, attn_mask: Any = None, sinks: Any = None, **options: Any) -> Tensor:
    if _has_dropout(options):  # ranks with one seed would drop alike
        raise RuntimeError("bufops.attention: dropout_p on DTensors is not supported; call it on the local shards")
    tensors = q, k, v, attn_mask, sinks
    by_batch_or_heads = [
        Split((axis, axis, axis, broadcast_axis(attn_mask, axis, 4), broadcast_axis(sinks, axis, 2)), Shard(axis))
        for axis in (0, 1)
    ]
    return on_shards(attention, tensors, choose("attention", tensors, by_batch_or_heads), **options)


register(
    "attention",
    _check,
    _run,
    differentiate=_run,
    batched=_batched,
    sharded=_sharded,
    autocast=_autocast,
    is_random=_has_dropout,
)
