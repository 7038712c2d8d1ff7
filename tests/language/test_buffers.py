import pytest
import torch
import triton
from snippets import check_writes, compiled, kernel_of, launch, numbered, refusal
from triton.experimental.gluon import language as gl

import torch_bufops.language as bl
from torch_bufops.check import KernelFault

STACK_OF_FOUR = """
    stack = bl.alloc(bl.int16, (4, 16, 128), {space})
    for i in range(4):
        bl.to_buffer(read(x + i * 2048, (16, 128)), stack[i])
"""


@pytest.mark.parametrize("space", ["bl.SWIZZLED", "bl.PLAIN"])
def test_nested_views_of_a_stack(device, space):
    body = """
    out = write(out, bl.to_tensor(bl.subview(stack, (n, 8, 0), (1, 8, 128), (1, 1, 1))))
    out = write(out, bl.to_tensor(stack.subview((1, 0, 0), (3, 16, 128))[n]))
    out = write(out, bl.to_tensor(stack[1].subview((0, 64), (16, 64)).subview((8, 0), (8, 64))))
    corners = stack.subview((1, 0, 64), (3, 16, 64)).subview((1, 8, 0), (2, 8, 64))
    out = write(out, bl.to_tensor(corners[n - 1]))
    bl.to_buffer(read(x, (8, 64)), bind_buffer=corners[0])
    out = write(out, bl.to_tensor(stack[2]))
    """
    x = numbered(4, 16, 128, device=device)
    changed = x[2].clone()
    changed[8:, 64:] = x.flatten()[:512].view(8, 64)
    expected = [x[2, 8:], x[3], x[1, 8:, 64:], x[3, 8:, 64:], changed]
    check_writes(kernel_of(STACK_OF_FOUR.format(space=space) + body), x, expected)


def test_rows_and_vectors(device):
    body = """
    tile = bl.to_buffer(read(x, (8, 512)), space=bl.PLAIN)
    out = write(out, bl.to_tensor(tile[n]))
    out = write(out, bl.to_tensor(tile.subview((n + 1, 64), (1, 64))))
    out = write(out, bl.to_tensor(tile.subview((4, 256), (4, 128))[n].subview((32,), (32,))))
    vector = bl.to_buffer(read(x, (1024,)))
    out = write(out, bl.to_tensor(vector.subview((512,), (512,)).subview((16,), (4,))))
    rows = bl.alloc(bl.int16, (2, 3, 64))
    for i in range(6):
        bl.to_buffer(read(x + 64 * i, (64,)), rows[i // 3][i % 3])
    out = write(out, bl.to_tensor(rows.subview((0, 1, 32), (2, 2, 32))[n - 1][n - 1]))
    """
    x = numbered(8, 512, device=device)
    check_writes(kernel_of(body), x, [x[2], x[3, 64:128], x[6, 288:320], x[1, 16:20], x[0, 352:384]])


def test_two_leading_dimensions_and_target_shape(device):
    body = """
    stack = bl.alloc(bl.int16, (3, 2, 8, 64))
    for i in range(6):
        bl.to_buffer(read(x + 512 * i, (8, 64)), stack[i // 2][i % 2])
    column = stack.subview((1, 1, 0, 0), (2, 1, 8, 64))
    flat = bl.to_tensor(column[n - 1], bl.register_layout(bl.int16, (512,)), target_shape=(512,))
    out = write(out, flat)
    wide = bl.to_tensor(column[0], target_shape=(4, 128), writable=True)
    bl.static_assert(wide.shape[0] == 4)
    out = write(out, wide)
    out = write(out, bl.to_tensor(bl.to_buffer(bl.full((8, 16), 5, bl.int16))))
    """
    x = numbered(3, 2, 8, 64, device=device)
    check_writes(kernel_of(body), x, [x[2, 1], x[1, 1], x.new_full((8, 16), 5)])


def test_views_pass_through_functions_loops_and_branches(device):
    helpers = """
    @bl.jit
    def swapped(pair, times):
        for _ in range(times):
            pair = (pair[1], pair[0])
        return pair
    """
    body = """
    left, right = stack[0].subview((0, 0), (16, 64)), stack[3].subview((0, 64), (16, 64))
    out = write(out, bl.to_tensor(swapped((left, right), n + 1)[0]))
    current = stack[0]
    previous = current
    for i in range(n + 1):
        previous = current
        current = stack[i + 1]
    out = write(out, bl.to_tensor(previous))
    window = stack.subview((0, 0, 0), (2, 16, 128))
    if n == 2:
        window = stack.subview((2, 0, 0), (2, 16, 128))
    out = write(out, bl.to_tensor(window[1]))
    """
    x = numbered(4, 16, 128, device=device)
    check_writes(kernel_of(STACK_OF_FOUR.format(space=None) + body, helpers), x, [x[3, :, 64:], x[2], x[3]])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("for i in range(n):\n    pair = (pair[1], pair[0])", "at [0, 64]; a loop must keep its type"),
        ("for i in range(n):\n    left = right", "left"),
        ("while n > 0:\n    pair = (left, stack)\n    n -= 1", "a loop must keep its type"),
        ("if n > 1:\n    left = right", "redefines it"),
    ],
)
def test_control_flow_cannot_change_what_is_compiled_in(change, message):
    views = "left, right = stack.subview((0, 0, 0), (2, 8, 64)), stack.subview((0, 0, 64), (2, 8, 64))"
    assert message in refusal(f"stack = bl.alloc(bl.int16, (2, 8, 128))\n{views}\npair = (right, left)\n{change}")


def test_loops_are_guarded_in_a_function_that_only_receives_buffers():
    helpers = """
    @bl.jit
    def halves():
        stack = bl.alloc(bl.int16, (2, 8, 128))
        return stack.subview((0, 0, 0), (2, 8, 64)), stack.subview((0, 0, 64), (2, 8, 64))

    @bl.jit
    def swap(pair, n):
        for _ in range(n):
            pair = (pair[1], pair[0])
    """
    for body in ("swap(halves(), n)", "pair = halves()\nfor _ in range(n):\n    pair = (pair[1], pair[0])"):
        assert "a loop must keep its type" in refusal(body, helpers)


def test_types_print_and_compare(capsys):
    kind = bl.buffer_type(bl.float16, (2, 64, 64), (4096, 64, 1), bl.SWIZZLED)
    assert str(kind) == "buffer<2x64x64xfp16, strides=[4096, 64, 1], swizzled>"
    assert kind == bl.buffer_type(bl.float16, [2, 64, 64], [4096, 64, 1])
    assert len({kind, kind, bl.buffer_type(bl.float16, (2, 64, 64), (4096, 64, 1), bl.PLAIN)}) == 2
    body = """
    stack = bl.alloc(bl.float16, (2, 64, 64))
    bl.static_assert(stack[n].kind == bl.buffer_type(bl.float16, (64, 64), (64, 1), bl.SWIZZLED))
    bl.static_assert(stack[0].kind != stack.kind)
    bl.static_assert(bl.alloc(bl.float32, (64,)).space == bl.PLAIN)
    bl.static_print(stack)
    bl.static_assert(False, "reached the end")
    """
    assert refusal(body) == "reached the end"
    assert str(kind) in capsys.readouterr().out


def test_a_new_address_space(device):
    helpers = """
    class ColumnMajor(bl.address_space):
        def layout(self, dtype, tile):
            return bl.SwizzledSharedLayout(1, 1, 1, [0, 1])

    COLUMNS = bl.constexpr(ColumnMajor("column-major"))
    """
    x = numbered(16, 64, device=device)
    stored = "tile = bl.to_buffer(read(x, (16, 64)), space=COLUMNS)\n"
    check_writes(kernel_of(stored + "write(out, bl.to_tensor(tile))", helpers), x, [x])
    assert "cut the column-major pattern of 16 rows" in refusal(stored + "tile.subview((0, 0), (8, 64))", helpers)
    assert "16 adjacent bytes" in refusal(stored + "bl.to_tensor(tile, copy=bl.ldmatrix())", helpers)


@pytest.mark.skipif(triton.__version__.startswith("3.6"), reason="Triton 3.6 aborts on listing a shared layout")
@pytest.mark.parametrize("tile", [(8, 8), (64, 256), (512, 64), (1, 1024), (4, 512), (8, 2)])
def test_plain_tiles_are_row_major_for_the_compiler(tile):
    """Views of rows rest on this, and the simulator would not notice otherwise."""
    helpers = f"""
    @bl.constexpr_function
    def bases(linear):
        return str([list(basis) for basis in linear.offset_bases])

    LAYOUT = bl.constexpr(bl.PLAIN.layout(bl.int16, {tile}))
    """
    rows, columns = (size.bit_length() - 1 for size in tile)
    expected = [[0, 1 << bit] for bit in range(columns)] + [[1 << bit, 0] for bit in range(rows)]
    body = f"bl.static_assert(bases(bl.to_linear_layout(LAYOUT, {list(tile)})) != '{expected}', 'row-major')"
    assert refusal(body, helpers) == "row-major"


@pytest.mark.parametrize(
    ("first", "second", "kilobytes"), [(False, False, 8), (True, False, 16), (False, True, 16), (True, True, 16)]
)
def test_exclusive_buffers_share_no_memory(first, second, kilobytes):
    use = "write(out, bl.to_tensor(bl.to_buffer(read(x, (64, 64)), bl.alloc(bl.int16, (64, 64), exclusive={}))))\n"
    binary = compiled(use.format(first) + use.format(second) + "if n > 5:\n    return\nbl.store(out, 1)")
    assert binary.shared_bytes == kilobytes * 1024


def test_an_exclusive_buffer_keeps_its_values(device):
    body = """
    kept = bl.to_buffer(read(x, (8, 64)), bl.alloc(bl.int16, (8, 64), exclusive=True))
    out = write(out, bl.to_tensor(bl.to_buffer(read(x + 512, (8, 64)))))
    write(out, bl.to_tensor(kept))
    """
    x = numbered(2, 8, 64, device=device)
    check_writes(kernel_of(body), x, [x[1], x[0]])


@pytest.mark.parametrize("writable", [True, False])
def test_writable_lets_tma_refill_the_buffer(writable):
    helpers = f"""
    @bl.jit
    def load(ring, x):
        for step in range(2):
            slot = ring.acquire(step)
            slot.load(x, (8 * step, 0), slot.buffers)

    @bl.jit
    def drain(ring, out):
        for step in range(2):
            write(out + 512 * step, bl.to_tensor(ring.wait(step), writable={writable}))
            ring.release(step)
    """
    body = """
    ring = bl.ring(bl.alloc(bl.int16, (1, 8, 64)))
    bl.specialize((bl.role(drain, (ring, out), 4, 128), bl.role(load, (ring, x), 1, 24)))
    """
    x, out = numbered(16, 64), torch.zeros(16, 64, dtype=torch.int16)
    arguments = (kernel_of(body, helpers), "cpu", bl.descriptor(x, (8, 64)), out, 2)
    if writable:
        launch(*arguments)
        assert torch.equal(out, x)
    else:
        with pytest.raises(KernelFault, match="missing-fence"):
            launch(*arguments)


def test_too_much_shared_memory_lists_the_buffers():
    body = """
    a = bl.alloc(bl.float32, (4, 128, 64))
    b = bl.alloc(bl.float16, (4, 256, 64))
    bl.ring((a, b))
    """
    message = refusal(body)
    assert "needs 262144 bytes of shared memory, and a block has 232448" in message
    assert "131072  a: buffer<4x128x64xfp32" in message
    assert "131072  b: buffer<4x256x64xfp16" in message


def test_buffers_that_are_not_live_together_may_exceed_the_limit():
    use = "write(out, bl.to_tensor(bl.alloc(bl.int16, (128, 8, 64))[n]))\n"
    assert compiled(use * 2).shared_bytes == 128 * 1024


def test_the_simulator_lists_buffers_from_other_functions():
    helpers = "@bl.jit\ndef big():\n    return bl.alloc(bl.int16, (128, 8, 64))"
    kernel = kernel_of("a, b = big(), big()\nwrite(out, bl.to_tensor(a[n]) + bl.to_tensor(b[n]))", helpers)
    with pytest.raises(ValueError, match=r"needs 262144 bytes.*(\s+131072  128x8x64xi16: return bl.alloc.*){2}"):
        launch(kernel, "cpu", numbered(8), numbered(512), 2)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("stack.subview((-1, 0, 0), (1, 64, 128))", "offset in dimension 0 is -1, and must not be negative"),
        ("stack.subview((3, 0, 0), (2, 64, 128))", "offset 3 and size 2 leave dimension 0 of size 4"),
        ("stack[4]", "offset 4 and size 1 leave dimension 0 of size 4"),
        ("stack.subview((0, 0, 0), (n, 64, 128))", "size in dimension 0 must be an integer known at compile time"),
        ("stack.subview((0, 0, 0), (0, 64, 128))", "size in dimension 0 is 0, and must be at least 1"),
        ("tile.subview((0, 0), (8, 64), (1, n))", "stride in dimension 1 must be an integer known at compile time"),
        ("tile.subview((0, 0), (8, 64), (2, 1))", "stride in dimension 0 is 2, and must be 1"),
        ("tile.subview((0,), (8,))", "needs tuples of 2 offsets, sizes and strides"),
        ("stack.subview((n, 0, 0), (2, 64, 128))", "run-time offset picks one slot or row, not 2 of 4 in dimension 0"),
        ("tile.subview((0, n), (64, 64))", "offsets of tiles and of columns must be known at compile time"),
        ("stack[n * 0.5]", "offset in dimension 0 must be one integer"),
        ("tile.subview((0, 0), (24, 64))", "tile sizes [24, 64] must be powers of two"),
        ("tile.subview((8, 0), (16, 64))", "offset 8 in dimension 0 must be a multiple of the size 16"),
        ("tile.subview((0, 32), (64, 32))", "64 rows of 64 bytes cut the swizzled pattern of 8 rows of 128 bytes"),
        ("tile.subview((4, 0), (4, 128))", "4 rows of 256 bytes cut the swizzled pattern of 8 rows"),
        ("tile[n]", "allocate with space=bl.PLAIN"),
        ("bl.alloc(bl.int16, (64,)).subview((8,), (8,))", "column 8 starts at byte 16, which must be a multiple of 32"),
        ("bl.alloc(bl.int16, (4, 8))[n]", "is 16 bytes, and must be a multiple of 32"),
        ("bl.alloc(bl.int16, (2, 4, 64)).subview((0, n, 0), (2, 1, 64))", "pick one before a run-time row"),
        ("bl.alloc(bl.int16, (64,))[0]", "is a vector and has no slots"),
        ("bl.subview(x, (0,), (1,))", "expected a buffer"),
        ("bl.alloc(bl.int16, (n, 64))", "must be a tuple of positive sizes known at compile time"),
        ("bl.alloc(bl.int16, (192, 64))", "tile sizes [192, 64] must be powers of two"),
        ("bl.alloc(bl.int16, (64,), bl.SWIZZLED)", "a vector of 64 cannot be swizzled"),
        ("bl.alloc(bl.int16, (64,), 'shared')", "'shared' is not an address space"),
        ("bl.alloc(bl.int1, (64,))", "8 bits or more"),
        ("for i in range(n):\n    bl.alloc(bl.int16, (64,), exclusive=True)", "outside loops and branches"),
        ("bl.to_tensor(stack)", "holds several tiles"),
        ("bl.to_tensor(tile, target_shape=(64, 64))", "must hold the 8192 elements"),
        ("bl.to_buffer(read(x, (64, 64)), tile)", "a int16 tensor of [64, 64] does not match buffer<64x128xint16"),
        ("bl.to_buffer(read(x, (64, 128)), tile, space=bl.PLAIN)", "space is plain, but bind_buffer is"),
        ("bl.to_buffer(n)", "at least one dimension"),
    ],
)
def test_mistakes_are_named(code, message):
    assert message in refusal(f"stack = bl.alloc(bl.int16, (4, 64, 128))\ntile = stack[0]\n{code}")


@pytest.mark.parametrize("name", ["alloc", "subview", "to_tensor", "to_buffer", "ring", "mma", "specialize"])
def test_calls_outside_a_kernel_say_so(name):
    with pytest.raises(RuntimeError, match=f"{name} works only inside a kernel"):
        getattr(bl, name)()


def test_other_names_are_gluons_own():
    assert all(getattr(bl, name) is getattr(gl, name) for name in ("exp", "store", "where", "sum", "constexpr"))
    assert {"alloc", "exp"} <= set(dir(bl))
    with pytest.raises(AttributeError, match="nor Gluon has 'aloc'"):
        bl.aloc  # noqa: B018


@pytest.mark.parametrize(
    ("tensor", "block", "message"),
    [
        (torch.zeros(8, 6), (8, 8), r"strides are \[24, 4\] bytes"),
        (torch.zeros(8, 8).T, (8, 8), "rows must be contiguous"),
        (torch.zeros(8, 8)[:, 1:], (8, 8), "off by 4"),
        (torch.zeros(0, 8), (8, 8), "no empty dimension"),
        (torch.zeros(8, 8), (8,), "must have one rank"),
        (torch.zeros(8, 8, dtype=torch.complex64), (8, 8), "does not move torch.complex64"),
    ],
)
def test_descriptors_refuse_what_tma_cannot_address(tensor, block, message):
    with pytest.raises(ValueError, match=message):
        bl.descriptor(tensor, block)
