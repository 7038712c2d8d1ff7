"""`_scaled_grouped_mm` and its v2 form start regions."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import graphs
from support.fp8 import operand, scaled_grouped_mm_on_the_cpu, scaled_grouped_product, scales
from support.graphs import outline, rewrites_only, rewritten, specs_of
from support.groups import offsets_of
from support.kernels import kernels_run
from torch.nn.functional import ScalingType

from torch_bufops.epilogue.fp8 import LINE, Fp8
from torch_bufops.kernels.fp8.trial import library_call

SIZES = [80, 0, 16, 48]
GROUPS, ROWS, N, K = len(SIZES), sum(SIZES), 160, 144
ROWWISE = ScalingType.RowWise.value
needs_v2 = pytest.mark.skipif(torch.__version__ < "2.12", reason="torch 2.11 cannot trace the v2 form")


def v1(a, b, of_a, of_b, offsets=None):
    return torch._scaled_grouped_mm(a, b, of_a, of_b, offsets, out_dtype=torch.bfloat16)


def fast(a, b, of_a, of_b, offsets=None):
    return torch._scaled_grouped_mm(a, b, of_a, of_b, offs=offsets, use_fast_accum=True)


def v2(a, b, of_a, of_b, offsets=None, recipe=ROWWISE):
    return torch.ops.aten._scaled_grouped_mm_v2(a, b, [of_a], [recipe], [], [of_b], [recipe], [], offsets)


def weights(groups=GROUPS):
    return operand(groups * N, K).view(groups, N, K).mT


def operands(ragged, sizes=SIZES):
    groups, total, offsets = len(sizes), sum(sizes), offsets_of(sizes)
    if ragged == "m":
        return operand(total, K), weights(groups), scales(total), scales(groups, N), offsets
    if ragged == "k":
        return operand(96, total), operand(N, total).T, scales(groups * 96), scales(groups * N), offsets
    return operand(groups * 96, K).view(groups, 96, K), weights(groups), scales(groups, 96), scales(groups, N)


def assert_right(got, wanted):
    torch.testing.assert_close(got.cpu().double(), wanted, rtol=2**-6, atol=0.01 * float(wanted.std()))


def check(program, matmul, *calls, device="cpu", options=None, **settings):
    torch.compiler.reset()
    fn = torch.compile(program, backend="bufops", fullgraph=True, options=options, **settings)
    for tensors in calls:
        assert_right(fn(matmul, *(each.to(device) for each in tensors)), program(scaled_grouped_product, *tensors))


def check_rewrite(program, matmul, *calls, **settings):
    """Returns the rewritten graph's specs."""
    with rewrites_only() as found:
        check(program, matmul, *calls, options={"bufops.simulate": True}, **settings)
    (graph,) = found
    assert "_scaled_grouped_mm" not in outline(graph)
    return specs_of(graph)


def gelu(matmul, *tensors):
    return F.gelu(matmul(*tensors))


def packed_gate(matmul, *tensors):
    first, second = matmul(*tensors).chunk(2, -1)
    return F.silu(first) * second


def gathered_gate(matmul, x, b, of_x, of_b, offsets, other, of_other, index):
    first, second = (matmul(x[index], w, of_x[index], of_w, offsets) for w, of_w in ((b, of_b), (other, of_other)))
    return F.silu(first) * second


def gate_tensors():
    return *operands("m"), weights(), scales(GROUPS, N), torch.randint(-ROWS, ROWS, (ROWS,))


@pytest.mark.parametrize("matmul", [v1, pytest.param(v2, marks=needs_v2)])
@pytest.mark.parametrize("ragged", ["m", "k", ""])
def test_each_form_starts_a_region(matmul, ragged):
    header = f"scaled_grouped_mm_gelu e4m3 k1 n1{f' ragged_{ragged}' * bool(ragged)} fp8_e4m3_256_line_line\n"
    assert check_rewrite(gelu, matmul, operands(ragged)).startswith(header)


@pytest.mark.parametrize(("ragged", "sizes"), [("m", SIZES), ("k", SIZES), ("m", [ROWS])], ids=str)
def test_halves_form_a_gate(ragged, sizes):
    assert f" n2 ragged_{ragged} fp8_e4m3_0_" in check_rewrite(packed_gate, fast, operands(ragged, sizes))


def test_two_weights_form_a_gate_that_gathers():
    assert " n2 ragged_m g0 fp8" in check_rewrite(gathered_gate, fast, gate_tensors())


def test_products_with_other_scales_share_no_accumulator():
    def summed(matmul, a, b, of_a, of_b, offsets, other):
        return matmul(a, b, of_a, of_b, offsets) + matmul(other, b, of_a * 3, of_b, offsets)

    assert check_rewrite(summed, v1, (*operands("m"), operand(ROWS, K))).count(" k1 n1 ") == 2


@pytest.mark.slow
@pytest.mark.parametrize("ragged", ["m", "k"])
def test_one_graph_serves_all_sizes(ragged):
    calls = operands(ragged, [80, 0, 16, 32]), operands(ragged, [16, 272, 32])
    assert f"ragged_{ragged}" in check_rewrite(gelu, v1, *calls, dynamic=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "matmul", "tensors", "kernel"),
    [
        *((gelu, v1, lambda ragged=ragged: operands(ragged), "gelu") for ragged in ("m", "k", "")),
        (packed_gate, fast, lambda: operands("k"), "silu_mul"),
        (gathered_gate, fast, gate_tensors, "silu_mul"),
        (gathered_gate, v1, gate_tensors, "silu_mul"),
    ],
    ids=["rows", "depth", "batches", "gate along K", "gathered gate", "gathered gate, full"],
)
def test_on_our_kernels(device, program, matmul, tensors, kernel):
    with kernels_run(device) as names:
        check(program, matmul, tensors(), device=device)
    assert f"bufops_scaled_grouped_mm_{kernel}" in names


def reasons(fn):
    with mock.patch.object(graphs._Interpreter, "run", return_value=[None]):
        return [site.reason for site in rewritten(fn)[0].sites]


def test_ragged_columns_stay_with_pytorch_and_say_so():
    a, b, of_a, of_b, offsets = operands("m")
    assert reasons(lambda: v1(b.mT, a.T, of_b, of_a, offsets)) == [
        "a grouped matmul with ragged columns stays with PyTorch"
    ]


@needs_v2
@pytest.mark.parametrize("recipe", [ScalingType.TensorWise, ScalingType.BlockWise1x128], ids=str)
def test_other_scales_stay_with_pytorch_and_say_so(recipe):
    tensors, value = operands("m"), recipe.value
    assert reasons(lambda: v2(*tensors, value)) == ["an FP8 matmul with such scales stays with PyTorch"]


def test_batches_race_pytorchs_grouped_matmul():
    a, b, of_a, of_b = operands("")
    with scaled_grouped_mm_on_the_cpu():
        got = library_call(Fp8(b.dtype, 0, LINE, LINE), a, b[..., :72])()
    assert_right(got[..., :72], scaled_grouped_product(a, b, of_a**0, of_b**0)[..., :72])
