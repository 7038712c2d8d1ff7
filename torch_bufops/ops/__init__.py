"""The `torch.ops.bufops` operators. Their schemas and meta kernels are in csrc/meta.cpp."""

from . import fused, gemm, gemm_gradient

__all__ = ["fused", "gemm", "gemm_gradient"]
