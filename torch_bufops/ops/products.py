"""Bring a public operator's matmul and its addends into the form that a kernel takes."""

import itertools

import torch

from ..epilogue.fp8 import FP8_DTYPES
from ..epilogue.spec import MATMUL_DTYPES, Operand
from ..kernels.hopper import is_hopper
from ..runtime.tuning import Policy
from . import switches

Tensor = torch.Tensor


def runs_kernels(op: str, a: Tensor, simulate: bool = False) -> bool:
    """Otherwise the operator runs through ATen."""
    if a.dtype not in (*MATMUL_DTYPES, *FP8_DTYPES):
        return False
    if is_hopper(a.device) or (a.device.type == "cpu" and (simulate or switches.is_set("simulate"))):
        return True
    if switches.is_set("strict"):
        raise RuntimeError(
            f"bufops.{op}: BUFOPS_STRICT is set, and the tensors are on {a.device}; "
            "kernels need a Hopper GPU, or BUFOPS_SIMULATE=1 on the CPU"
        )
    return False


def policy(dynamic: str = "bmnk") -> Policy:
    forced = switches.is_set("force") or switches.is_set("strict")
    return Policy(dynamic, forced, timed=not torch.are_deterministic_algorithms_enabled())


class Product:
    """`a @ b` with at most one batch dimension."""

    def __init__(self, a: Tensor, b: Tensor, *addends: Tensor | None) -> None:
        self.shape = (*a.shape[:-1], b.shape[-1])
        if b.dim() == 2:
            letters, self.operands = "m" * (a.dim() - 1) + "n", [a.flatten(0, -2), b]
        else:
            letters, self.operands = "b" * (a.dim() - 2) + "mn", [a.flatten(0, -3), b.flatten(0, -3)]
        self.batch = "b" if b.dim() > 2 else ""
        viewed = [None if each is None else _along_axes(each.expand(self.shape), letters) for each in addends]
        self.operands += [each[0] for each in viewed if each]
        self.addends = [each and Operand(each[0].dtype, each[1]) for each in viewed]


def _along_axes(addend: Tensor, letters: str) -> tuple[Tensor, str]:
    """View an expanded addend with as few dimensions as its strides allow, and name the axis of each."""
    sizes: list[int] = []
    strides: list[int] = []
    axes = ""
    dimensions = zip(letters, addend.shape, addend.stride(), strict=True)
    for letter, group in itertools.groupby(dimensions, key=lambda dimension: dimension[0]):
        parts = [(size, stride) for _, size, stride in group if size != 1]
        for size, stride in parts if any(stride for _, stride in parts) else ():
            if axes.endswith(letter) and strides[-1] == size * stride:
                sizes[-1], strides[-1] = sizes[-1] * size, stride
            else:
                sizes, strides, axes = [*sizes, size], [*strides, stride], axes + letter
    return addend.as_strided(sizes, strides) if addend.numel() else addend.new_empty(sizes), axes
