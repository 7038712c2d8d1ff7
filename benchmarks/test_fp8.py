"""FP8 GEMMs against PyTorch's: dense and grouped, bare and with SwiGLU as their epilogue."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from compiling import compiled
from support.fp8 import dequantized, operand, scaled_grouped_product, scales
from support.kernels import kernels_run
from test_experts import offsets_for

DEVICE = "cuda"
SHAPES = [(8192, 14336, 4096), (8192, 4096, 14336), (8192, 2048, 2048)]  # M, N, K
# Rows in all, groups, N and K.
GROUPED_SHAPES = [(16384, 8, 14336, 4096), (65536, 128, 1536, 2048), (65536, 128, 2048, 768)]
ALL = 2**14
# The lines and the K for which one scale of `a` and of `b` stands, and whether accumulation is fast.
RECIPES = {
    "rowwise-fast": ((1, ALL), (1, ALL), True),
    "rowwise-full": ((1, ALL), (1, ALL), False),
    "tensorwise-full": ((ALL, ALL), (ALL, ALL), False),
    "blockwise": ((1, 128), (128, 128), False),
}
EPILOGUES = {"bare": (lambda x: x, 0.95), "swiglu": (lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1], 1.0)}


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)))
def test_scaled_mm(contest, shape, recipe, epilogue):
    (m, n, k), (*shares, fast), (finish, lowest) = shape, RECIPES[recipe], EPILOGUES[epilogue]
    a, w = (operand(lines, k).to(DEVICE) for lines in (m, n))
    # The layouts that cuBLAS asks for: rows innermost for `a`, and K for `b`.
    of_a = scales(-(-k // shares[0][1]), -(-m // shares[0][0])).to(DEVICE).T
    of_w = scales(-(-n // shares[1][0]), -(-k // shares[1][1])).to(DEVICE)

    def layer(a, w, of_a, of_w):
        return finish(torch._scaled_mm(a, w.T, of_a, of_w.T, out_dtype=torch.bfloat16, use_fast_accum=fast))

    build = partial(compiled, layer, a, w, of_a, of_w)
    ours, theirs = build(backend="bufops", options={"bufops.force": True}), build(backend="inductor")
    ours()
    with kernels_run(DEVICE) as names:
        got = ours()
    assert names[0].startswith("bufops_scaled_mm")
    exact = finish(_exact(a[:128], of_a[:128], shares[0]) @ _exact(w, of_w, shares[1]).T)
    assert torch.dist(got[:128].double(), exact) <= 2 * torch.dist(layer(a, w, of_a, of_w)[:128].double(), exact)
    contest(ours, {"inductor": theirs}, lowest, repeats=1)


@pytest.mark.parametrize("spread", ["even", "skewed"])
@pytest.mark.parametrize("ragged", ["rows", "depth"])
@pytest.mark.parametrize("shape", GROUPED_SHAPES, ids=lambda shape: "x".join(map(str, shape)))
def test_scaled_grouped_mm(contest, shape, ragged, spread):
    """With the accumulation that the option gives each."""
    (rows, groups, n, k), by_rows = shape, ragged == "rows"
    offsets = 2 * offsets_for(rows // 2, groups, spread)  # multiples of 16
    if by_rows:
        a, b, of_a, of_b = operand(rows, k), operand(groups * n, k).view(groups, n, k), scales(rows), scales(groups, n)
    else:
        a, b, of_a, of_b = operand(k, rows), operand(n, rows), scales(groups * k), scales(groups * n)
    tensors = [each.to(DEVICE) for each in (a, b.mT, of_a, of_b, offsets)]

    def matmul(*tensors):
        return torch._scaled_grouped_mm(*tensors, use_fast_accum=by_rows)

    ours = compiled(matmul, *tensors, backend="bufops", options={"bufops.force": True})
    ours()
    with kernels_run(DEVICE) as names:
        got = ours()[..., :64].double()
    assert "bufops_scaled_grouped_mm" in names
    a, b, of_a, of_b, _ = tensors
    exact = scaled_grouped_product(a, b[..., :64], of_a, of_b.view(groups, n)[:, :64].contiguous(), offsets)
    assert torch.dist(got, exact) <= 2 * torch.dist(matmul(*tensors)[..., :64].double(), exact)
    contest(ours, {"_scaled_grouped_mm": partial(matmul, *tensors)}, EPILOGUES["bare"][1], repeats=1)


def _exact(matrix, scale, shares):
    return dequantized(matrix, scale, *map(min, shares, matrix.shape))
