"""Gluon operations and compiler options that differ among the supported Triton releases."""

from triton.backends.nvidia.compiler import CUDAOptions
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

thread_barrier = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed in 3.7
reinterpret = "reinterpret" if hasattr(gl.shared_memory_descriptor, "reinterpret") else "_reinterpret"  # a method
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # renamed in 3.8
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global  # renamed in 3.8
copy_async = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # renamed by 3.9

# Triton 3.9's ptxas spills in attention's main loops, unless LLVM has ordered the code to keep few values alive.
# The largest GEMM tiles can spill under that order alone, so the usual one is tried next.
SCHEDULES = ({"sched4reg": True}, {}) if hasattr(CUDAOptions, "sched4reg") else ({},)
SPILLS_SOONER = len(SCHEDULES) > 1  # under either order, than on earlier releases
# Bytes. It also keeps a few addresses and thread indices on the stack, where a smaller tile would cost far more.
STRAY_SPILL = 64 if SPILLS_SOONER else 0
