"""Register a public operator's Python kernels. Its schema and meta kernel are in csrc/."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..runtime.native import operators
from ..toolchain.torch_private import below_autograd, without_dispatch_keys
from .fused import library

_AUTOCAST_KEYS = {"cpu": torch.DispatchKey.AutocastCPU, "cuda": torch.DispatchKey.AutocastCUDA}

Function = Callable[..., Any]


def autocast_all(dtype: torch.dtype, *tensors: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """As autocast does for a linear layer."""
    return [each.to(dtype) if autocast_applies(each) else each for each in tensors], options


def autocast_applies(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64


def register(name: str, run: Function, differentiate: Function, autocast: Function = autocast_all) -> None:
    """`run` gets checked arguments. `differentiate` takes over where a gradient is needed."""
    op, check = getattr(operators, name).default, getattr(operators, f"_check_{name}").default

    def checked(*tensors: Any, **options: Any) -> Any:
        check(*tensors, **options)
        return run(*tensors, **options)

    def with_autograd(*tensors: Any, **options: Any) -> Any:
        check(*tensors, **options)  # under torch.compile, the meta kernel no longer sees the devices
        if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in tensors):
            return differentiate(*tensors, **options)
        with below_autograd():
            return op(*tensors, **options)

    def with_autocast(device_type: str, *tensors: Any, **options: Any) -> Any:
        cast, options = autocast(torch.get_autocast_dtype(device_type), *tensors, **options)
        with without_dispatch_keys(torch.DispatchKeySet(_AUTOCAST_KEYS[device_type])):
            return op(*cast, **options)

    library.impl(name, checked, "CompositeExplicitAutograd")
    library.impl(name, with_autograd, "Autograd")
    for device_type, key in _AUTOCAST_KEYS.items():
        library.impl(name, partial(with_autocast, device_type), key.name)
