"""`bufops.scaled_gemm`: its numbers, its errors, and PyTorch's features around it."""

import io
import re

import pytest
import torch
import torch.nn.functional as F
from support.fp8 import E5M2, dequantized, operand, scales
from support.kernels import kernels_run
from torch.utils.flop_counter import FlopCounterMode

import torch_bufops  # noqa: F401

scaled_gemm = torch.ops.bufops.scaled_gemm
M, N, K = 136, 200, 592
ALL = 1024
# The lines and the K for which one scale stands, of `a` and of `b`.
FORMS = {
    "rows and columns": ((1, ALL), (1, ALL)),
    "tensor": ((ALL, ALL), (ALL, ALL)),
    "rows by tensor": ((1, ALL), (ALL, ALL)),
    "1x128 by 128x128": ((1, 128), (128, 128)),
    "1x256 by 128x256": ((1, 256), (128, 256)),
    "1x128 by 1x128": ((1, 128), (1, 128)),
    "128x128 by 1x256": ((128, 128), (1, 256)),
    "1x256 by columns": ((1, 256), (1, ALL)),
    "tensor by 128 columns": ((ALL, ALL), (128, ALL)),
}


def arguments(form="rows and columns", m=M, n=N, k=K):
    """The four tensors, and their exact product."""
    a, b = operand(m, k), operand(n, k)
    of_a, of_b = (
        scales(-(-len(x) // lines), -(-k // depth)) for x, (lines, depth) in zip((a, b), FORMS[form], strict=True)
    )
    return [a, b.T, of_a, of_b.T], dequantized(a, of_a, *FORMS[form][0]) @ dequantized(b, of_b, *FORMS[form][1]).T


def assert_right(got, exact):
    torch.testing.assert_close(got.cpu().double(), exact, rtol=2**-7, atol=0.005)


@pytest.mark.parametrize(
    "form", [pytest.param(each, marks=[pytest.mark.slow] * bool(i)) for i, each in enumerate(FORMS)]
)
def test_kernel(device, form):
    tensors, product = arguments(form)
    bias, residual = torch.randn(N), torch.randn(M, N).bfloat16()
    with kernels_run(device) as names:
        got = scaled_gemm(*(each.to(device) for each in (*tensors, bias, residual)), activation="gelu")
    assert names[0] == "bufops_scaled_gemm_bias_gelu_residual" and got.dtype == torch.bfloat16
    assert_right(got, F.gelu(product + bias) + residual)


@pytest.mark.slow
def test_kernel_on_odd_sizes_with_zeros_infinity_and_nan(device):
    a, b, of_a, of_b = operand(5, 77, E5M2), operand(9, 77).T, scales(5, 1), scales(1, 9)
    a[0], a[1, 3], a[2, 70] = 0, torch.inf, torch.nan
    with kernels_run(device) as names:
        got = scaled_gemm(*(each.to(device) for each in (a, b, of_a, of_b)), out_dtype=torch.float32)
    assert names == ["bufops_scaled_gemm"]
    exact = a.double() @ b.double() * of_a * of_b
    torch.testing.assert_close(got.cpu().double(), exact, rtol=0, atol=0.002, equal_nan=True)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("sizes", [(M, N, K), (1, 1, 100), (0, 8, 256), (8, 8, 0)], ids=str)
def test_through_aten(form, sizes):
    tensors, product = arguments(form, *sizes)
    assert_right(scaled_gemm(*tensors, out_dtype=torch.float16), product)


@pytest.mark.parametrize(
    ("index", "change", "words"),
    [
        (0, lambda a: a.bfloat16(), "a is torch.bfloat16; quantize it"),
        (0, lambda a: a.T.contiguous().T, "pass a.contiguous()"),
        (0, lambda a: a[None], "pass them as [M, K] and [K, N]"),
        (1, lambda b: b.contiguous(), "b.t().contiguous().t()"),
        (1, lambda b: b[1:], "K differs"),
        (2, lambda scale: scale[:, 0], "[136, 1] for each row, [136, 5] for each row and 128 of K, or [2, 5] for"),
        (2, lambda scale: scale.expand(-1, 4), "scale_a has shape [136, 4]"),
        (3, lambda scale: scale.T, "[1, 200] for each column, [5, 200] for each column and 128 of K, or [5, 2] for"),
        (3, lambda scale: scale.bfloat16(), "cast it to torch.float32"),
    ],
)
@pytest.mark.parametrize("place", ["cpu", "meta"])
def test_errors_name_the_fix(index, change, words, place):
    tensors = [each.to(place) for each in arguments()[0]]
    tensors[index] = change(tensors[index])
    with pytest.raises(RuntimeError, match=re.escape(words)):
        scaled_gemm(*tensors)


def test_gradients_of_the_addends_and_of_nothing_else():
    tensors, product = arguments()
    addends = [torch.randn(shape, requires_grad=True) for shape in ((N,), (M, N))]
    got = scaled_gemm(*tensors, *addends, activation="silu", out_dtype=torch.float32)
    weights, exact = torch.randn(M, N), (F.silu(product + addends[0]) + addends[1]).float()
    gradients = (torch.autograd.grad(each, addends, weights) for each in (got, exact))
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)
    tensors[2].requires_grad_()
    with pytest.raises(RuntimeError, match="no gradient for FP8 operands or their scales; detach them"):
        scaled_gemm(*tensors).sum().backward()


def test_flops_vmap_and_autocast():
    (a, b, of_a, of_b), product = arguments()
    with FlopCounterMode(display=False) as counter, torch.autocast("cpu", torch.float16):
        assert_right(scaled_gemm(a, b, of_a, of_b), product)
    assert counter.get_total_flops() == 2 * M * N * K
    got = torch.vmap(scaled_gemm, (0, None, 0, None))(a.view(2, -1, K), b, of_a.view(2, -1, 1), of_b)
    assert_right(got.flatten(0, 1), product)


@pytest.mark.parametrize("form", ["rows and columns", "1x128 by 128x128"])
def test_export_keeps_the_rows_dynamic(form):
    class Layer(torch.nn.Module):
        def forward(self, a, b, of_a, of_b):
            return scaled_gemm(a, b, of_a, of_b, activation="relu")

    rows, file = {0: torch.export.Dim("rows")}, io.BytesIO()
    program = torch.export.export(Layer(), tuple(arguments(form)[0]), dynamic_shapes=(rows, None, rows, None))
    assert "bufops.scaled_gemm" in str(program.graph)
    torch.export.save(program, file)
    tensors, product = arguments(form, m=300)
    assert_right(torch.export.load(file).module()(*tensors), product.relu())
