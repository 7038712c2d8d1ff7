import re

import pytest
import torch
from snippets import check_writes, compiled, kernel_of, launch, numbered, refusal

import torch_bufops.language as bl

ROLES = """
@bl.jit
def fill(ring, x):
    for step in range(6):
        ring.put(step, read(x + 512 * step, (8, 64)))

@bl.jit
def drain(ring, out, FIRST: bl.constexpr = 0, STRIDE: bl.constexpr = 1):
    for step in range(FIRST, 6, STRIDE):
        write(out + 512 * step, ring.take(step))

@bl.jit
def drain_in_turn(ring, turns, out, WHO: bl.constexpr, ROLES: bl.constexpr):
    for step in range(WHO, 6, ROLES):
        turns.wait(step)
        write(out + 512 * step, ring.take(step))
        turns.allow(step + 1)

@bl.jit
def send(queue, x):
    queue.store(0, bl.zeros((8, 64), bl.int16, bl.register_layout(bl.int16, (8, 64))), x, (0, 0))

@bl.jit
def idle():
    pass
"""


def with_ring(options, *roles):
    listed = "".join(f"bl.role({role}, 4, 96), " for role in (*roles, "fill, (ring, x)"))
    return f"ring = bl.ring(bl.alloc(bl.int16, (2, 8, 64)), {options})\nbl.specialize(({listed}))"


def test_a_ring_filled_from_registers_serves_every_consumer(device):
    x = numbered(6, 8, 64, device=device)
    check_writes(
        kernel_of(with_ring("consumers=2", "drain, (ring, out)", "drain, (ring, out + 3072)"), ROLES), x, [x, x]
    )


def test_consumers_may_alternate(device):
    x = numbered(6, 8, 64, device=device)
    body = with_ring("alternating=True", "drain, (ring, out, 0, 2)", "drain, (ring, out, 1, 2)")
    check_writes(kernel_of(body, ROLES), x, [x])


def test_three_consumers_take_turns(device):
    x = numbered(6, 8, 64, device=device)
    body = with_ring("", *(f"drain_in_turn, (ring, turns, out, {who}, 3)" for who in range(3)))
    check_writes(kernel_of("turns = bl.turns(3)\n" + body, ROLES), x, [x])


def test_a_ring_of_a_tile_and_a_vector(device):
    helpers = """
    @bl.jit
    def load(ring, x, bias):
        for step in range(8):
            slot = ring.acquire(step)
            slot.load(x, (8 * step, 0), slot.buffers[0])
            slot.load(bias, (64 * step,), slot.buffers[1])

    @bl.jit
    def add(ring, queue, out):
        for step in range(8):
            tile, vector = ring.wait(step)
            value = bl.to_tensor(tile)
            value += bl.to_tensor(vector, bl.SliceLayout(0, value.type.layout), writable=True)[None, :]
            ring.release(step)
            queue.store(step, value, out, (8 * step, 0))
        queue.drain()
    """
    body = """
    ring = bl.ring((bl.alloc(x.dtype, (3, 8, 64), bl.PLAIN), bl.alloc(x.dtype, (3, 64))))
    queue = bl.store_queue(bl.alloc(x.dtype, (2, 8, 64)))
    bl.prefetch_descriptors((x, bias))
    bl.follow_previous_kernel()
    bl.specialize((bl.role(add, (ring, queue, out), 4, 128), bl.role(load, (ring, x, bias), 1, 24)))
    """
    x, bias = numbered(64, 64, device=device), numbered(512, device=device)
    out = torch.zeros_like(x)
    descriptors = bl.descriptor(x, (8, 64), bl.PLAIN), bl.descriptor(bias, (64,)), bl.descriptor(out, (8, 64))
    launch(kernel_of(body, helpers, "x, bias, out"), device, *descriptors)
    assert torch.equal(out.view(8, 8, 64), x.view(8, 8, 64) + bias.view(8, 1, 64))


def test_tensor_cores_read_a_ring_filled_from_registers(device):
    helpers = """
    @bl.jit
    def fill_pairs(ring, x):
        for step in range(3):
            ring.put(step, (read(x + 8192 * step, (64, 64)), read(x + 8192 * step + 4096, (64, 64))))

    @bl.jit
    def multiply(ring, out):
        total = bl.accumulator(64, 64)
        for step in range(3):
            a, b = ring.wait(step)
            total = bl.mma_wait(bl.mma(a, b, total, transpose_b=True), 0)
            ring.release(step)
        write(out, bl.mma_result(total))
    """
    body = """
    ring = bl.ring((bl.alloc(bl.float16, (2, 64, 64)), bl.alloc(bl.float16, (2, 64, 64))))
    bl.specialize((bl.role(multiply, (ring, out), 4, 128), bl.role(fill_pairs, (ring, x), 4, 128)))
    """
    x = torch.randint(-4, 5, (3, 2, 64, 64), device=device).half()
    check_writes(kernel_of(body, helpers), x, [(x[:, 0].double() @ x[:, 1].double().mT).sum(0).float()])


def test_tma_and_the_tensor_cores_use_views_of_a_wide_tile(device):
    """A tile of 128 halves a row is stored as two panels, so a cut of its rows is not contiguous."""
    body = """
    ring = bl.ring(bl.alloc(bl.float16, (1, 128, 128)))
    slot = ring.acquire(0)
    for half in bl.static_range(2):
        slot.load(x, (64 * half, 0), slot.buffers.subview((64 * half, 0), (64, 128)))
    tile = ring.wait(0)
    lower, right = tile.subview((64, 0), (64, 128)), tile.subview((0, 64), (128, 64))
    write(out, bl.mma_result(bl.mma(lower, right, bl.accumulator(64, 64))))
    """
    x, out = torch.randint(-4, 5, (128, 128), device=device).half(), torch.zeros(64, 64, device=device)
    launch(kernel_of(body), device, bl.descriptor(x, (64, 128)), out, 2)
    assert torch.equal(out, (x[64:].double() @ x[:, 64:].double()).float())


@pytest.mark.parametrize(("group", "blocks"), [(1, 1), (2, 4), (3, 40)])
def test_a_schedule_covers_each_tile_once(device, group, blocks):
    body = f"""
    tiles = bl.tile_schedule((rows, columns), (16, 32), {group})
    for i in range(tiles.count):
        row, column = tiles.origin(i)
        bl.store(out + bl.program_id(0) + i * bl.num_programs(0), row * 1000 + column)
    """
    kernel = kernel_of(body, parameters="out, rows, columns")
    for rows, columns in ((70, 97), (1, 33), (0, 5)):
        out = torch.full((64,), -1, dtype=torch.int32, device=device)
        launch(kernel, device, out, rows, columns, blocks=blocks)
        order = [divmod(place, 1000) for place in out.tolist() if place >= 0]
        assert sorted(order) == [(row, column) for row in range(0, rows, 16) for column in range(0, columns, 32)]
        first_sweep = [(row, 0) for row in range(0, rows, 16)][:group]
        assert order[: len(first_sweep)] == first_sweep


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            with_ring("consumers=2", "drain, (ring, out)", "idle, ()"),
            "has consumers=2, but 1 role (drain) releases it; its slots would never be free",
        ),
        (
            with_ring("", "drain, (ring, out)", "drain, (ring, out)"),
            "has consumers=1, but 2 roles (drain, drain) release it; a slot would be refilled while in use",
        ),
        (
            "turns = bl.turns(3)\n" + with_ring("", *["drain_in_turn, (ring, turns, out, 0, 2)"] * 2),
            "the turns are for 3 roles, but 2 roles (drain_in_turn, drain_in_turn) await them",
        ),
        (with_ring("consumers=0"), "consumers is 0, and must be known at compile time and from 1 to 32"),
        ("bl.turns(n)", "must be known at compile time"),
        ("bl.ring(bl.alloc(bl.int16, (8, 64)))", "must be a stack of tiles, or of rows in bl.PLAIN"),
        ("bl.ring((bl.alloc(bl.int16, (2, 8, 64)), bl.alloc(bl.int16, (3, 8, 64))))", "must have one leading size"),
        ("bl.ring(bl.alloc(bl.int16, (2, 8, 64))).put(0, (n, n))", "put: 2 values for 1 buffers"),
        ("bl.role(idle, (), 3, 40)", "3 warps for idle; use a power of two"),
        ("bl.role(idle, (), 4, 100)", "100 registers for idle; use a multiple of 8 from 24 to 256"),
        ("bl.specialize((bl.role(idle, (), 8, 40),))", "first role has 8 warps and num_warps is 4"),
        ("bl.specialize((bl.role(idle, (), 4, 40), bl.role(idle, (), 32, 24)))", "36 warps"),
        (
            "big = bl.role(idle, (), 4, 240)\nbl.specialize((big, big, bl.role(idle, (), 1, 40)))",
            "want 240 + 240 + 40 = 520 registers a thread, and have 3 x 168 = 504",
        ),
        ("bl.tile_schedule((n, n), (n, 64))", "positive and known at compile time"),
        ("bl.accumulator(32, 64)", "32x64 must be powers of two, with 64+ rows"),
        (
            "a = bl.alloc(bl.float16, (64, 32))\nbl.mma(a, a, bl.accumulator(64, 32))",
            "[64, 32] @ [64, 32] does not give an accumulator of [64, 32]",
        ),
        ("a = bl.alloc(bl.float16, (64, 64), bl.PLAIN)\nbl.mma(a, a, bl.accumulator(64, 64))", "read swizzled buffers"),
    ],
)
def test_wrong_counts_and_budgets_do_not_compile(body, message):
    assert message in refusal(body, ROLES)


def test_rings_that_a_branch_chooses_between_are_not_miscounted():
    body = """
    ring, other = bl.ring(bl.alloc(bl.int16, (2, 8, 64))), bl.ring(bl.alloc(bl.int16, (2, 8, 64)))
    chosen = ring
    if n == 2:
        chosen = other
    first, second = bl.role(drain, (ring, out), 4, 96), bl.role(drain, (chosen, out + 3072), 4, 96)
    bl.specialize((first, second, bl.role(fill, (ring, x), 4, 96), bl.role(fill, (other, x), 4, 96)))
    """
    x = numbered(6, 8, 64)
    check_writes(kernel_of(body, ROLES), x, [x, x])


def test_the_budgets_are_those_that_the_compiler_sets():
    body = with_ring("", "drain, (ring, out)").replace("96", "232", 1).replace("96", "40")
    assert set(re.findall(r"setmaxnreg\S+\s+(\d+)", compiled(body, ROLES, maxnreg=136).text("ptx"))) >= {"232", "40"}
    assert "have 2 x 128 = 256" in refusal(body, ROLES, maxnreg=128)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("slot.load(x, (0, 0), bl.alloc(bl.int16, (16, 64)))", "moves int16 tiles of [8, 64], not buffer<16x64xint16"),
        ("slot.load(x, (0,), slot.buffers)", "needs 2 coordinates, not 1"),
        ("slot.load(x, (0, 0), bl.alloc(bl.int16, (8, 64), bl.PLAIN))", "swizzle of 128 bytes is not that of"),
        (
            "queue = bl.store_queue(bl.alloc(bl.int16, (2, 8, 64)))\n"
            "bl.specialize((bl.role(send, (queue, x), 4, 96), bl.role(send, (queue, x), 4, 96)))",
            "a store queue serves one role, but 2 roles (send, send) use it",
        ),
    ],
)
def test_copies_that_do_not_fit_their_descriptor_are_refused(body, message):
    setup = "slot = bl.ring(bl.alloc(bl.int16, (2, 8, 64))).acquire(0)\n"
    assert message in refusal(setup + body, ROLES, bl.descriptor(numbered(64, 64), (8, 64)))


@pytest.mark.parametrize(
    ("block", "tile", "message"),
    [
        ((8, 32), "bl.alloc(bl.int16, (8, 64), bl.PLAIN).subview((0, 0), (8, 32))", "rows that follow one another"),
        ((1, 32), "bl.alloc(bl.int16, (4, 32))[1]", "needs a multiple of 128 bytes"),
    ],
)
def test_tma_refuses_plain_views_that_it_would_scramble(block, tile, message):
    body = f"bl.ring(bl.alloc(bl.int16, (2, 8, 64))).acquire(0).load(x, (0, 0), {tile})"
    assert message in refusal(body, x=bl.descriptor(numbered(64, 64), block, bl.PLAIN))
