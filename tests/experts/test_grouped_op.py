"""`torch.ops.bufops.grouped_gemm`."""

import io
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import judge
from support.groups import BF16, grouped_product, offsets_of
from support.kernels import kernels_run, random
from torch.utils.flop_counter import FlopCounterMode

import torch_bufops  # noqa: F401

grouped_gemm = torch.ops.bufops.grouped_gemm
SIZES, ROWS = [70, 0, 3, 60], 140


def by_hand(a, b, offsets, bias=None, *, activation="none"):
    product = grouped_product(a, b, offsets)
    if bias is not None:
        product = product + grouped_product(a.new_ones(len(a), 1), bias[:, None], offsets)
    return {"none": lambda x: x, "silu": F.silu}[activation](product)


def arguments(device="cpu", rows=ROWS, n=72, k=40, sizes=SIZES, **options):
    make = partial(random, device=device, **options)
    return make(rows, k), make(len(sizes), k, n, scale=0.2), offsets_of(sizes, device), make(len(sizes), n)


def judged(op, args, **options):
    with kernels_run(args[0].device) as names:
        got = judge.execute(op, args)
    judge.verdict("grouped_gemm", got, partial(by_hand, **options), args)
    return {name for name in names if "list" not in name}


def test_result_and_gradients(device):
    kernels = judged(partial(grouped_gemm, activation="silu"), arguments(device, grad=True), activation="silu")
    assert kernels == {"bufops_grouped_gemm_bias_silu", "bufops_grouped_gemm", "bufops_grouped_outer_products"}


@pytest.mark.slow
def test_odd_sizes_in_float16(device):
    assert judged(grouped_gemm, arguments(device, n=45, k=37, dtype=torch.float16, grad=True))


@pytest.mark.slow
def test_strided_and_misaligned_arguments(device):
    a, b, offsets, bias = arguments(device)
    b = random(4, 40, 73, device=device)[..., 1:]
    assert judged(grouped_gemm, (a.T.contiguous().T, b, offsets.repeat_interleave(2)[::2], bias[:1].expand(4, -1)))


@pytest.mark.slow
@pytest.mark.parametrize("empty", [{"rows": 0, "sizes": [0, 0]}, {"n": 0}, {"k": 0}], ids=["rows", "n", "k"])
def test_empty_sizes(device, empty):
    args = arguments(device, grad=True, **empty)
    got = judge.execute(grouped_gemm, args)
    judge.verdict("empty", got, by_hand, args)


@pytest.mark.slow
def test_a_float32_result_is_never_rounded(device):
    a, b, offsets, bias = arguments(device)
    got = grouped_gemm(a, b, offsets, bias.float(), out_dtype=torch.float32)
    torch.testing.assert_close(got, by_hand(a.double(), b.double(), offsets, bias.double()).float())


def test_derivatives_to_the_second_order_through_aten():
    args = arguments(rows=9, n=3, k=2, sizes=[3, 0, 4], dtype=torch.float64, grad=True)
    op = partial(grouped_gemm, activation="silu")
    torch.testing.assert_close(op(*args), by_hand(*args, activation="silu"))
    assert torch.autograd.gradcheck(op, args) and torch.autograd.gradgradcheck(op, args)


def test_opcheck():
    torch.library.opcheck(grouped_gemm.default, arguments(dtype=torch.float32, grad=True), {"activation": "silu"})


def test_autocast_casts_all_but_the_offsets():
    args = arguments(dtype=torch.float32)
    with torch.autocast("cpu", BF16):
        got = grouped_gemm(*args)
    assert torch.equal(got, grouped_gemm(*(each.to(BF16) if each.is_floating_point() else each for each in args)))


def test_vmap_of_grad():
    a, b, offsets, _ = arguments(dtype=torch.float64)
    samples = torch.stack([a, 2 * a.flip(0)])

    def gradients(op):
        return torch.vmap(torch.func.grad(lambda b, a: op(a, b, offsets).square().sum()), (None, 0))(b, samples)

    torch.testing.assert_close(gradients(grouped_gemm), gradients(by_hand))


def test_flops_of_forward_and_backward():
    a, b, offsets, _ = arguments(dtype=torch.float32, grad=True)
    with FlopCounterMode(display=False) as counter:
        grouped_gemm(a, b, offsets).sum().backward()
    assert counter.get_total_flops() == 3 * 2 * ROWS * 72 * 40


def test_an_exported_program_keeps_its_rows_symbolic_and_can_train(device):
    class Experts(torch.nn.Module):
        def forward(self, a, b, offsets, bias):
            return grouped_gemm(a, b, offsets, bias, activation="silu")

    file, shapes = io.BytesIO(), ({0: torch.export.Dim("rows")}, None, None, None)
    program = torch.export.export(Experts(), arguments(device, grad=True), dynamic_shapes=shapes)
    torch.export.save(program.run_decompositions(), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    calls = [str(node.target) for node in program.graph.nodes if "bufops" in str(node.target)]
    assert calls == ["bufops.grouped_gemm.default"]
    assert judged(program.module(), arguments(device, rows=200, grad=True), activation="silu")


@pytest.mark.slow
def test_under_the_backend(device):
    compiled = judge.compile_fresh(partial(grouped_gemm, activation="silu"), "bufops")
    assert len(judged(compiled, arguments(device, grad=True), activation="silu")) == 3


@pytest.mark.parametrize("place", ["cpu", "meta"])
@pytest.mark.parametrize(
    ("index", "change", "complaint"),
    [
        (0, lambda a: a[None], "wrong number of dimensions"),
        (0, lambda a: a[:, 1:], "K differs"),
        (1, lambda b: b.float(), "cast both"),
        (2, lambda offsets: offsets[1:], "the number of groups differs"),
        (2, lambda offsets: offsets.long(), "offsets is torch.int64"),
        (3, lambda bias: bias[0], r"\[groups, N\]"),
    ],
)
def test_bad_arguments_are_named(place, index, change, complaint):
    args = [each.to(place) for each in arguments()]
    args[index] = change(args[index])
    with pytest.raises(RuntimeError, match=f"bufops.grouped_gemm: .*{complaint}"):
        grouped_gemm(*args)


@pytest.mark.parametrize("sizes", [[70, -1, 3, 60], [70, 0, 3, 68]])
def test_bad_offsets_are_refused_through_aten_too(sizes):
    with pytest.raises(RuntimeError, match="the offsets decrease, or lie past the end"):
        grouped_gemm(*arguments(sizes=sizes))
