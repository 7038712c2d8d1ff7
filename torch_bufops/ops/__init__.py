"""The `torch.ops.bufops` operators. Their schemas and meta kernels are in csrc/meta.cpp."""

from . import fused, gemm, gemm_softmax, linear_cross_entropy

__all__ = ["fused", "gemm", "gemm_softmax", "linear_cross_entropy"]
