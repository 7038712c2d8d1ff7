"""The memory that a step takes, on a GPU or on the CPU."""

import gc
import itertools
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from torch_bufops import check


def peak_bytes(step, device):
    """Beyond what it starts with. On the CPU no kernel of ours runs, since the simulator's memory would count."""
    gc.collect()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    no_simulation = mock.patch.object(check, "execute", lambda *_, **__: ())
    with no_simulation, profile(activities=[ProfilerActivity.CPU], profile_memory=True) as trace:
        step()
    events = [each for each in trace.profiler.kineto_results.events() if each.name() == "[memory]"]
    return max(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))
