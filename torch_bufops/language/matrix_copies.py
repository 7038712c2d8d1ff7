"""Descriptors of the instructions that move whole matrices between shared memory and a warp's registers."""

from dataclasses import dataclass
from typing import NamedTuple

from ..toolchain.frontend import to_python

Basis = tuple[int, int]  # the row and column that one bit of a register or lane number adds


class Fragment(NamedTuple):
    """Where one matrix lies in a warp. Its rows in memory are 16 bytes long."""

    registers: tuple[Basis, ...]
    lanes: tuple[Basis, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(2 * max(steps) for steps in zip(*self.registers, *self.lanes, strict=True))


class _Form(NamedTuple):
    bits: int
    matrices: tuple[int, ...]
    unpack: tuple[int | None, ...]
    capability: int
    fragments: dict[bool, Fragment | None]  # by `transpose`; None where Gluon cannot emit the instruction


_ACROSS = ((0, 1), (0, 2), (0, 4))
_HOPPER = _Form(
    16,
    (1, 2, 4),
    (None,),
    90,
    {
        False: Fragment(((0, 1),), ((0, 2), (0, 4), (1, 0), (2, 0), (4, 0))),
        True: Fragment(((1, 0),), ((2, 0), (4, 0), *_ACROSS)),
    },
)
_BYTE_LOAD = Fragment(((1, 0), (2, 0), (0, 8)), ((4, 0), (8, 0), *_ACROSS))
_BYTE_STORE = Fragment(((1, 0), (0, 8)), ((2, 0), (4, 0), *_ACROSS))
_FORMS = {
    "ldmatrix": {
        (8, 8): _HOPPER,
        (8, 16): _Form(8, (1, 2, 4), (None, 4, 6), 100, {False: None}),
        (16, 8): _Form(8, (2, 4), (None, 4, 6), 100, {True: None}),
        (16, 16): _Form(8, (1, 2), (None, 4, 6), 100, {True: _BYTE_LOAD}),
    },
    "stmatrix": {
        (8, 8): _HOPPER,
        (16, 8): _Form(8, (1, 2, 4), (None,), 100, {True: _BYTE_STORE}),
    },
}


@dataclass(frozen=True)
class matrix_copy:
    """One instruction moves `matrices` matrices of `shape`. `unpack` is the width in memory of narrower elements."""

    shape: tuple[int, int] = (8, 8)
    matrices: int = 4
    transpose: bool = False
    unpack: int | None = None

    def __post_init__(self) -> None:
        vars(self).update({name: to_python(value) for name, value in vars(self).items()})
        forms = _FORMS[self._name]
        if self.shape not in forms:
            raise ValueError(f"{self._name}: shape is {self.shape}, and must be one of {list(forms)}")
        choices = {"matrices": self._form.matrices, "transpose": self._form.fragments, "unpack": self._form.unpack}
        for name, allowed in choices.items():
            value = getattr(self, name)
            if not any(value == each and type(value) is type(each) for each in allowed):
                options = " or ".join(map(str, allowed))
                raise ValueError(f"{self._name} of shape {self.shape}: {name} is {value}, and must be {options}")

    @property
    def bits(self) -> int:
        """The width of an element in registers."""
        return self._form.bits

    @property
    def capability(self) -> int:
        """The first GPU that has the instruction and that this package supports: 90 or 100."""
        return self._form.capability

    @property
    def fragment(self) -> Fragment:
        fragment = self._form.fragments[self.transpose]
        if self.unpack:
            raise NotImplementedError(f"{self}: Gluon has no load that unpacks {self.unpack}-bit elements")
        if fragment is None:
            raise NotImplementedError(f"{self}: Gluon has no load of this shape; its 8-bit load is 16x16, transposed")
        return fragment

    def __str__(self) -> str:
        """The instruction, spelled as in PTX."""
        element = f"b8x16.b{self.unpack}x16_p{128 - 16 * self.unpack}" if self.unpack else f"b{self.bits}"
        form = f"m{self.shape[0]}n{self.shape[1]}.x{self.matrices}{'.trans' if self.transpose else ''}"
        return f"{self._name}.sync.aligned.{form}.shared.{element}"

    @property
    def _name(self) -> str:
        return "stmatrix" if isinstance(self, stmatrix) else "ldmatrix"

    @property
    def _form(self) -> _Form:
        return _FORMS[self._name][self.shape]


@dataclass(frozen=True)
class ldmatrix(matrix_copy):
    """A copy for `to_tensor`."""


@dataclass(frozen=True)
class stmatrix(matrix_copy):
    """A copy for `to_buffer`."""
