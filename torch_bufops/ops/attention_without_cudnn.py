"""`bufops::_attention_without_cudnn`: `scaled_dot_product_attention` on any of PyTorch's other kernels.

Tracing takes it apart. It is an operator because a Python function in a graph turns AOTAutograd's cache off.
"""

from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..runtime.native import operators

_library = torch.library.Library("bufops", "FRAGMENT")
_library.define(
    "_attention_without_cudnn(Tensor query, Tensor key, Tensor value, Tensor? attn_mask, float dropout_p, "
    "bool is_causal, *, float? scale, bool enable_gqa) -> Tensor"
)
attention_without_cudnn = operators._attention_without_cudnn.default


def _run(*arguments: Any, **options: Any) -> torch.Tensor:
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return torch.ops.aten.scaled_dot_product_attention.default(*arguments, **options)


_library.impl(attention_without_cudnn, _run, "CompositeImplicitAutograd")
