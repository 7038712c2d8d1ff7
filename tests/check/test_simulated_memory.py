"""Pointers, TMA, shared-memory views and arguments in the simulator."""

import gc
import weakref

import pytest
import ring_gemm
import torch
import triton
import triton.language as tl
from marked_lines import marked_line
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from torch_bufops.check import FaultKind, KernelFault, execute, simulate
from torch_bufops.toolchain.compiler import compile_kernel
from torch_bufops.toolchain.descriptors import descriptor
from torch_bufops.toolchain.drift import tma_load, tma_store

WIDEST = torch.int64 if triton.__version__.startswith("3.6") else torch.int32  # that a descriptor accepts


def assert_fault(kind, mark, *launch, **options):
    with pytest.raises(KernelFault) as caught:
        simulate(*launch, **options)
    assert (caught.value.kind, caught.value.line) == (kind, marked_line(__file__, mark))
    return caught.value


@triton.jit
def copy(source, target, count, stride):
    lanes = tl.program_id(0) * 16 + tl.arange(0, 16)
    values = tl.load(source + lanes.to(tl.int64) * stride, lanes < count, 1)  # <- load
    tl.store(target + lanes, values, lanes <= count)  # <- store


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float64])
def test_masked_copy_between_views(dtype):
    source, target = (torch.arange(70) % 4).to(dtype), torch.zeros(30, dtype=dtype)
    simulate(copy, lambda named: (triton.cdiv(named["count"], 16),), source[3:], target[2:], 20, 3)
    assert target.tolist() == [0, 0, *source[3:63:3].tolist(), 1, *[0] * 7]


@pytest.mark.parametrize(
    ("sizes", "stride", "mark"), [((38, 21), 2, "load"), ((40, 21), -2, "load"), ((39, 20), 2, "store")]
)
def test_pointer_outside_its_storage(sizes, stride, mark):
    assert_fault(FaultKind.OUT_OF_BOUNDS, mark, copy, (2,), *map(torch.zeros, sizes), 20, stride)


@triton.jit
def far_element(x, out, row, stride, WIDE: tl.constexpr):
    offset = row.to(tl.int64) * stride if WIDE else row * stride
    tl.store(out, tl.load(x + offset))  # <- far


def test_offsets_past_two_to_the_31():
    x, out = torch.empty(2**31 + 1, dtype=torch.int8), torch.zeros(1, dtype=torch.int8)  # one page is ever touched
    x[-1] = 42
    simulate(far_element, (1,), x, out, 2**16, 2**15, True)
    assert out.item() == 42
    assert_fault(FaultKind.OUT_OF_BOUNDS, "far", far_element, (1,), x, out, 2**16, 2**15, False)


@triton.jit
def interleave(pair, scaling):
    lanes = tl.arange(0, 8)
    values = tl.load(tl.where(lanes % 2 == 0, pair[0][0], pair[0][1]) + lanes)
    tl.store(pair[1] + lanes, values * scaling[0] if scaling[1] else values)


def test_nested_tuples_and_a_tile_of_pointers_into_two_tensors():
    out = torch.zeros(8)
    simulate(interleave, (1,), ((torch.arange(8.0), -torch.arange(8.0)), out), (0.5, True))
    assert out.tolist() == [0, -0.5, 1, -1.5, 2, -2.5, 3, -3.5]


@triton.jit
def count_bins(values, bins, tickets):
    lanes = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.atomic_add(bins + tl.load(values + lanes), 0.5, lanes != 3)
    tl.store(tickets + 1 + tl.program_id(0), tl.atomic_add(tickets, 1))


def test_atomics_with_repeated_addresses():
    values, bins, tickets = torch.arange(48) ** 2 % 5, torch.zeros(5), torch.zeros(4, dtype=torch.int32)
    simulate(count_bins, (3,), values, bins, tickets)
    assert bins.tolist() == (torch.cat([values[:3], values[4:]]).bincount() / 2).tolist()
    assert tickets.tolist() == [3, 0, 1, 2]


@triton.jit
def wait_for_all_blocks(counter):
    tl.atomic_add(counter, 1)
    while tl.atomic_cas(counter, tl.num_programs(0), 0) != tl.num_programs(0):  # <- poll
        pass


def test_waiting_for_a_later_block_is_a_deadlock():
    assert_fault(FaultKind.DEADLOCK, "poll", wait_for_all_blocks, (2,), torch.zeros(1, dtype=torch.int32))


@triton.jit
def stamp(out, divisor):
    tl.store(out, tl.program_id(1) // divisor)  # <- stamp


def test_blocks_may_share_an_element_only_if_they_agree():
    out = torch.ones(1, dtype=torch.int32)
    simulate(stamp, (2, 2), out, 2)
    assert out.item() == 0
    fault = assert_fault(FaultKind.GLOBAL_RACE, "stamp", stamp, (2, 3), out, 2)
    assert fault.block == (0, 2, 0)
    assert "block (1, 1, 0) writes another value" in str(fault)


@triton.jit
def checked(limit):
    tl.device_assert(tl.program_id(0) < limit, "too many blocks")  # <- assert


def test_device_assertion():
    assert "too many blocks" in str(assert_fault(FaultKind.ASSERTION, "assert", checked, (3,), 2, debug=True))


@gluon.jit
def fetch(source, corner):
    tile = gl.allocate_shared_memory(source.dtype, source.block_shape, source.layout)
    arrived = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    mbarrier.init(arrived, 1)
    mbarrier.expect(arrived, source.block_type.nbytes)
    tma_load(source, corner, arrived, tile)  # <- tma load
    mbarrier.wait(arrived, 0)
    mbarrier.invalidate(arrived)
    return tile


@gluon.jit
def move_tile(source, target, corners):
    """`corners` is in memory, so that one compiled kernel serves them all."""
    batch, row, column, to_row = gl.load(corners), gl.load(corners + 1), gl.load(corners + 2), gl.load(corners + 3)
    tma_store(target, [0, to_row, 0], fetch(source, [batch, row, column]))  # <- tma store
    tma.store_wait(0)


def move(source, target, *corners):
    tiles = (each if isinstance(each, TensorDescriptor) else descriptor(each, [1, 8, 32]) for each in (source, target))
    return move_tile, (1,), *tiles, torch.tensor(corners, dtype=torch.int32)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float16, torch.float32, WIDEST])
@pytest.mark.parametrize(("row", "column"), [(1, 16), (7, 32), (-3, -16), (10, 0)])
def test_tma_pads_with_zeros_outside_the_descriptor(dtype, row, column):
    source = (torch.arange(3 * 12 * 64) % 199 + 1).to(dtype).view(3, 12, 64)[1:, 1:11, :53]
    target = torch.ones(1, 8, 32, dtype=dtype)
    simulate(*move(source, target, 1, row, column, 0))
    padded = torch.nn.functional.pad(source[1], (32, 32, 32, 32))
    assert torch.equal(target[0], padded[32 + row :, 32 + column :][:8, :32])


def test_tma_store_rounds_rows_up_to_16_bytes():
    whole = torch.zeros(1, 8, 32, dtype=torch.float16)
    simulate(*move(torch.ones_like(whole), whole[:, :5, :11], 0, 0, 0, 2))
    assert whole.nonzero().tolist() == [[0, row, column] for row in range(2, 5) for column in range(16)]


def test_tma_store_rounding_past_the_storage():
    target = torch.empty_strided((1, 8, 11), (128, 16, 1), dtype=torch.float16)
    source = torch.ones(1, 8, 32, dtype=torch.float16)
    assert "rounded up" in str(assert_fault(FaultKind.OUT_OF_BOUNDS, "tma store", *move(source, target, 0, 0, 0, 0)))


def test_tma_store_at_a_negative_index():
    source, target = torch.ones(2, 1, 8, 32, dtype=torch.float16)
    assert_fault(FaultKind.OUT_OF_BOUNDS, "tma store", *move(source, target, 0, 0, 0, -1))


def test_descriptor_larger_than_its_storage():
    base, target = torch.ones(256, dtype=torch.float16), torch.zeros(1, 8, 32, dtype=torch.float16)
    source = TensorDescriptor(base, [1, 9, 32], [512, 32, 1], [1, 8, 32], descriptor(target, [1, 8, 32]).layout)
    simulate(*move(source, target, 0, 0, 0, 0))
    assert target.all()
    assert_fault(FaultKind.OUT_OF_BOUNDS, "tma load", *move(source, target, 0, 1, 0, 0))


@gluon.jit
def dump(buffer, out):
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [4, 8], [4, 1], [1, 0])
    rows = gl.arange(0, buffer.shape[0], gl.SliceLayout(1, LAYOUT))
    columns = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, LAYOUT))
    gl.store(out + rows[:, None] * buffer.shape[1] + columns[None, :], buffer.load(LAYOUT))


@gluon.jit
def views(source, corner, transposed, reshaped, fresh):
    tile = fetch(source, [0, 0])
    dump(tile.slice(8, 8).slice(64, 64, dim=1), corner)
    dump(tile.permute((1, 0)), transposed)
    dump(tile.reshape([2, 8, 128]).reshape([16, 128]), reshaped)
    dump(gl.allocate_shared_memory(source.dtype, [16, 128], source.layout), fresh)


def test_views_and_poison():
    x = torch.arange(16 * 128).half().view(16, 128)
    corner, transposed, reshaped, fresh = (x.new_zeros(shape) for shape in ((8, 64), (128, 16), x.shape, x.shape))
    simulate(views, (1,), descriptor(x, [16, 128]), corner, transposed, reshaped, fresh)
    assert torch.equal(corner, x[8:, 64:])
    assert torch.equal(transposed, x.T)
    assert torch.equal(reshaped, x)
    assert fresh.isnan().all()


@gluon.jit
def reinterpreted(source, raw, target):
    tile = fetch(source, [0, 0])
    dump(reinterpret(tile, gl.float16, [32, 64], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])), raw)
    fence_async_shared()
    tma_store(target, [0, 0], reinterpret(tile, gl.int32, [16, 64], target.layout))
    tma.store_wait(0)


reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret


def test_reinterpreting_shows_the_swizzle():
    x = torch.arange(16 * 128).half().view(16, 128)
    raw, words = torch.zeros(32, 64, dtype=torch.float16), torch.zeros(16, 64, dtype=torch.int32)
    simulate(reinterpreted, (1,), descriptor(x, [16, 128]), raw, descriptor(words, [16, 64]))
    assert torch.equal(words, x.view(torch.int32))
    panels = torch.cat(x.split(64, 1)).view(32, 8, 8)  # rows of eight 16-byte units
    assert torch.equal(raw.view(32, 8, 8), torch.stack([panels[row, torch.arange(8) ^ row % 8] for row in range(32)]))


def compiled_gemm(*tensors):
    binary, arguments = compile_kernel(ring_gemm.kernel, *ring_gemm.arguments(*tensors))
    return binary, binary.runtime_arguments(arguments)


def test_execute_under_inference_mode_on_tensors_that_require_grad():
    a, b, c = ring_gemm.problem(dtype=torch.float16)
    binary, arguments = compiled_gemm(a.requires_grad_(), b, c)
    with torch.inference_mode():
        execute(binary, (2,), arguments)
    torch.testing.assert_close(c, (2 * a.double() @ b.double().T).half())
    assert a.untyped_storage().resizable()


def test_no_storage_outlives_the_launch():
    binary, arguments = compiled_gemm(*ring_gemm.problem())
    storage = weakref.ref(arguments[0][1].base.untyped_storage())
    gc.collect()  # compiling leaves cycles of its own
    gc.disable()
    try:
        execute(binary, (2,), arguments)
        del arguments
        assert storage() is None
    finally:
        gc.enable()


def test_execute_checks_its_arguments():
    binary, arguments = compiled_gemm(*ring_gemm.problem())
    with pytest.raises(ValueError, match="K was compiled as a multiple of 16"):
        execute(binary, (1,), [*arguments[:-1], ("i32", 24)])
    with pytest.raises(ValueError, match="cannot hold"):
        execute(binary, (1,), [*arguments[:-1], ("i32", 2**40)])
    with pytest.raises(ValueError, match="17 parameters"):
        execute(binary, (1,), arguments[:-1])
    with pytest.raises(ValueError, match="grid"):
        execute(binary, (1, 65536), arguments)
    with pytest.raises(ValueError, match="source is on meta"):
        simulate(copy, (1,), torch.zeros(16, device="meta"), torch.zeros(16), 4, 2)
