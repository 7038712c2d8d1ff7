"""Time calls on the GPU as a model would see them: at the clock that their power allows, and with cold weights.

Nothing here captures a CUDA graph, which would disturb other threads' random numbers and need the caching allocator.
"""

import math
import random
import statistics
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from ..toolchain.torch_private import stall_stream
from .views import View, ceil_div

Call = Callable[[], object]
Timer = Callable[[Mapping[Any, Call]], dict[Any, float]]  # microseconds of each call

SHORT_TURNS, SHORT_TURN_CALLS = 3, 16
LONG_TURN_US = 100_000
HEAVY_US = 60  # a run of calls this long can reach the power limit
MAX_ROTATION = 64
_CYCLES_PER_US = 2000  # no Hopper GPU's clock is faster


def timer_for(device: torch.device) -> Timer | None:
    """None for a device that only simulates kernels."""
    return time_on_gpu if device.type == "cuda" else None


def rotation(tensors: Sequence[torch.Tensor], cold: Sequence[int]) -> list[list[torch.Tensor]]:
    """Sets of tensors to use in turn. Those at `cold` are copies, enough of them that each leaves L2 between uses."""
    device, views = tensors[0].device, [View.of(index, tensor) for index, tensor in enumerate(tensors)]
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 0
    all_bytes, cold_bytes = (sum(view.span_bytes for view in some) for some in (views, [views[at] for at in cold]))
    copies = ceil_div(2 * cache_bytes - all_bytes, cold_bytes) if cold_bytes else 0
    sets = [list(tensors)]
    for _ in range(min(copies, MAX_ROTATION)):
        sets.append([view.clone(tensors) if view.source in cold else tensors[view.source] for view in views])
    return sets


def time_on_gpu(calls: Mapping[Hashable, Call]) -> dict[Hashable, float]:
    """Device microseconds of each call, on the current device and stream."""
    host_us = {name: _host_us(call) for name, call in calls.items()}
    order = random.Random(0)
    turns = [name for _ in range(SHORT_TURNS) for name in order.sample(list(calls), len(calls))]
    readings = [(name, _turn(calls[name], SHORT_TURN_CALLS, host_us[name])) for name in turns]
    times = {name: statistics.median(read() for owner, read in readings if owner == name) for name in calls}
    if any(times[name] < max(HEAVY_US, host_us[name]) for name in calls):
        return times
    long_turns = {}
    for name, call in calls.items():
        count = math.ceil(LONG_TURN_US / 2 / times[name])
        _turn(call, count, 0)
        long_turns[name] = _turn(call, count, 0)
    return {name: read() for name, read in long_turns.items()}


def _host_us(call: Call) -> float:
    call()  # the first call loads code and plans the launch
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


def _turn(call: Call, count: int, host_us: float) -> Callable[[], float]:
    """Queue `count` calls behind a stall that outlasts their host time. The result reads the time of one."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    if host_us:
        stall_stream(round(1.5 * host_us * count * _CYCLES_PER_US))
    start.record()
    for _ in range(count):
        call()
    end.record()
    return partial(_read, start, end, count)


def _read(start: torch.cuda.Event, end: torch.cuda.Event, count: int) -> float:
    end.synchronize()
    return start.elapsed_time(end) * 1000 / count
