"""A call of `scaled_dot_product_attention`: its arguments, and the kernel that PyTorch picks for them."""

from __future__ import annotations

import contextlib
import enum
import warnings
from dataclasses import dataclass, fields
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg
from torch.nn.attention import SDPBackend, sdpa_kernel

from .internals import Untraceable, example, faking, statically_known_true, trace_to_aten

ALIGNMENT_BYTES = 16


class Kernel(enum.Enum):
    NONE = "no kernel"
    MATH = "the unfused float32 path"
    CUDNN = "cuDNN"
    FLASH = "flash attention"
    EFFICIENT = "memory-efficient attention"
    OTHER = "the device's own fused kernel"

    @property
    def is_fused(self) -> bool:
        return self not in (Kernel.NONE, Kernel.MATH)


@dataclass(frozen=True)
class Arguments:
    """In the function's own order. Each is a node, an example of one, or a constant."""

    query: Any
    key: Any
    value: Any
    attn_mask: Any = None
    dropout_p: Any = 0.0
    is_causal: Any = False
    scale: Any = None
    enable_gqa: Any = False

    @staticmethod
    def of(call: Node) -> Arguments:
        return Arguments(*call.args, **call.kwargs)

    def by_name(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def examples(self) -> Arguments:
        return Arguments(**map_arg(self.by_name(), example))

    def assign_to(self, call: Node) -> None:
        options = self.by_name()
        call.args = tuple(options.pop(name) for name in ("query", "key", "value"))
        call.kwargs = options


class KernelChooser:
    """Asks PyTorch's own dispatch, on fake tensors, so the answer holds for this device and release."""

    def __init__(self) -> None:
        self._answers: dict[str, Kernel] = {}

    def choose(
        self, examples: Arguments, dtype: torch.dtype, backends: tuple[tuple[SDPBackend, ...], bool] | None
    ) -> Kernel:
        """`dtype` is the call's result type, to which autocast converts its operands."""
        signature = repr(([_signature(value) for value in examples.by_name().values()], dtype, backends))
        if signature not in self._answers:
            selection = sdpa_kernel(list(backends[0]), backends[1]) if backends else contextlib.nullcontext()
            # The answer decides speed only, so a form that is tried and dropped must leave no guard behind.
            with selection, faking(examples.query, guards=False), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                self._answers[signature] = _dispatch(examples, dtype)
        return self._answers[signature]


def is_misaligned(tensor: torch.Tensor) -> bool:
    """Whether rows that a fused CUDA kernel would load in place start off a 16-byte boundary."""

    def is_ragged(count: Any) -> bool:
        return statically_known_true(count * tensor.element_size() % ALIGNMENT_BYTES != 0)

    # PyTorch pads a ragged head size into a new tensor.
    return not is_ragged(tensor.shape[-1]) and any(map(is_ragged, (tensor.storage_offset(), *tensor.stride()[:-1])))


def _signature(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.shape, value.stride(), value.storage_offset(), value.dtype, value.device, value.requires_grad
    return value


def _dispatch(examples: Arguments, dtype: torch.dtype) -> Kernel:
    def operand(value: Any) -> Any:
        if isinstance(value, torch.Tensor) and value.is_floating_point():
            return value.detach().to(dtype).requires_grad_(value.requires_grad)
        return value

    arguments = {name: operand(value) for name, value in examples.by_name().items()}
    try:
        _, calls = trace_to_aten(torch.nn.functional.scaled_dot_product_attention, (), arguments)
    except Untraceable:
        return Kernel.NONE
    for call in calls:
        if call.name.startswith("_scaled_dot_product_"):
            known = (Kernel.MATH, Kernel.CUDNN, Kernel.FLASH, Kernel.EFFICIENT)
            return next((kernel for kernel in known if kernel.name.lower() in call.name), Kernel.OTHER)
    return Kernel.MATH
