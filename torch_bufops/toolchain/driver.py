"""Whether the GPU's driver can load what Triton's assembler makes."""

import ctypes

import triton

from .compiler import HOPPER_CAPABILITY
from .isolated import assembler


def driver_cuda_version() -> tuple[int, int]:
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def check_driver() -> str:
    """Says which CUDA each is for. Raises if the driver's is of an older major version, which cannot load the code."""
    (major, minor), needed = driver_cuda_version(), assembler(HOPPER_CAPABILITY).version
    facts = f"the driver supports CUDA {major}.{minor}, and Triton {triton.__version__} assembles for CUDA {needed}"
    if major < (needed_major := int(needed.split(".")[0])):
        raise RuntimeError(
            f"bufops: the NVIDIA driver is too old for our kernels: {facts}. Install a driver for CUDA {needed_major} "
            f"or newer, or a release of torch whose Triton assembles for CUDA {major}"
        )
    return facts
