"""Autograd for kernels that run inside the dispatcher, under `torch.func` too. Its private names are here."""

from collections.abc import Callable
from typing import Any

import torch
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from ..toolchain.torch_private import below_autograd

under_torch_func = torch._C._are_functorch_transforms_active


def needs_derivative(*tensors: torch.Tensor | None) -> bool:
    given = [each for each in tensors if each is not None]
    if torch.is_grad_enabled() and any(each.requires_grad for each in given):
        return True
    return forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(each).tangent is not None for each in given)


class Derivative(_SingleLevelFunction):
    """Records one level of `torch.func`, as ATen's operators do: the dispatcher is already working through them."""

    _compiled_autograd_key = staticmethod(torch.autograd.Function._compiled_autograd_key)

    @classmethod
    def apply(cls, *arguments: Any) -> Any:
        with enable_single_level_autograd_function():
            return super().apply(*arguments)  # type: ignore[misc]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError("the bufops operators have no forward-mode derivatives; use reverse mode")


def redispatch(op: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """Call `op` from a Derivative's forward, which has switched autograd off for the outer levels too."""
    with torch.enable_grad(), forward_ad._set_fwd_grad_enabled(True), below_autograd():
        return op(*arguments, **options)


class _DeadEnd(Derivative):
    @staticmethod
    def forward(ctx: Any, name: str, call: Callable[[], Any], *tensors: torch.Tensor) -> Any:
        ctx.public_name = name
        return redispatch(call)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise no_second_derivative(ctx.public_name)


def no_second_derivative(name: str) -> RuntimeError:
    return RuntimeError(f"bufops.{name}: its gradients cannot be differentiated; use PyTorch's own operators for that")


def final_derivative(name: str, op: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """The autograd kernel of an operator that computes gradients. `once_differentiable` would let them be constants."""
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    if needs_derivative(*tensors):
        return _DeadEnd.apply(name, lambda: op(*arguments, **options), *tensors)
    with below_autograd():
        return op(*arguments, **options)
