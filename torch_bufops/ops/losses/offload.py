"""Keep a tensor in host memory, where backward will most likely not read it."""

from functools import cache

import torch

from ...toolchain.tracing import is_dense_fake

Tensor = torch.Tensor


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def start_offload(tensor: Tensor) -> Tensor:
    """The copy runs beside the work that follows. Until `finish_offload`, nothing may write or free `tensor`."""
    if not tensor.is_cuda or is_dense_fake(tensor) or torch.cuda.is_current_stream_capturing():
        return tensor.detach().clone()
    stream = _copy_stream(tensor.device)
    stream.wait_stream(torch.cuda.current_stream(tensor.device))
    with stream:
        return tensor.detach().to("cpu", non_blocking=True)


def finish_offload(copy: Tensor, device: torch.device) -> None:
    """The device waits for the copy, and the host does not."""
    if copy.device != device:
        torch.cuda.current_stream(device).wait_stream(_copy_stream(device))
