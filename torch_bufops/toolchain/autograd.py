"""Autograd for kernels that run inside the dispatcher, under `torch.func` too."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo import compiled_autograd
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad
from torch.autograd.function import _SingleLevelFunction

from .torch_private import below_autograd

under_torch_func = torch._C._are_functorch_transforms_active


def needs_derivative(*tensors: torch.Tensor | None) -> bool:
    given = [each for each in tensors if each is not None]
    if torch.is_grad_enabled() and any(each.requires_grad for each in given):
        return True
    return forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(each).tangent is not None for each in given)


def plain_gradients(
    result: torch.Tensor, leaves: Sequence[torch.Tensor], upstream: torch.Tensor
) -> tuple[torch.Tensor | None, ...]:
    """A backward pass of our own, on this thread. The user's compiled autograd would otherwise capture it."""
    with compiled_autograd._disable(), torch.autograd.set_multithreading_enabled(False):
        return torch.autograd.grad(result, leaves, upstream, retain_graph=True, allow_unused=True)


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
