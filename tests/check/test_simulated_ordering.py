"""Races are found from ordering. The simulator's own schedule gives each of these kernels the right values."""

import pytest
import torch
from marked_lines import marked_line
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from torch_bufops.check import KernelFault, simulate
from torch_bufops.toolchain.compiler import compile_kernel
from torch_bufops.toolchain.descriptors import descriptor
from torch_bufops.toolchain.drift import tma_load, tma_store

MMA = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))


@gluon.jit
def call(ROLE: gl.constexpr, source, target, tiles, full, empty, VARIANT: gl.constexpr):
    ROLE(source, target, tiles, full, empty, VARIANT)


@gluon.jit
def two_roles(source, target, MAIN: gl.constexpr, HELPER: gl.constexpr, VARIANT: gl.constexpr):
    tiles = gl.allocate_shared_memory(source.dtype, [2, 64, 64], source.layout)
    barriers = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    mbarrier.init(barriers.index(0), 1)
    mbarrier.init(barriers.index(1), 1)
    gl.warp_specialize(
        [
            (call, (MAIN, source, target, tiles, barriers.index(0), barriers.index(1), VARIANT)),
            (call, (HELPER, source, target, tiles, barriers.index(0), barriers.index(1), VARIANT)),
        ],
        [4],
        [128],
    )
    if VARIANT == "drained after the join":
        tma.store_wait(0)


@gluon.jit
def fetch(source, row, tile, full):
    mbarrier.expect(full, 64 * 64 * 2)
    tma_load(source, [row, 0], full, tile)  # <- fetch


@gluon.jit
def send(values, target, tile):
    tile.store(values.to(target.dtype))
    fence_async_shared()
    tma_store(target, [0, 0], tile)
    tma.store_wait(0)


@gluon.jit
def idle(source, target, tiles, full, empty, VARIANT: gl.constexpr):
    pass


@gluon.jit
def refill(source, target, tiles, full, empty, VARIANT: gl.constexpr):
    fetch(source, 0, tiles.index(0), full)
    mbarrier.wait(empty, 0)
    if VARIANT == "producer fences":
        fence_async_shared()
    fetch(source, 64, tiles.index(0), full)


@gluon.jit
def add_two_laps(source, target, tiles, full, empty, VARIANT: gl.constexpr):
    mbarrier.wait(full, 0)
    first = tiles.index(0).load(MMA)  # <- first read
    if VARIANT != "producer fences" and VARIANT != "no fence":
        fence_async_shared()
    mbarrier.arrive(empty)
    if VARIANT == "lap late":
        mbarrier.wait(full, 0)  # <- late wait
    if VARIANT != "second lap ignored":
        mbarrier.wait(full, 1)
        send(first + tiles.index(0).load(MMA), target, tiles.index(1))


@gluon.jit
def join_at_second_lap(source, target, tiles, full, empty, VARIANT: gl.constexpr):
    mbarrier.wait(full, 1)  # <- early wait
    send(tiles.index(0).load(MMA), target, tiles.index(1))


@gluon.jit
def refill_alone(source, target, tiles, full, empty, VARIANT: gl.constexpr):
    fetch(source, 0, tiles.index(0), full)
    mbarrier.wait(full, 0)
    first = tiles.index(0).load(MMA)
    fetch(source, 64, tiles.index(0), full)
    if VARIANT != "":
        return
    mbarrier.wait(full, 1)
    send(first + tiles.index(0).load(MMA), target, tiles.index(1))


@gluon.jit
def write_ones(source, target, tiles, full, empty, VARIANT: gl.constexpr):
    tiles.index(0).store(gl.full([64, 64], 1, gl.float16, MMA))  # <- write ones
    if VARIANT == "writer fences":
        fence_async_shared()
    mbarrier.arrive(full)
    if VARIANT == "fence after arrival":
        fence_async_shared()


@gluon.jit
def square(source, target, tiles, full, empty, VARIANT: gl.constexpr):
    if VARIANT != "no wait":
        mbarrier.wait(full, 0)
    if VARIANT == "reader fences":
        fence_async_shared()
    product = warpgroup_mma(tiles.index(0), tiles.index(0), gl.zeros([64, 64], gl.float32, MMA))  # <- square
    send(product, target, tiles.index(1))


@gluon.jit
def fetch_both(source, target, tiles, full, empty, VARIANT: gl.constexpr):
    fetch(source, 0, tiles.index(0), full)
    tma_load(source, [64, 0], empty, tiles.index(1))  # the expectation may follow the copy
    mbarrier.expect(empty, 64 * 64 * 2)


@gluon.jit
def attend(source, target, tiles, full, empty, VARIANT: gl.constexpr):
    """softmax(q @ q.T / 64) @ v + v @ v, with two MMAs in flight and one operand in registers."""
    q, v, zeros = tiles.index(0), tiles.index(1), gl.zeros([64, 64], gl.float32, MMA)
    mbarrier.wait(full, 0)
    mbarrier.wait(empty, 0)
    scores_due = warpgroup_mma(q, q.permute((1, 0)), zeros, use_acc=False, is_async=True)
    total = warpgroup_mma(v, v, zeros, is_async=True)
    scores = warpgroup_mma_wait(2 if VARIANT == "scores not awaited" else 1, (scores_due,))
    scores = scores / 64  # <- use scores
    weights = gl.exp(scores - gl.max(scores, 1)[:, None])
    weights = (weights / gl.sum(weights, 1)[:, None]).to(gl.float16)
    total = warpgroup_mma(gl.convert_layout(weights, gl.DotOperandLayout(0, MMA, 2)), v, total, is_async=True)
    send(warpgroup_mma_wait(0, (total,)), target, q)


@gluon.jit
def write_upper_half(source, target, tiles, full, empty, VARIANT: gl.constexpr):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    tiles.index(0).slice(0, 32).store(gl.full([32, 64], 1, gl.float16, LAYOUT))  # <- upper half
    mbarrier.arrive(full)


@gluon.jit
def write_rest(source, target, tiles, full, empty, VARIANT: gl.constexpr):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    if VARIANT == "overlapping":
        tiles.index(0).slice(16, 16).store(gl.full([16, 64], 1, gl.float16, LAYOUT))  # <- overlap
    tiles.index(0).slice(32, 32).store(gl.full([32, 64], 1, gl.float16, LAYOUT))
    mbarrier.wait(full, 0)
    fence_async_shared()
    tma_store(target, [0, 0], tiles.index(0))


def launch(main, helper, variant):
    source = torch.randn(128, 64, generator=torch.Generator().manual_seed(0)).half()
    target = torch.zeros(64, 64, dtype=torch.float16)
    return descriptor(source, [64, 64]), descriptor(target, [64, 64]), main, helper, variant


def name_of(parameter):
    return getattr(parameter, "__name__", None)


def attention(q, v):
    return (q @ q.T / 64).softmax(1) @ v + v @ v


@pytest.mark.parametrize(
    ("main", "helper", "variant", "reference"),
    [
        (add_two_laps, refill, "", torch.add),
        (add_two_laps, refill, "producer fences", torch.add),
        (refill_alone, idle, "", torch.add),
        (square, write_ones, "writer fences", lambda x, y: torch.full_like(x, 64)),
        (square, write_ones, "reader fences", lambda x, y: torch.full_like(x, 64)),
        (attend, fetch_both, "", attention),
        (write_rest, write_upper_half, "drained after the join", lambda x, y: torch.ones_like(x)),
    ],
    ids=name_of,
)
def test_ordered(main, helper, variant, reference):
    source, target, *roles = launch(main, helper, variant)
    simulate(two_roles, (1,), source, target, *roles)
    torch.testing.assert_close(target.base.float(), reference(*source.base.float().split(64)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("main", "helper", "variant", "kind", "mark", "related_mark"),
    [
        (add_two_laps, refill, "no fence", "missing-fence", "fetch", "first read"),
        (add_two_laps, refill, "lap late", "phase", "late wait", None),
        (add_two_laps, refill, "second lap ignored", "exit-in-flight", "fetch", None),
        (join_at_second_lap, refill_alone, "no result", "phase", "early wait", None),
        (square, write_ones, "fence after arrival", "missing-fence", "square", "write ones"),
        (square, write_ones, "no wait", "read-before-full", "square", "write ones"),
        (write_ones, square, "no wait", "read-before-full", "square", "write ones"),  # here the reader runs first
        (attend, fetch_both, "scores not awaited", "accumulator-in-flight", "use scores", None),
        (write_rest, write_upper_half, "overlapping", "overwritten-in-use", "overlap", "upper half"),
    ],
    ids=name_of,
)
def test_unordered(main, helper, variant, kind, mark, related_mark):
    with pytest.raises(KernelFault) as caught:
        simulate(two_roles, (1,), *launch(main, helper, variant))
    assert (caught.value.kind, caught.value.line) == (kind, marked_line(__file__, mark))
    if related_mark:
        assert marked_line(__file__, related_mark) in [site.line for _, site in caught.value.related]


def test_triton_fences_a_refill_only_within_one_role():
    """The simulator relies on this when it asks for a fence across roles and not within one."""

    def added_fences(*roles):
        binary, _ = compile_kernel(two_roles, *launch(*roles))
        return binary.text("ptx").count("fence.proxy.async") - binary.text("ttgir").count("ttng.fence_async_shared")

    assert added_fences(refill_alone, idle, "") > 0
    assert added_fences(add_two_laps, refill, "no fence") == 0
