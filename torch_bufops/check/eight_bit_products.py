"""Hopper's FP8 MMAs, which sum with fewer bits than fp32 has.

One instruction takes 32 exact products and the accumulator. It aligns them all to the largest exponent among them,
drops what lies more than 13 bits below it, adds them, and cuts the sum to 13 bits of fraction as well.
"""

import numpy as np

from .formats import NarrowFloat, format_of
from .intrinsics import Function
from .ir import Op

DEPTH, FRACTION_BITS = 32, 13
_KEPT_BITS = np.uint32(0xFFFFFFFF << (23 - FRACTION_BITS) & 0xFFFFFFFF)
_OF_ZERO = -50  # an exponent below that of any product


def eight_bit_product(op: Op) -> Function:
    """`a @ b + c`, for `c` an array or None."""
    formats, target = [format_of(each) for each in op.types[:2]], format_of(op.types[-1])
    least_a, least_b = (each.min_exponent for each in formats if isinstance(each, NarrowFloat))
    interval = int(op.attribute("maxNumImpreciseAcc") or 0)

    def summed(a: np.ndarray, b: np.ndarray, total: np.ndarray) -> np.ndarray:
        of_a, of_b = _exponents(a.T, least_a)[:, :, None], _exponents(b, least_b)[:, None, :]
        for start in range(0, len(b), DEPTH):
            step = slice(start, start + DEPTH)
            top = np.maximum((of_a[step] + of_b[step]).max(0), _exponents(total, _OF_ZERO))
            unit = np.ldexp(np.float32(1), FRACTION_BITS - top)
            terms = a.T[step, :, None] * b[step, None, :]
            terms *= unit
            total = (np.trunc(terms, out=terms).sum(0) + np.trunc(total * unit)) / unit
            total = (total.view(np.uint32) & _KEPT_BITS).view(np.float32)
        return total

    def multiply(a: np.ndarray, b: np.ndarray, c: np.ndarray | None) -> np.ndarray:
        zeros = np.zeros((len(a), b.shape[1]), np.float32)
        total = zeros if c is None else c
        if interval > len(b):
            return target.round(summed(a, b, total))
        # Triton then starts each interval from zero, and adds its sum in fp32.
        for start in range(0, len(b), width := max(interval, DEPTH)):
            total = total + summed(a[:, start : start + width], b[start : start + width], zeros)
        return target.round(total)

    return multiply


def _exponents(values: np.ndarray, least: int) -> np.ndarray:
    """A subnormal has the least exponent of its format."""
    return np.where(values == 0, _OF_ZERO, np.maximum(np.frexp(values)[1] - 1, least)).astype(np.int8, order="C")
