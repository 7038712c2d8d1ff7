"""What a spec says of a product of FP8 operands."""

from typing import NamedTuple

import torch
from torch.nn.functional import ScalingType

FP8_DTYPES = (torch.float8_e4m3fn, torch.float8_e5m2)
SCALE_BLOCK = 128
INTERVALS = (128, 256)

# What one scale of an operand stands for. A line is a row of `a` or a column of `b`.
TENSOR, LINE = "tensor", "line"  # these do not change along K, so the epilogue's program applies them
STRIP, BLOCK = "strip", "block"  # one line, or SCALE_BLOCK lines, by one interval of K; the main loop applies them
RECIPES = {  # PyTorch's names for them
    TENSOR: ScalingType.TensorWise,
    LINE: ScalingType.RowWise,
    STRIP: ScalingType.BlockWise1x128,
    BLOCK: ScalingType.BlockWise128x128,
}


class Fp8(NamedTuple):
    """The tensor cores keep 14 bits of an FP8 sum, so after each `interval` of K their sum is added to one in fp32.

    With an interval of 0, which is fast accumulation, they sum all of K.

    Block scales are float32 matrices that lie as their operands do: [rows or blocks, intervals] for `a`, and
    [intervals, columns or blocks] for `b`.
    """

    b_dtype: torch.dtype
    interval: int
    a_scales: str = TENSOR
    b_scales: str = TENSOR

    @property
    def has_blocks(self) -> bool:
        return self.a_scales in (STRIP, BLOCK)

    @property
    def is_valid(self) -> bool:
        kinds, intervals = ({STRIP, BLOCK}, INTERVALS) if self.has_blocks else ({TENSOR, LINE}, (0, *INTERVALS))
        return self.b_dtype in FP8_DTYPES and self.interval in intervals and {self.a_scales, self.b_scales} <= kinds


def full_interval(result: torch.dtype) -> int:
    """For full accumulation with no block scales. What 256 of K lose lies far below the rounding to bfloat16."""
    return max(INTERVALS) if result == torch.bfloat16 else min(INTERVALS)


def as_movable(tensor: torch.Tensor) -> torch.Tensor:
    """FP8 as bytes, for which PyTorch has every operator that only moves elements. A zero byte is a zero."""
    return tensor.view(torch.uint8) if tensor.dtype in FP8_DTYPES else tensor


def lines_per_scale(kind: str) -> int:
    return SCALE_BLOCK if kind == BLOCK else 1


def spread(scales: torch.Tensor, kind: str, interval: int, lines: torch.Tensor, depth: int) -> torch.Tensor:
    """From block scales with K along the last axis, the scale of each element of the given `lines`."""
    return scales[lines // lines_per_scale(kind)].repeat_interleave(interval, 1)[:, :depth]
