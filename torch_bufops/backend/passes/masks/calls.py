"""A call of `scaled_dot_product_attention`: the kernel that PyTorch picks for it, and what that kernel can bear."""

from __future__ import annotations

import enum
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ...dynamo import Rewrite, Step, Value

SDPA = "scaled_dot_product_attention"
ALIGNMENT_BYTES = 16
# In backward these hand their operand a slice of a larger gradient,
SLICES_GRADIENT = {"cat", "stack", "constant_pad_nd", "copy", "slice_scatter", "select_scatter"}
# and these, like views, hand on the gradient that they get.
FORWARDS_GRADIENT = {"add", "sub", "clone", "reshape", "_unsafe_view"}


class Kernel(enum.Enum):
    MATH = "the unfused float32 path"
    CUDNN = "cuDNN"
    FLASH = "flash attention"
    EFFICIENT = "memory-efficient attention"
    OTHER = "the device's own fused kernel"


def kernel_for(rewrite: Rewrite, call: Step) -> Kernel:
    """Asks PyTorch's own dispatch, so the answer holds for this device, release and `sdpa_kernel`."""
    for name in rewrite.parts_of(call):
        if name.startswith("_scaled_dot_product_"):
            return next((kernel for kernel in Kernel if kernel.name.lower() in name), Kernel.OTHER)
    return Kernel.MATH


def is_misaligned(tensor: torch.Tensor) -> bool:
    """Whether rows that a fused CUDA kernel would load in place start off a 16-byte boundary."""

    def is_ragged(count: Any) -> bool:
        return statically_known_true(count * tensor.element_size() % ALIGNMENT_BYTES != 0)

    # PyTorch pads a ragged head size into a new tensor.
    return not is_ragged(tensor.shape[-1]) and any(map(is_ragged, (tensor.storage_offset(), *tensor.stride()[:-1])))


def gradient_may_be_a_slice(result: Value) -> bool:
    """Whether it may start in the middle of a buffer. Inductor realigns the gradients that enter the graph."""
    pending, seen = [result] * result.requires_grad, set[Step]()
    while pending:
        value = pending.pop()
        for user in set(value.users) - seen:
            seen.add(user)
            if user.name in SLICES_GRADIENT or (user.obstacle and user.results):
                return True
            pending += [each for each in user.results if user.name in FORWARDS_GRADIENT or each.memory is value.memory]
    return False
