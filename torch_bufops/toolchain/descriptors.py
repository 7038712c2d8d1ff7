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


def descriptor(tensor: torch.Tensor, block: Sequence[int], space: Any = None) -> TensorDescriptor:
    """Describe `tensor` to TMA, which then moves tiles of shape `block` to and from buffers in `space`."""
    _check_addressable(tensor, block)
    layout = (swizzled_layout if space is None else space.layout)(GLUON_DTYPES[tensor.dtype], tuple(block))
    if not isinstance(layout, gl.NVMMASharedLayout):
        raise ValueError(f"descriptor: TMA cannot write blocks of {list(block)} in the space {space}")
    return TensorDescriptor.from_tensor(tensor, list(block), layout)


def _check_addressable(tensor: torch.Tensor, block: Sequence[int]) -> None:
    if tensor.dtype not in GLUON_DTYPES:
        raise ValueError(f"descriptor: TMA does not move {tensor.dtype}")
    if len(block) != tensor.dim() or not 1 <= len(block) <= 5 or 0 in tensor.shape:
        shapes = f"shape {list(tensor.shape)} and block {list(block)}"
        raise ValueError(f"descriptor: {shapes} must have one rank, from 1 to 5, and no empty dimension")
    *pitches, step = (stride * tensor.itemsize for stride in tensor.stride())
    if step != tensor.itemsize or any(count % TMA_ALIGNMENT for count in (*pitches, tensor.data_ptr())):
        raise ValueError(
            f"descriptor: rows must be contiguous and start on multiples of {TMA_ALIGNMENT} bytes; the strides are "
            f"{[*pitches, step]} bytes, and the first row is off by {tensor.data_ptr() % TMA_ALIGNMENT}"
        )
