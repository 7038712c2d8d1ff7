"""The activations that `gemm` names: as PyTorch functions, as epilogue programs, and their derivatives."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F

from ..epilogue.builder import Builder, Value

aten = torch.ops.aten


@dataclass(frozen=True)
class Activation:
    apply: Callable[[torch.Tensor], torch.Tensor]
    build: Callable[[Builder, Value], Value]
    backward: Callable[[torch.Tensor, torch.Tensor], torch.Tensor]  # of the gradient and the input

    def input_gradient(
        self, of_result: torch.Tensor | None, of_input: torch.Tensor | None, x: torch.Tensor
    ) -> torch.Tensor | None:
        """For an operator that returns both the result and the input `x`, either of which may lack a gradient."""
        if of_result is None:
            return of_input
        through = self.backward(of_result, x)
        return through if of_input is None else of_input + through


def _build_gelu(build: Builder, x: Value) -> Value:
    return build("mul", x, build("normal_cdf", x))


def _build_gelu_tanh(build: Builder, x: Value) -> Value:
    # (1 + tanh(u)) / 2 = sigmoid(2u)
    scale = 2 * math.sqrt(2 / math.pi)
    slope = build("add", build("mul", build("mul", x, x), 0.044715 * scale), scale)
    return build("mul", x, build("sigmoid", build("mul", x, slope)))


def _silu_backward(gradient: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    if not torch.is_grad_enabled():
        return aten.silu_backward(gradient, x)  # this one has no derivative of its own
    gate = x.sigmoid()
    return gradient * gate * (1 + x * (1 - gate))


ACTIVATIONS = {
    "none": Activation(lambda x: x, lambda build, x: x, lambda gradient, x: gradient),
    "relu": Activation(F.relu, lambda build, x: build("maximum", x, 0), partial(aten.threshold_backward, threshold=0)),
    "gelu": Activation(F.gelu, _build_gelu, aten.gelu_backward),
    "gelu_tanh": Activation(
        partial(F.gelu, approximate="tanh"), _build_gelu_tanh, partial(aten.gelu_backward, approximate="tanh")
    ),
    "silu": Activation(F.silu, lambda build, x: build("mul", x, build("sigmoid", x)), _silu_backward),
}
