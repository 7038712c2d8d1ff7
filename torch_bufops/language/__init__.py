"""The buffer language: shared-memory buffers, pipelines and warp roles on top of Gluon.

Every public name of Gluon's language that is not defined here is Gluon's own object: `bl.exp` is `gl.exp`.
"""

from typing import Any

from triton.experimental.gluon import constexpr_function, jit
from triton.experimental.gluon import language as _gluon
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ..toolchain.descriptors import descriptor
from ..toolchain.drift import thread_barrier
from .buffers import alloc, register_layout, to_buffer, to_tensor
from .gathers import Table, gather_layout, gather_ring
from .matrix_copies import ldmatrix, stmatrix
from .pipelines import Ring, Slot, StoreQueue, Turns, ring, store_queue, turns
from .prefetch import TilePrefetcher, guess, prefetch_to_l2, tile_prefetcher
from .products import accumulator, accumulator_layout, join_columns, mma, mma_result, mma_wait, split_columns
from .roles import (
    follow_previous_kernel,
    prefetch_descriptors,
    role,
    specialize,
    start_next_kernel,
    wait_for_previous_kernel,
)
from .schedules import TileSchedule, tile_schedule
from .spaces import PLAIN, SWIZZLED, address_space, buffer_type
from .views import buffer, subview

__all__ = [
    "PLAIN",
    "SWIZZLED",
    "Ring",
    "Slot",
    "StoreQueue",
    "Table",
    "TilePrefetcher",
    "TileSchedule",
    "Turns",
    "accumulator",
    "accumulator_layout",
    "address_space",
    "alloc",
    "buffer",
    "buffer_type",
    "constexpr_function",
    "descriptor",
    "fence_async_shared",
    "follow_previous_kernel",
    "gather_layout",
    "gather_ring",
    "guess",
    "jit",
    "join_columns",
    "ldmatrix",
    "mma",
    "mma_result",
    "mma_wait",
    "prefetch_descriptors",
    "prefetch_to_l2",
    "register_layout",
    "ring",
    "role",
    "specialize",
    "split_columns",
    "start_next_kernel",
    "stmatrix",
    "store_queue",
    "subview",
    "thread_barrier",
    "tile_prefetcher",
    "tile_schedule",
    "to_buffer",
    "to_tensor",
    "turns",
    "wait_for_previous_kernel",
]


def __getattr__(name: str) -> Any:
    if name.startswith("_") or not hasattr(_gluon, name):
        raise AttributeError(f"neither {__name__} nor Gluon has {name!r}")
    return getattr(_gluon, name)


def __dir__() -> list[str]:
    return sorted({*__all__, *(name for name in dir(_gluon) if not name.startswith("_"))})
