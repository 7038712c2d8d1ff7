"""A small persistent GEMM in raw Gluon, with one producer and two consumers. `BUG` plants a fault in it."""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_init,
    warpgroup_mma_wait,
)

from torch_bufops.toolchain.descriptors import descriptor
from torch_bufops.toolchain.drift import thread_barrier, tma_load, tma_store


@gluon.jit
def producer(a, b, a_ring, b_ring, full, empty, M, K, BUG: gl.constexpr):
    STAGES: gl.constexpr = a_ring.shape[0]
    step = 0
    for row in range(gl.program_id(0) * 128, M, gl.num_programs(0) * 128):
        for k in range(0, K, 16):
            slot = step % (STAGES + 1 if BUG == "slot past the ring" else STAGES)
            free = empty.index(slot)  # <- pick slot
            if BUG != "no wait for empty":
                mbarrier.wait(free, ((step // STAGES) & 1) ^ (BUG != "wrong first phase"))  # <- wait empty
            mbarrier.expect(full.index(slot), expected_bytes(BUG))  # <- expect
            tma_load(a, [row, k], full.index(slot), a_ring.index(slot))  # <- load a
            tma_load(b, [0, k + 4 * (BUG == "odd column")], full.index(slot), b_ring.index(slot))  # <- load b
            step += 1


@gluon.constexpr_function
def expected_bytes(bug):
    a, b = 128 * 16 * 2, 16 * 16 * 2
    return {"too many bytes": a + b + 16, "too few bytes": a + b - 16, "one copy's bytes": a}.get(bug, a + b)


@gluon.jit
def send(tile, c, staging, row, BUG: gl.constexpr):
    if BUG != "no store wait":
        tma.store_wait(1 if BUG == "store wait too lax" else 0)
    thread_barrier()
    if BUG == "fence too early":
        fence_async_shared()
    staging.store(tile.to(c.dtype))  # <- stage
    if BUG != "no fence" and BUG != "fence too early":
        fence_async_shared()
    thread_barrier()
    tma_store(c, [row, 0], staging)  # <- store


@gluon.jit
def consumer(c, a_ring, b_ring, staging, full, empty, M, K, HALF: gl.constexpr, BUG: gl.constexpr):
    STAGES: gl.constexpr = a_ring.shape[0]
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 16, 16])
    step = 0
    for row in range(gl.program_id(0) * 128, M, gl.num_programs(0) * 128):
        slot = step % STAGES
        previous = slot if BUG == "lost loop variable" else 0
        total = warpgroup_mma_init(gl.zeros([64, 16], gl.float32, LAYOUT))
        for k in range(0, K, 16):
            if BUG != "no wait for full":
                phase = 0 if BUG == "phase never flips" else (step // STAGES) & 1
                mbarrier.wait(full.index(slot), phase)  # <- wait full
            a, b = a_ring.index(slot).slice(HALF * 64, 64), b_ring.index(slot).permute((1, 0))
            total = warpgroup_mma(a, b, total, is_async=True)  # <- mma
            total = warpgroup_mma_init(warpgroup_mma_wait(2 if BUG == "mma wait too lax" else 1, (total,)))
            if BUG == "early release":
                mbarrier.arrive(empty.index(slot))
            else:
                mbarrier.arrive(empty.index(previous), pred=k > 0)  # <- release
            previous = slot
            step += 1
            slot = step % STAGES
        tile = warpgroup_mma_wait(1 if BUG == "result not awaited" else 0, (total,))
        if BUG != "early release" and BUG != "last slot kept":
            mbarrier.arrive(empty.index(previous))
        tile = tile * 2.0  # <- use result
        own = staging.index(0 if BUG == "shared staging" else HALF)
        send(tile, c, own, (0 if BUG == "same output tile" else row) + HALF * 64, BUG)  # <- send
    if BUG != "no drain":
        tma.store_wait(0)


@gluon.jit
def kernel(a, b, c, M, K, STAGES: gl.constexpr, BUG: gl.constexpr):
    a_ring = gl.allocate_shared_memory(a.dtype, [STAGES, 128, 16], a.layout)
    b_ring = gl.allocate_shared_memory(b.dtype, [STAGES, 16, 16], b.layout)
    staging = gl.allocate_shared_memory(c.dtype, [2, 64, 16], c.layout)
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    RELEASES: gl.constexpr = 1 if BUG == "count too low" else 3 if BUG == "count too high" else 2
    for slot in gl.static_range(STAGES):
        mbarrier.init(full.index(slot), 1)
        if BUG != "barrier not initialized" or slot == 0:
            mbarrier.init(empty.index(slot), RELEASES)
    UPPER: gl.constexpr = 0
    LOWER: gl.constexpr = 1
    gl.warp_specialize(
        [
            (consumer, (c, a_ring, b_ring, staging, full, empty, M, K, UPPER, BUG)),
            (consumer, (c, a_ring, b_ring, staging, full, empty, M, K, LOWER, BUG)),
            (producer, (a, b, a_ring, b_ring, full, empty, M, K, BUG)),
        ],
        [4, 1],
        [232, 40],
    )


def problem(rows=512, depth=80, columns=16, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randn(size, depth, generator=generator).to(dtype) for size in (rows, columns))
    return a, b, torch.zeros(rows, 16, dtype=dtype)[:, :columns]


def arguments(a, b, c, bug="", stages=3):
    """For `c = 2 * a @ b.T`, where `b` has at most 16 rows."""
    return descriptor(a, [128, 16]), descriptor(b, [16, 16]), descriptor(c, [64, 16]), *a.shape, stages, bug
