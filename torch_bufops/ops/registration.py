"""Register a public operator's Python kernels. Its schema and meta kernel are in csrc/."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from ..runtime.native import operators
from ..toolchain.autograd import needs_derivative
from ..toolchain.torch_private import JaggedTensor, below_autograd, without_dispatch_keys
from .batching import Batch, register_batching, stand_in
from .fused import library

_AUTOCAST_KEYS = {"cpu": torch.DispatchKey.AutocastCPU, "cuda": torch.DispatchKey.AutocastCUDA}

Function = Callable[..., Any]


def autocast_all(dtype: torch.dtype, *tensors: Any, **options: Any) -> tuple[Any, dict[str, Any]]:
    """As autocast does for a linear layer."""
    return [each.to(dtype) if autocast_applies(each) else each for each in tensors], options


def autocast_applies(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64


def register(
    name: str,
    check: Function,
    run: Function,
    *,
    differentiate: Function,
    batched: Function,
    sharded: Function,
    autocast: Function = autocast_all,
    is_random: Callable[[dict[str, Any]], bool] = lambda options: False,
) -> None:
    """`differentiate` takes over where a gradient is needed, `batched` under vmap, and `sharded` for DTensors.

    They and `run` get arguments that have passed `check`. A call that `is_random` goes to `differentiate` too, so
    that a compiler sees its draw and never merges two such calls.
    """
    op = getattr(operators, name).default

    def checked(*tensors: Any, **options: Any) -> Any:
        check(*tensors, **options)
        return run(*tensors, **options)

    def with_autograd(*tensors: Any, **options: Any) -> Any:
        check(*tensors, **options)  # under torch.compile, the meta kernel no longer sees the devices
        if needs_derivative(*tensors) or is_random(options):
            is_sharded = any(isinstance(each, DTensor) for each in tensors)
            return (sharded if is_sharded else differentiate)(*tensors, **options)
        with below_autograd():
            return op(*tensors, **options)

    def with_autocast(device_type: str, *tensors: Any, **options: Any) -> Any:
        cast, options = autocast(torch.get_autocast_dtype(device_type), *tensors, **options)
        with without_dispatch_keys(torch.DispatchKeySet(_AUTOCAST_KEYS[device_type])):
            return op(*cast, **options)

    def with_vmap(op: Function, batch: Batch, **options: Any) -> Any:
        check(*batch.examples(), **options)
        return batched(op, batch, **options)

    def with_dtensors(cls: type, op: Function, types: Any, tensors: Any, options: Any) -> Any:
        check(*map(stand_in, tensors), **options)
        return sharded(*tensors, **options)

    for backend in ("CompositeExplicitAutograd", "NestedTensorCPU", "NestedTensorCUDA"):  # `check` refuses nested ones
        library.impl(name, checked, backend)
    torch.library.register_torch_dispatch(op, JaggedTensor, lambda *call: checked(*call[3], **call[4]))
    library.impl(name, with_autograd, "Autograd")
    for device_type, key in _AUTOCAST_KEYS.items():
        library.impl(name, partial(with_autocast, device_type), key.name)
    register_batching(op, with_vmap)
    torch.library.register_torch_dispatch(op, DTensor, with_dtensors)
