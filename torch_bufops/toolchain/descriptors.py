"""Host-side TMA descriptors, and the Gluon names of torch's dtypes."""

from collections.abc import Sequence
from typing import Any

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

TMA_ALIGNMENT = 16  # bytes, for the base address and for every stride but the last

GLUON_DTYPES = {
    torch.bfloat16: gl.bfloat16,
    torch.float16: gl.float16,
    torch.float32: gl.float32,
    torch.float8_e4m3fn: gl.float8e4nv,
    torch.float8_e5m2: gl.float8e5,
    torch.int8: gl.int8,
    torch.int16: gl.int16,
    torch.int32: gl.int32,
    torch.int64: gl.int64,
    torch.uint8: gl.uint8,
}


def swizzled_layout(dtype: Any, shape: Sequence[int]) -> Any:
    """The widest swizzle that a tile allows. TMA and the tensor cores both understand it."""
    return gl.NVMMASharedLayout.get_default_for(list(shape), dtype)


def descriptor(tensor: torch.Tensor, block: Sequence[int]) -> TensorDescriptor:
    """Describe `tensor` to TMA, which then moves tiles of shape `block`."""
    return TensorDescriptor.from_tensor(tensor, list(block), swizzled_layout(GLUON_DTYPES[tensor.dtype], block))
