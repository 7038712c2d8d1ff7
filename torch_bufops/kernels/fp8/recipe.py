"""What the quantizing kernels compute, in PyTorch's own operators."""

import torch
import torch.nn.functional as F

from . import casts

Tensor = torch.Tensor

E4M3 = torch.float8_e4m3fn
ALIGNMENT = casts.ALIGNMENT.value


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
