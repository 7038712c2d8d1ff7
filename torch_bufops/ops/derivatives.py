"""Operators that compute gradients, and so have none of their own."""

from collections.abc import Callable
from typing import Any

import torch

from ..toolchain.autograd import Derivative, needs_derivative, redispatch
from ..toolchain.torch_private import below_autograd
from ..toolchain.tracing import tensors_in


class _DeadEnd(Derivative):
    @staticmethod
    def forward(ctx: Any, name: str, call: Callable[[], Any], *tensors: torch.Tensor) -> Any:
        ctx.public_name = name
        results = redispatch(call)
        return tuple(results) if isinstance(results, list) else results

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise no_second_derivative(ctx.public_name)


def no_second_derivative(name: str) -> RuntimeError:
    return RuntimeError(f"bufops.{name}: its gradients cannot be differentiated; use PyTorch's own operators for that")


def final_derivative(name: str, op: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """The autograd kernel of an operator that computes gradients. `once_differentiable` would let them be constants."""
    tensors = tensors_in(list(arguments))
    if needs_derivative(*tensors):
        return _DeadEnd.apply(name, lambda: op(*arguments, **options), *tensors)
    with below_autograd():
        return op(*arguments, **options)
