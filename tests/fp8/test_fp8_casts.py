"""The kernels that quantize a matrix."""

import pytest
import torch
from support.fp8 import CASTS_BY_DEFINITION, E4M3, E5M2
from support.groups import offsets_of, spans
from support.kernels import kernels_run, random

from torch_bufops.kernels.fp8.cast_templates import GroupsTemplate
from torch_bufops.ops.fp8_casts import cast_both_ways, quantize_groups, quantize_rows, tile_maxima
from torch_bufops.runtime.template import Policy
from torch_bufops.runtime.views import View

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
@pytest.mark.parametrize("columns", [4096, 8208, 28672])
def test_long_rows(device, columns, dtype):
    matrix = random(5, columns, device=device, dtype=dtype)
    matrix[1], matrix[2, -1] = 0, 1e30
    for ours, wanted in zip(quantize_rows(matrix), CASTS_BY_DEFINITION[quantize_rows](matrix), strict=True):
        assert torch.equal(ours.float(), wanted.float())


GROUPS = {"uneven": [3, 0, 129, 128, 0, 20], "one takes all": [0, 300, 0], "all empty": [0, 0], "many": [2] * 140}


@pytest.mark.parametrize("gathers", [False, True], ids=["plain", "gathered"])
@pytest.mark.parametrize(
    ("sizes", "layout"),
    [
        *((name, "contiguous") for name in list(GROUPS)[:3]),
        *(pytest.param("uneven", name, marks=pytest.mark.slow) for name in list(LAYOUTS)[1:4]),
        pytest.param("many", "contiguous", marks=pytest.mark.slow),
    ],
)
def test_groups_are_transposed_exactly(device, sizes, layout, gathers):
    matrix, offsets = LAYOUTS[layout](random(300, 288, device=device))[:, :80], offsets_of(GROUPS[sizes], device)
    matrix[1, 1], matrix[140, 2], matrix[-1], matrix[:, 3] = torch.inf, torch.nan, torch.nan, 0
    index = torch.randint(-1, 200, (600,), dtype=torch.int32).to(device)[::2] if gathers else None
    with kernels_run(device) as names:
        got = quantize_groups(matrix, index, offsets)
    wanted = CASTS_BY_DEFINITION[quantize_groups](matrix, index, offsets)
    assert names == ["bufops_fp8_groups"] and got[0].shape == wanted[0].shape and torch.equal(got[2], wanted[2])
    torch.testing.assert_close(dequantized_groups(*got), dequantized_groups(*wanted), rtol=0, atol=0, equal_nan=True)


def dequantized_groups(values, scales, ends):
    return torch.cat(
        [values[:, span].float() * scale[:, None] for span, scale in zip(spans(ends), scales, strict=True)], 1
    )


def test_bad_offsets_reach_no_stray_memory():
    """The matmul that takes the same offsets asserts."""
    offsets = torch.tensor([2**31 - 1, -(2**31), 300, 0, 300, 0, 500], dtype=torch.int32)
    assert quantize_groups(random(300, 16), None, offsets)[1].isfinite().all()


@pytest.mark.parametrize("gathers", [False, True], ids=["plain", "gathered"])
def test_the_tuner_checks_the_groups(device, gathers):
    matrix, offsets = random(150, 80, device=device), offsets_of([100, 0, 50], device)
    index = [offsets.new_zeros(200)] if gathers else []
    tensors = matrix, offsets, *quantize_groups(matrix, index[0] if gathers else None, offsets), *index
    template = GroupsTemplate(tuple(View.of(*each) for each in enumerate(tensors)), matrix.device, Policy())
    assert template.agrees(*template.candidates())
