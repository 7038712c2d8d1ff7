"""The kernels that quantize a matrix."""

import pytest
import torch
from support.fp8 import CASTS_BY_DEFINITION, E4M3, E5M2
from support.kernels import kernels_run, random

from torch_bufops.ops.fp8_casts import cast_both_ways, quantize_rows, tile_maxima

LAYOUTS = {
    "contiguous": lambda x: x[:, :272].contiguous(),
    "a slice": lambda x: x[:, 8:280],
    "misaligned": lambda x: x[:, 1:273],
    "column-major": lambda x: x[:, :272].T.contiguous().T,
    "one row": lambda x: x[:1, :16],
}
CASES = [(torch.bfloat16, name, E4M3) for name in LAYOUTS]
CASES += [
    pytest.param(*each, marks=pytest.mark.slow)
    for each in ((torch.float32, "a slice", E5M2), (torch.float16, "contiguous", E4M3))
]


@pytest.mark.parametrize(("dtype", "layout", "target"), CASES, ids=str)
def test_maxima_and_casts_are_exact(device, dtype, layout, target):
    matrix = LAYOUTS[layout](random(139, 288, device=device, dtype=dtype))
    matrix[0, 1], matrix[-1, 2], matrix[len(matrix) // 2, 3] = torch.inf, torch.nan, -0.0
    of_rows, of_columns = (300 * torch.rand(size, 1).to(device) for size in matrix.shape)  # so that some saturate
    calls = [
        (quantize_rows, matrix),
        (tile_maxima, matrix),
        *((cast_both_ways, matrix, of_columns, each, target) for each in (of_rows, None)),
    ]
    with kernels_run(device) as names:
        results = [op(*arguments) for op, *arguments in calls]
    assert names == ["bufops_fp8_rows", "bufops_fp8_maxima", "bufops_fp8_cast", "bufops_fp8_cast"]
    for (op, *arguments), got in zip(calls, results, strict=True):
        for ours, wanted in zip(got, CASTS_BY_DEFINITION[op](*arguments), strict=True):
            torch.testing.assert_close(ours.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("columns", [4096, 8208])
def test_long_rows(device, columns, dtype):
    matrix = random(5, columns, device=device, dtype=dtype)
    matrix[1], matrix[2, -1] = 0, 1e30
    for ours, wanted in zip(quantize_rows(matrix), CASTS_BY_DEFINITION[quantize_rows](matrix), strict=True):
        assert torch.equal(ours.float(), wanted.float())
