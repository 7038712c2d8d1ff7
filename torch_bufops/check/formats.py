"""Element types: how each lies in memory, is held in a register, and rounds.

A register holds a float narrower than 32 bits as the float32 of the same value, an integer as signed, and a pointer
as an int64 address. Scalar integers are Python ints.
"""

from typing import Any

import numpy as np

from .faults import unsupported
from .ir import Type


class Format:
    """A type that NumPy has."""

    def __init__(self, held: type) -> None:
        self.held: np.dtype = np.dtype(held)
        self.size = self.held.itemsize
        self.is_float = self.held.kind == "f"

    @property
    def raw(self) -> np.dtype:
        return np.dtype(f"u{self.size}")

    def round(self, values: Any) -> Any:
        return np.asarray(values).astype(self.held, copy=False)

    def encode(self, values: Any) -> np.ndarray:
        return np.asarray(values, self.held).view(self.raw)

    def decode(self, bits: np.ndarray) -> np.ndarray:
        """Always a copy: a register does not change with the memory it came from."""
        return bits.view(self.held).copy(order="K")

    def scalar(self, value: Any) -> Any:
        return self.held.type(value) if self.is_float else np.asarray(value).item()


class _Bool(Format):
    def decode(self, bits: np.ndarray) -> np.ndarray:
        return bits != 0


class NarrowFloat(Format):
    def __init__(self, size: int, mantissa_bits: int, min_exponent: int, largest: float) -> None:
        super().__init__(np.float32)
        self.size = size
        self.mantissa_bits = mantissa_bits
        self.min_exponent = min_exponent
        self.largest = largest

    def quantize(self, values: Any, to_integer: np.ufunc) -> np.ndarray:
        """Rounds to this precision with an unlimited exponent above."""
        wide = np.asarray(values, np.float64)
        exponent = np.maximum(np.frexp(wide)[1] - 1, self.min_exponent) - self.mantissa_bits
        return np.ldexp(to_integer(np.ldexp(wide, -exponent)), exponent)

    def round_toward_zero(self, values: Any) -> np.ndarray:
        clipped = np.clip(self.quantize(values, np.trunc), -self.largest, self.largest)
        return np.where(np.isinf(values), values, clipped).astype(np.float32)


class _Half(NarrowFloat):
    def round(self, values: Any) -> np.ndarray:
        return np.asarray(values).astype(np.float16).astype(np.float32)

    def encode(self, values: Any) -> np.ndarray:
        return np.asarray(values).astype(np.float16).view(np.uint16)

    def decode(self, bits: np.ndarray) -> np.ndarray:
        return bits.view(np.float16).astype(np.float32)


class _BrainFloat(NarrowFloat):
    def round(self, values: Any) -> np.ndarray:
        values = np.asarray(values)
        if values.dtype != np.float32:  # going through float32 would round twice
            return self.quantize(values, np.rint).astype(np.float32)
        bits = values.view(np.uint32)
        rounded = ((bits + (((bits >> 16) & 1) + 0x7FFF)) & 0xFFFF0000).view(np.float32)
        is_nan = np.isnan(values)
        return np.where(is_nan, np.float32("nan"), rounded) if is_nan.any() else rounded

    def encode(self, values: Any) -> np.ndarray:
        return (np.asarray(values, np.float32).view(np.uint32) >> 16).astype(np.uint16)

    def decode(self, bits: np.ndarray) -> np.ndarray:
        wide = bits.astype(np.uint32)
        wide <<= 16
        return wide.view(np.float32)


class _Float8(NarrowFloat):
    def __init__(self, mantissa_bits: int, min_exponent: int, largest: float, has_infinity: bool) -> None:
        super().__init__(1, mantissa_bits, min_exponent, largest)
        exponent, mantissa = np.divmod(np.arange(128), 1 << mantissa_bits)
        significand = mantissa / (1 << mantissa_bits) + (exponent > 0)
        magnitudes = np.ldexp(significand, np.maximum(exponent - 1, 0) + min_exponent).astype(np.float32)
        finite = int((magnitudes <= largest).sum())
        magnitudes[finite:] = np.nan
        if has_infinity:
            magnitudes[finite] = np.inf
        self.table = np.concatenate([magnitudes, -magnitudes])

    def round(self, values: Any) -> np.ndarray:
        """Saturates, as the `cvt.satfinite` that Triton emits does."""
        return np.clip(self.quantize(values, np.rint), -self.largest, self.largest).astype(np.float32)

    def encode(self, values: Any) -> np.ndarray:
        magnitude = np.where(np.isnan(values), 127, np.searchsorted(self.table[:128], np.abs(values)))
        return (magnitude + 128 * np.signbit(values)).astype(np.uint8)

    def decode(self, bits: np.ndarray) -> np.ndarray:
        return self.table[bits]


FORMATS: dict[str, Format] = {
    "i1": _Bool(np.bool_),
    "i8": Format(np.int8),
    "i16": Format(np.int16),
    "i32": Format(np.int32),
    "i64": Format(np.int64),
    "index": Format(np.int64),
    "f32": Format(np.float32),
    "f64": Format(np.float64),
    "f16": _Half(2, 10, -14, 65504.0),
    "bf16": _BrainFloat(2, 7, -126, (2 - 2.0**-7) * 2.0**127),
    "f8E4M3FN": _Float8(3, -6, 448.0, has_infinity=False),
    "f8E5M2": _Float8(2, -14, 57344.0, has_infinity=True),
}


def format_of(element: Type | str) -> Format:
    name = element.element if isinstance(element, Type) else element
    if name.startswith("ptr<"):
        return FORMATS["i64"]
    if name not in FORMATS:
        raise unsupported(f"the type {name}")
    return FORMATS[name]


def unsigned(values: np.ndarray) -> np.ndarray:
    return values.view(f"u{values.itemsize}")
