"""FLOP counts, for `FlopCounterMode` and the partitioner. As in PyTorch, only matmuls count."""

import math
from typing import Any

from torch import Size
from torch.utils.flop_counter import register_flop_formula

from ..runtime.native import operators
from .losses.token_losses import matmuls_of


@register_flop_formula(
    [operators.gemm, operators._gemm_with_preactivation, operators.gemm_softmax, operators.scaled_gemm]
)
def _product(a: Size, b: Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(a) * b[-1]


@register_flop_formula(
    [operators.grouped_gemm, operators._grouped_gemm_with_preactivation, operators._grouped_outer_products]
)
def _grouped_product(a: Size, b: Size, *_: Any, **__: Any) -> int:
    """Every row counts, since the offsets are on the device."""
    return 2 * math.prod(a) * b[-1]


@register_flop_formula(operators.linear_cross_entropy)
def _logits(x: Size, weight: Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(x) * weight[0]


@register_flop_formula(operators._token_losses)
def _logits_and_gradients(operands: list[Size], *rest: Any, **__: Any) -> int:
    """Every token counts, since only the device knows which are skipped."""
    return sum(2 * math.prod(sizes) for _, sizes in matmuls_of(operands, *rest[2:6]))


@register_flop_formula([operators.attention, operators._fused_attention])
def _attention(q: Size, k: Size, v: Size, *_: Any, **__: Any) -> int:
    """As PyTorch counts its own attention, hidden positions included."""
    return 2 * math.prod(q[:3]) * k[2] * (q[3] + v[3])


@register_flop_formula(operators._fused_attention_backward)
def _attention_backward(gradient: Size, q: Size, k: Size, v: Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(q[:3]) * k[2] * (3 * q[3] + 2 * v[3])
