import dataclasses
import re

import pytest
import torch
from snippets import check_writes, compiled, kernel_of, numbered, refusal

import torch_bufops.language as bl

HOPPER = [dict(matrices=count, transpose=transpose) for count in (1, 2, 4) for transpose in (False, True)]
BLACKWELL = [
    *(bl.ldmatrix((16, 16), count, transpose=True) for count in (1, 2)),
    *(bl.stmatrix((16, 8), count, transpose=True) for count in (1, 2, 4)),
]


def instructions(binary):
    return set(re.findall(r"(?:ld|st)matrix[\w.]+", binary.text("ptx")))


def load_with(copy, shape, space=None):
    tile = f"bl.to_buffer(read(x, {shape}), space={space})"
    return f"out = write(out, bl.to_tensor({tile}, copy=bl.{copy!r}))\n"


def store_with(copy, shape, space=None):
    value = f"bl.load(x + places({shape}, bl.register_layout(x.dtype.element_ty, {shape}, bl.{copy!r})))"
    return f"out = write(out, bl.to_tensor(bl.to_buffer({value}, space={space}, copy=bl.{copy!r})))\n"


@pytest.mark.parametrize("form", HOPPER, ids=lambda form: f"x{form['matrices']}{'.trans' * form['transpose']}")
@pytest.mark.parametrize(("shape", "space"), [((64, 64), "bl.SWIZZLED"), ((16, 32), "bl.PLAIN")])
def test_hopper_forms(device, form, shape, space):
    load, store = bl.ldmatrix(**form), bl.stmatrix(**form)
    body = load_with(load, shape, space) + store_with(store, shape, space)
    x = numbered(*shape, device=device)
    check_writes(kernel_of(body), x, [x, x])
    assert instructions(compiled(body)) == {str(load), str(store)}


def test_accumulator_layouts_and_views(device):
    body = """
    LAYOUT: bl.constexpr = bl.accumulator_layout(64)
    value = bl.load(x + places((64, 64), LAYOUT))
    tile = bl.alloc(bl.int16, (64, 128))
    bl.to_buffer(value, tile.subview((0, 0), (64, 64)), copy=bl.stmatrix(matrices=2))
    right = bl.to_buffer(value.permute(1, 0), tile.subview((0, 64), (64, 64)), copy=bl.stmatrix(transpose=True))
    out = write(out, bl.to_tensor(tile))
    write(out, bl.to_tensor(right, LAYOUT, copy=bl.ldmatrix(matrices=2)) + value)
    """
    x = numbered(64, 64, device=device)
    check_writes(kernel_of(body), x, [torch.cat([x, x.T], 1), x.T + x])
    wanted = (bl.stmatrix(matrices=2), bl.stmatrix(transpose=True), bl.ldmatrix(matrices=2))
    assert instructions(compiled(body)) == set(map(str, wanted))


@pytest.mark.parametrize("copy", BLACKWELL, ids=str)
def test_sm_100_forms_reach_the_ptx(copy):
    body = (load_with if isinstance(copy, bl.ldmatrix) else store_with)(copy, (64, 64)).replace("(out,", "(x,")
    x = numbered(64, 64, dtype=torch.int8)
    assert instructions(compiled(body, x=x, capability=100)) == {str(copy)}
    assert refusal(body, x=x) == f"{copy} needs sm_100, and the kernel is compiled for sm_90"


@pytest.mark.parametrize(
    ("copy", "message"),
    [
        (bl.ldmatrix((8, 16)), "Gluon has no load of this shape"),
        (bl.ldmatrix((16, 8), 2, True), "Gluon has no load of this shape"),
        (bl.ldmatrix((8, 16), unpack=4), "b8x16.b4x16_p64: Gluon has no load that unpacks 4-bit elements"),
        (bl.ldmatrix((16, 16), 2, True, 6), "b8x16.b6x16_p32: Gluon has no load that unpacks 6-bit elements"),
    ],
    ids=str,
)
def test_forms_beyond_gluon_say_what_is_missing(copy, message):
    x = numbered(64, 64, dtype=torch.int8)
    assert message in refusal(load_with(copy, (64, 64)), x=x, capability=100)
    assert "needs sm_100" in refusal(load_with(copy, (64, 64)), x=x)


@pytest.mark.parametrize(
    ("kind", "arguments", "message"),
    [
        (bl.ldmatrix, ((8, 32),), r"shape is \(8, 32\), and must be one of"),
        (bl.stmatrix, ((16, 16),), "must be one of"),
        (bl.ldmatrix, ((8, 8), 3), "matrices is 3, and must be 1 or 2 or 4"),
        (bl.ldmatrix, ((8, 8), True), "matrices is True"),
        (bl.ldmatrix, ((8, 8), 4, False, 4), "unpack is 4, and must be None"),
        (bl.ldmatrix, ((8, 16), 4, True), "transpose is True, and must be False"),
        (bl.ldmatrix, ((8, 16), 4, False, 5), "unpack is 5, and must be None or 4 or 6"),
        (bl.ldmatrix, ((16, 8), 1, True), "matrices is 1, and must be 2 or 4"),
        (bl.ldmatrix, ((16, 16), 4, True), "matrices is 4, and must be 1 or 2"),
        (bl.ldmatrix, ((16, 16), 2), "transpose is False, and must be True"),
        (bl.stmatrix, ((16, 8), 4), "transpose is False, and must be True"),
        (bl.stmatrix, ((16, 8), 4, True, 4), "unpack is 4, and must be None"),
    ],
)
def test_descriptors_are_validated_when_made(kind, arguments, message):
    with pytest.raises(ValueError, match=message):
        kind(*arguments)


def test_descriptors_are_frozen_values():
    copy = bl.ldmatrix([8, 8], 2, transpose=True)
    assert str(copy) == "ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16"
    assert len({copy, bl.ldmatrix(matrices=2, transpose=True), bl.stmatrix(matrices=2, transpose=True)}) == 2
    with pytest.raises(dataclasses.FrozenInstanceError):
        copy.matrices = 4


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("bl.to_tensor(tile, copy=bl.stmatrix())", "copy must be a bl.ldmatrix"),
        ("bl.to_tensor(bl.alloc(bl.float32, (64, 64)), copy=bl.ldmatrix())", "moves 16-bit elements, not fp32"),
        ("bl.to_tensor(bl.alloc(bl.int16, (8, 16)), copy=bl.ldmatrix())", "[8, 16] does not hold 4 matrices"),
        ("bl.to_tensor(bl.alloc(bl.int16, (512,)), copy=bl.ldmatrix())", "[512] does not hold 4 matrices"),
        ("bl.to_buffer(read(x, (64, 64)), copy=bl.stmatrix())", "does not hold its matrices; use bl.register_layout"),
        ("bl.to_tensor(tile, LAYOUT, copy=bl.ldmatrix(transpose=True))", "does not hold its matrices"),
        ("bl.to_tensor(tile, LAYOUT, copy=bl.ldmatrix(matrices=1))", "move 2 at once"),
    ],
)
def test_a_copy_that_cannot_be_emitted_is_refused(code, message):
    setup = "tile = bl.alloc(bl.int16, (64, 64))\nLAYOUT: bl.constexpr = bl.accumulator_layout(64)\n"
    assert message in refusal(setup + code)
