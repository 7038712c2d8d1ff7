"""The `torch.ops.bufops` operators. Their schemas and meta kernels are in csrc/meta.cpp."""

from . import (
    attention,
    attention_fused,
    attention_sparse,
    flops,
    fused,
    gemm,
    gemm_softmax,
    grouped_gemm,
    linear_cross_entropy,
    scaled_gemm,
)

__all__ = [
    "attention",
    "attention_fused",
    "attention_sparse",
    "flops",
    "fused",
    "gemm",
    "gemm_softmax",
    "grouped_gemm",
    "linear_cross_entropy",
    "scaled_gemm",
]
