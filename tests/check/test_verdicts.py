"""Verdicts on plain Triton kernels."""

import pytest
import ring_gemm
import torch
import triton
import triton.language as tl
from marked_lines import marked_line
from triton.tools.tensor_descriptor import TensorDescriptor

from torch_bufops.check import simulate, warp_specializable

SIZE = 64
B = tl.constexpr(16)


@triton.jit
def tile(base, row, column, N):
    return base + (row + tl.arange(0, B))[:, None] * N + (column + tl.arange(0, B))[None, :]


@triton.jit
def origin():
    return tl.program_id(0) * B, tl.program_id(1) * B


@triton.jit
def product(a, b, m, n, N):
    total = tl.zeros((B, B), tl.float32)
    for k in range(0, N, B):
        total = tl.dot(tl.load(tile(a, m, k, N)), tl.load(tile(b, k, n, N)), total)
    return total


@triton.jit
def pointer_gemm(a, b, c, N):
    m, n = origin()
    a_tile, b_tile = tile(a, m, 0, N), tile(b, 0, n, N)
    total = tl.zeros((B, B), tl.float32)
    for k in range(0, N, B):
        inside = k + tl.arange(0, B) < N
        total += tl.dot(tl.load(a_tile, inside[None, :], 0.0), tl.load(b_tile, inside[:, None], 0.0))
        a_tile += B
        b_tile += B * N
    tl.store(tile(c, m, n, N), total)


@triton.jit
def nested_loop(a, b, c, N):
    m, n = origin()
    total = tl.zeros((B, B), tl.float32)
    for outer in range(0, N, 2 * B):
        for k in range(outer, tl.minimum(outer + 2 * B, N), B):
            total += tl.dot(tl.load(tile(a, m, k, N)), tl.load(tile(b, k, n, N)))
    tl.store(tile(c, m, n, N), total)


@triton.jit
def load_under_if(a, b, c, N):
    m, n = origin()
    total = tl.zeros((B, B), tl.float32)
    for k in range(0, N, B):
        left = tl.zeros((B, B), tl.float16)
        if k <= m:
            left = tl.load(tile(a, m, k, N))
        total += tl.dot(left, tl.load(tile(b, k, n, N)))
    tl.store(tile(c, m, n, N), total)


@triton.jit
def descriptor_gemm(a_desc, b_desc, c, N):
    m, n = origin()
    total = tl.zeros((B, B), tl.float32)
    for k in range(0, N, B):
        total += tl.dot(a_desc.load([m, k]), b_desc.load([k, n]))
    tl.store(tile(c, m, n, N), total)


@triton.jit
def descriptors_and_store_in_loop(a, b, c, N):
    left = tl.make_tensor_descriptor(a, [N, N], [N, 1], [B, B])
    right = tl.make_tensor_descriptor(b, [N, N], [N, 1], [B, B])
    out = tl.make_tensor_descriptor(c, [N, N], [N, 1], [B, B])
    m, n = origin()
    total = tl.zeros((B, B), tl.float32)
    for k in range(0, N, B):
        total += tl.dot(left.load([m, k]), right.load([k, n]))
        out.store([m, n], total)


@triton.jit
def load_add_store(a, b, c, N):
    m, n = origin()
    out = tile(c, m, n, N)
    tl.store(out, product(a, b, m, n, N) + tl.load(out))


@triton.jit
def persistent(a, b, c, N):
    for index in range(tl.program_id(0), (N // B) * (N // B), tl.num_programs(0)):
        m, n = index // (N // B) * B, index % (N // B) * B
        tl.store(tile(c, m, n, N), product(a, b, m, n, N))


@triton.jit
def softmax_epilogue(a, b, c, N):
    m, n = origin()
    scores = product(a, b, m, n, N)
    weights = tl.exp(scores - tl.max(scores, 1)[:, None])
    tl.store(tile(c, m, n, N), weights / tl.sum(weights, 1)[:, None])


@triton.jit
def store_then_load(a, b, c, N):
    m, n = origin()
    tl.store(tile(c, m, n, N), product(a, b, m, n, N))
    again = tl.load(tile(c, m, n, N))  # <- store_then_load
    tl.store(tile(c, m, n, N), again * 2)


@triton.jit
def grid_barrier(a, b, c, counter, N):
    m, n = origin()
    total = product(a, b, m, n, N)
    tl.atomic_add(counter, 1)
    blocks = tl.num_programs(0) * tl.num_programs(1)
    while tl.atomic_cas(counter, blocks, blocks) != blocks:  # <- grid_barrier
        pass
    tl.store(tile(c, m, n, N), total)


@triton.jit
def mixed_operands(a_desc, b, c, N):
    m, n = origin()
    total = tl.zeros((B, B), tl.float32)
    for k in range(0, N, B):
        left = a_desc.load([m, k])
        right = tl.load(tile(b, k, n, N))  # <- mixed_operands
        total += tl.dot(left, right)
    tl.store(tile(c, m, n, N), total)


@triton.jit
def no_loop(a, b, c, N):
    m, n = origin()
    total = tl.dot(tl.load(tile(a, m, 0, N)), tl.load(tile(b, 0, n, N)))  # <- no_loop
    tl.store(tile(c, m, n, N), total)


@triton.jit
def no_matmul(a, c, N):  # <- no_matmul
    for k in range(0, N, B):
        tl.store(tile(c, 0, k, N), tl.load(tile(a, 0, k, N)))


@triton.jit
def address_from_result(a, b, c, N):
    m, n = origin()
    total = tl.zeros((B, B), tl.float32)
    row = 0
    for k in range(0, N, B):
        left = tl.load(tile(a, m, k, N))
        right = tl.load(tile(b, row, n, N))  # <- address_from_result
        total += tl.dot(left, right)
        row = (tl.max(total) > 0).to(tl.int32) * B
    tl.store(tile(c, m, n, N), total)


@triton.jit
def exit_on_result(a, b, c, N):
    total = tl.zeros((B, B), tl.float32)
    k = 0
    while (k < N) & (tl.max(total) < 100):
        left = tl.load(tile(a, 0, k, N))  # <- exit_on_result
        total += tl.dot(left, left)
        k += B
    tl.store(tile(c, 0, 0, N), total)


@triton.jit
def operand_stored_last_iteration(a, b, N):
    for k in range(0, N - B, B):
        state = tl.load(tile(a, 0, k, N))  # <- operand_stored_last_iteration
        tl.store(tile(a, 0, k + B, N), tl.dot(state, tl.load(tile(b, k, 0, N))).to(tl.float16))


@triton.jit
def output_accumulated_in_memory(a, b, c, N):
    out = tile(c, 0, 0, N)
    for k in range(0, N, B):
        so_far = tl.load(out)  # <- output_accumulated_in_memory
        tl.store(out, tl.dot(tl.load(tile(a, 0, k, N)), tl.load(tile(b, k, 0, N)), so_far))


@triton.jit
def operands_never_reloaded(a, c, N):
    base = tl.load(tile(a, 0, 0, N))
    power = base
    for _ in range(N):
        power = tl.dot(power, base).to(tl.float16)  # <- operands_never_reloaded
    tl.store(tile(c, 0, 0, N), power)


@triton.jit
def persistent_load_add_store(a, b, c, N):
    for m in range(tl.program_id(0) * B, N, tl.num_programs(0) * B):
        out = tile(c, m, 0, N)
        tl.store(out, product(a, b, m, 0, N) + tl.load(out))


@triton.jit
def gathered_rows_and_atomic_output(a, b, c, counter, N):
    m, n = origin()
    if m >= N:
        return
    tl.atomic_add(tile(c, m, n, N), product(a, b, tl.load(counter), n, N))


@triton.jit
def store_or_load(a, b, c, counter, N):
    m, n = origin()
    total = product(a, b, m, n, N)
    if m == 0:
        tl.store(tile(c, m, n, N), total)
    else:
        tl.store(counter, tl.sum(total + tl.load(tile(c, m, n, N))).to(tl.int32))


@triton.jit
def grouped_gemm(addresses, N):
    a = tl.load(addresses).to(tl.pointer_type(tl.float16))
    c = tl.load(addresses + 1).to(tl.pointer_type(tl.float32))
    tl.store(tile(c, 0, 0, N), product(a, a, 0, 0, N))


def example_arguments(kernel):
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(2, SIZE, SIZE, generator=generator).half()
    available = {
        "a": a,
        "b": b,
        "c": torch.ones(SIZE, SIZE),
        "a_desc": TensorDescriptor.from_tensor(a, [16, 16]),
        "b_desc": TensorDescriptor.from_tensor(b, [16, 16]),
        "counter": torch.zeros(1, dtype=torch.int32),
        "addresses": torch.zeros(2, dtype=torch.int64),
        "N": SIZE,
    }
    return {name: available[name] for name in kernel.arg_names}


def name_of(parameter):
    return getattr(parameter, "__name__", "")


@pytest.mark.parametrize(
    "kernel",
    [
        pointer_gemm,
        nested_loop,
        load_under_if,
        descriptor_gemm,
        descriptors_and_store_in_loop,
        load_add_store,
        persistent,
        softmax_epilogue,
        persistent_load_add_store,
        gathered_rows_and_atomic_output,
        store_or_load,
        grouped_gemm,
    ],
    ids=name_of,
)
def test_accepted(kernel):
    verdict = warp_specializable(kernel, **example_arguments(kernel))
    assert (verdict.ok, verdict.reason, verdict.line) == (True, None, None)


@pytest.mark.parametrize(
    ("kernel", "reason"),
    [
        (store_then_load, "c is stored on line"),
        (grid_barrier, "polls memory that other blocks change"),
        (mixed_operands, "one operand loaded by descriptor and this one by pointers"),
        (no_loop, "no matmul in a loop"),
        (no_matmul, "no matmul in a loop"),
        (address_from_result, "address or mask of this load depends on the result of the matmul"),
        (exit_on_result, "whether this load runs depends on the result of the matmul"),
        (operand_stored_last_iteration, "a is stored on line"),
        (output_accumulated_in_memory, "c is stored on line"),
        (operands_never_reloaded, "no operand of the matmul is loaded in its loop"),
    ],
    ids=name_of,
)
def test_refused(kernel, reason):
    verdict = warp_specializable(kernel, **example_arguments(kernel))
    assert not verdict.ok
    assert reason in verdict.reason
    assert (verdict.file, verdict.line) == (__file__, marked_line(__file__, kernel.__name__))


def test_gluon_kernel_is_rejected():
    with pytest.raises(TypeError, match="Gluon kernel"):
        warp_specializable(ring_gemm.kernel, *ring_gemm.arguments(*ring_gemm.problem()))


@pytest.mark.parametrize("kernel", [pointer_gemm, nested_loop, descriptor_gemm], ids=name_of)
def test_plain_kernels_simulate_as_triton_pipelines_them(kernel):
    arguments = example_arguments(kernel)
    simulate(kernel, (SIZE // 16, SIZE // 16), **arguments)
    operands = example_arguments(pointer_gemm)
    torch.testing.assert_close(arguments["c"], operands["a"].float() @ operands["b"].float())
