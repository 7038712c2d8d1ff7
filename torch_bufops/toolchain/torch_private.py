"""PyTorch's private names that the layers below the backend need."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch._logging import trace_structured
from torch._subclasses.fake_tensor import unset_fake_temporarily
from torch.nested._internal.nested_tensor import NestedTensor
from torch.utils._python_dispatch import _disable_current_modes

below_autograd = torch._C._AutoDispatchBelowAutograd
without_dispatch_keys = torch._C._ExcludeDispatchKeyGuard
reshaped = (
    torch.ops.aten._unsafe_view.default
)  # of a new tensor. A Function's result cannot be written if it is a view.
add_to_each = torch._foreach_add_
JaggedTensor = NestedTensor


def inductor_cache() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir  # slow to import

    return Path(cache_dir())


@contextlib.contextmanager
def real_tensors(device: torch.device) -> Iterator[None]:
    """Run plain eager operations on `device`, even in the middle of a compilation or under a user's modes."""
    with (
        unset_fake_temporarily(),
        _disable_current_modes(),
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
    ):
        yield


def stall_stream(cycles: int) -> None:
    """Keep the current stream busy, so that launches queue up behind it."""
    torch.cuda._sleep(cycles)


def watch_for_writes(tensor: torch.Tensor) -> Callable[[], bool]:
    """Tells whether `tensor`, or a view of it, has been written since. It does not keep the tensor's memory alive."""
    witness, version = tensor.detach(), tensor._version
    witness.data = tensor.new_empty(0)  # the version counter stays shared
    return lambda: witness._version != version


def publish(name: str, payload: Callable[[], str]) -> None:
    """Show an artifact in tlparse."""
    trace_structured("artifact", metadata_fn=lambda: {"name": name, "encoding": "string"}, payload_fn=payload)


def sdpa_settings() -> tuple[object, ...]:
    """All that `sdpa_kernel` and `torch.backends.cuda` say about the backend of `scaled_dot_product_attention`."""
    cuda = torch.backends.cuda
    enabled = (
        cuda.cudnn_sdp_enabled(),
        cuda.flash_sdp_enabled(),
        cuda.mem_efficient_sdp_enabled(),
        cuda.math_sdp_enabled(),
    )
    return enabled, tuple(torch._C._get_sdp_priority_order()), cuda.fp16_bf16_reduction_math_sdp_allowed()


def parameter_names(operator: Any) -> list[str]:
    return [each.name for each in operator._schema.arguments]
