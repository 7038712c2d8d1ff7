"""The buffer language: shared-memory buffers, pipelines and warp roles on top of Gluon."""

from triton.experimental.gluon import jit

from ..toolchain.descriptors import descriptor
from .buffers import alloc, buffer, buffer_type, subview, to_buffer, to_tensor
from .pipelines import Ring, Slot, StoreQueue, Turns, ring, store_queue, turns
from .products import accumulator, accumulator_layout, mma, mma_result, mma_wait, split_columns
from .roles import follow_previous_kernel, prefetch_descriptors, role, specialize

__all__ = [
    "Ring",
    "Slot",
    "StoreQueue",
    "Turns",
    "accumulator",
    "accumulator_layout",
    "alloc",
    "buffer",
    "buffer_type",
    "descriptor",
    "follow_previous_kernel",
    "jit",
    "mma",
    "mma_result",
    "mma_wait",
    "prefetch_descriptors",
    "ring",
    "role",
    "specialize",
    "split_columns",
    "store_queue",
    "subview",
    "to_buffer",
    "to_tensor",
    "turns",
]
