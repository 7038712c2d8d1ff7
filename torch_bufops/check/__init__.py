"""Check kernels with no GPU, by reading Triton's IR: a simulator, and verdicts on warp specialization."""

from .faults import FaultKind, KernelFault
from .simulator import execute, simulate
from .verdicts import Verdict, warp_specializable

__all__ = ["FaultKind", "KernelFault", "Verdict", "execute", "simulate", "warp_specializable"]
