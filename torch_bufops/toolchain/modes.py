"""The global settings that change what a PyTorch operator does."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import torch
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource, ImportSource
from torch.nn import attention
from torch.nn.attention import SDPBackend

_AUTOCAST_DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class Modes:
    grad: bool
    autocast: tuple[torch.dtype | None, ...]  # for each of _AUTOCAST_DEVICES; None where it is off
    sdpa_backends: tuple[SDPBackend, ...]  # those that are enabled, the preferred one first

    @staticmethod
    def current() -> "Modes":
        autocast = [torch.is_autocast_enabled(each) and torch.get_autocast_dtype(each) for each in _AUTOCAST_DEVICES]
        backends = attention._cur_sdpa_kernel_backends(with_priority=True)
        return Modes(torch.is_grad_enabled(), tuple(dtype or None for dtype in autocast), tuple(backends))

    @property
    def names_sdpa_kernels(self) -> bool:
        """Whether `sdpa_kernel`, or a switch in `torch.backends.cuda`, has ruled out any backend."""
        return len(self.sdpa_backends) < len(attention._backend_names)

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        """Whatever the block does to these settings is undone too."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.grad))
            stack.callback(torch._C._set_sdp_priority_order, torch._C._get_sdp_priority_order())
            stack.enter_context(attention.sdpa_kernel(list(self.sdpa_backends), set_priority=True))
            # Casts of examples must not stay in autocast's cache.
            stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
            torch.set_autocast_cache_enabled(False)
            for device, dtype in zip(_AUTOCAST_DEVICES, self.autocast, strict=True):
                stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
                stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
                torch.set_autocast_enabled(device, dtype is not None)
                torch.set_autocast_dtype(device, dtype or torch.get_autocast_dtype(device))
            yield


def guard_on_sdpa_backends() -> None:
    """Have Dynamo compile again when a caller enables other backends. It does not look at them by itself."""
    for name in attention._backend_names:
        getter = reduce(AttrSource, ("_C", f"_get_{name}_sdp_enabled"), ImportSource("torch"))  # type: ignore[arg-type]
        install_guard(CallFunctionNoArgsSource(getter).make_guard(GuardBuilder.EQUALS_MATCH))
