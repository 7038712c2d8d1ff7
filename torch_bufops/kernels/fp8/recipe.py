"""What the quantizing kernels compute, in PyTorch's own operators."""

import itertools

import torch
import torch.nn.functional as F

from ...epilogue.fp8 import as_movable
from . import casts

Tensor = torch.Tensor

E4M3 = torch.float8_e4m3fn
ALIGNMENT = casts.ALIGNMENT.value
GROUP_UNIT = 128  # a K step, so that padding a group to it costs the matmul nothing, and its loads are whole lines


def scaled_cast(matrix: Tensor, factors: Tensor, dtype: torch.dtype) -> Tensor:
    """What the cast computes for one layout. `factors` is a column."""
    largest = torch.finfo(dtype).max
    return (matrix.float() * factors).clamp(-largest, largest).to(dtype)


def transposed_and_padded(matrix: Tensor) -> Tensor:
    return F.pad(matrix.T, (0, -len(matrix) % ALIGNMENT))


def factors_and_scales(maxima: Tensor) -> tuple[Tensor, Tensor]:
    """What takes each maximum to the largest FP8 number, and back. A row with infinity or NaN gives NaN products.

    Scales are rounded to bfloat16, as torchao's are, so a weight gets the same FP8 values as there and quality that was
    measured with one holds for the other. Inductor would drop a cast, and so the rounding is done on the bits.
    """
    bits = (maxima.float().clamp(min=casts.SMALLEST_MAXIMUM.value) * (1 / casts.LARGEST.value)).view(torch.int32)
    scales = ((bits.clamp(max=casts.BITS_OF_INFINITY.value) + 0x8000) & -0x10000).view(torch.float32)
    return scales.reciprocal(), scales


def quantized(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The contiguous FP8 matrix, and a column with the scale of each row."""
    factors, scales = factors_and_scales(matrix.abs().amax(1, keepdim=True))
    return scaled_cast(matrix, factors, E4M3).contiguous(), scales


def quantized_groups(matrix: Tensor, index: Tensor | None, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The transposed groups of rows, side by side in FP8; the scales of their rows; and where each ends.

    With an `index` the rows are those that it picks, and zeros for -1. Groups are padded to a multiple of GROUP_UNIT.
    An empty one gets one unit, so that no matmul is asked for a sum of nothing.
    """
    parts = []
    for start, end in itertools.pairwise([0, *offsets.tolist()]):
        rows = matrix[start:end] if index is None else matrix[index[start:end]].where(index[start:end, None] >= 0, 0)
        parts.append(quantized(F.pad(rows.T, (0, -len(rows) % GROUP_UNIT if len(rows) else GROUP_UNIT))))
    values, scales = zip(*parts, strict=True)
    ends = offsets.new_tensor(list(itertools.accumulate(each.shape[1] for each in values)))
    return torch.cat(list(map(as_movable, values)), 1).view(E4M3), torch.stack(scales).squeeze(2), ends
