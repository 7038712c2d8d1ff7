"""The benchmarks time as `torch_bufops.compare` does. These are the parts that only they need."""

import gc

import torch

from torch_bufops.backend.report.timing import INTERVAL_MS, device_ms, interleaved, wall_ms

__all__ = ["INTERVAL_MS", "device_ms", "graphed", "host_ms", "interleaved"]


def graphed(fn, repeats=1):
    """Capture `repeats` calls in a CUDA graph, so that a replay times the device alone."""
    gc.collect()  # an old autograd graph would tie its parameters' gradients to the default stream
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            fn()
    torch.cuda.current_stream().wait_stream(side)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(repeats):
            fn()
    return graph.replay


def host_ms(fn, calls):
    """The time to enqueue a call."""
    torch.cuda.synchronize()
    return wall_ms(fn, calls)
