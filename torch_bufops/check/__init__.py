"""Check compiled kernels with no GPU, by reading Triton's IR."""

from torch_bufops.check.faults import FaultKind, KernelFault
from torch_bufops.check.simulator import execute, simulate

__all__ = ["FaultKind", "KernelFault", "execute", "simulate"]
