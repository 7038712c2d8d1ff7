"""Time calls on the GPU as a model would see them: at the clock that their power allows, and with cold weights.

Nothing here captures a CUDA graph, which would disturb other threads' random numbers and need the caching allocator.
"""

import math
import random
import statistics
import time
import timeit
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from ..toolchain.torch_private import stall_stream
from .views import View, ceil_div

Call = Callable[[], object]
Timer = Callable[[Mapping[Any, Call]], dict[Any, float]]  # microseconds of each call
Reading = Callable[[], float]  # waits for an interval to end, and gives the microseconds of one call in it

SHORT_INTERVAL_US, SHORT_INTERVAL_CALLS, SHORT_ROUNDS = 1000, 12, 5
WARM_UP_US = 200_000  # an idle GPU first runs above its power limit and then below it, for about this long
SETTLING_US, LONG_INTERVAL_US = 30_000, 50_000  # the clock follows a change of kernel within the first
POWER_MARGIN = 1.2  # a lower power draw has not made up for more than this
NOISE = 1.025  # at the power limit the clock wanders, and one interval reads this much off
MAX_ROTATION = 64
_CYCLES_PER_US = 2000  # no Hopper GPU's clock is faster

_loaded_until: dict[int, float] = {}  # when each GPU last ran a long interval


def timer_for(device: torch.device) -> Timer | None:
    """None for a device that only simulates kernels."""
    return time_on_gpu if device.type == "cuda" else None


def rotation(tensors: Sequence[torch.Tensor], cold: Sequence[int]) -> list[list[torch.Tensor]]:
    """Sets of tensors to cycle through. Those at `cold` are copies, enough of them that each leaves L2 between uses."""
    device, views = tensors[0].device, [View.of(index, tensor) for index, tensor in enumerate(tensors)]
    cache_bytes = torch.cuda.get_device_properties(device).L2_cache_size if device.type == "cuda" else 0
    all_bytes, cold_bytes = (sum(view.span_bytes for view in some) for some in (views, [views[at] for at in cold]))
    copies = ceil_div(2 * cache_bytes - all_bytes, cold_bytes) if cold_bytes else 0
    sets = [list(tensors)]
    for _ in range(min(copies, MAX_ROTATION)):
        sets.append([view.clone(tensors) if view.source in cold else tensors[view.source] for view in views])
    return sets


def time_on_gpu(calls: Mapping[Hashable, Call]) -> dict[Hashable, float]:
    """Device microseconds of each call, on the current device and stream. The likeliest winner comes first.

    Short intervals compare the calls at one clock. Calls that outlast their host time hold the GPU at its power limit,
    where one that draws more gets a lower clock: those that could still win are then timed in long intervals.
    """
    host_us = {name: _host_us(call) for name, call in calls.items()}
    short = _in_short_intervals(calls, host_us)
    close = [name for name in calls if host_us[name] < short[name] <= POWER_MARGIN * min(short.values())]
    if len(close) < 2:
        return short
    sustained = _in_long_intervals({name: calls[name] for name in close}, short)
    slowdown = min(sustained[name] / short[name] for name in close)
    return {name: sustained.get(name, short[name] * slowdown) for name in calls}


def _in_short_intervals(calls: Mapping[Hashable, Call], host_us: Mapping[Hashable, float]) -> dict[Hashable, float]:
    """The clock can fall by a fifth from one round to the next, so each call is compared within its round."""
    first = _medians([(name, _interval(call, 2, host_us[name])) for name, call in calls.items()])
    interval_us, order = min(SHORT_INTERVAL_US, SHORT_INTERVAL_CALLS * min(first.values())), random.Random(0)

    def interval(name: Hashable) -> tuple[Hashable, Reading]:
        return name, _interval(calls[name], math.ceil(interval_us / first[name]), host_us[name])

    queued = [list(map(interval, order.sample(list(calls), len(calls)))) for _ in range(SHORT_ROUNDS)]
    rounds = list(map(_medians, queued))
    means = [statistics.geometric_mean(times.values()) for times in rounds]
    shares = {name: [times[name] / mean for times, mean in zip(rounds, means, strict=True)] for name in calls}
    return {name: statistics.median(shares[name]) * statistics.median(means) for name in calls}


def _in_long_intervals(calls: Mapping[Hashable, Call], short: Mapping[Hashable, float]) -> dict[Hashable, float]:
    """A long interval each. The clock now and then dips by a tenth, so a first call that loses gets another."""

    def long_interval(name: Hashable, settling_us: float = SETTLING_US) -> tuple[Hashable, Reading]:
        _interval(calls[name], math.ceil(settling_us / short[name]))
        return name, _interval(calls[name], math.ceil(LONG_INTERVAL_US / short[name]))

    device, (favourite, *others) = torch.cuda.current_device(), calls
    idle_us = (time.monotonic() - _loaded_until.get(device, -math.inf)) * 1e6
    intervals = [long_interval(favourite, min(WARM_UP_US, SETTLING_US + 2 * idle_us)), *map(long_interval, others)]
    times = _medians(intervals)
    if times[favourite] > NOISE * min(times.values()):
        times[favourite] = min(times[favourite], _medians([long_interval(favourite)])[favourite])
    _loaded_until[device] = time.monotonic()
    return times


def _medians(intervals: Sequence[tuple[Hashable, Reading]]) -> dict[Hashable, float]:
    return {name: statistics.median(read() for owner, read in intervals if owner == name) for name in dict(intervals)}


def _host_us(call: Call) -> float:
    """The least of three, since the first call also loads code and plans its launch."""
    return min(timeit.repeat(call, number=1, repeat=3)) * 1e6


def _interval(call: Call, count: int, host_us: float = 0) -> Reading:
    """Queue `count` calls, behind a stall that outlasts their host time if that is given."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    if host_us:
        stall_stream(round(2 * host_us * count * _CYCLES_PER_US))
    start.record()
    for _ in range(count):
        call()
    end.record()
    return partial(_read, start, end, count)


def _read(start: torch.cuda.Event, end: torch.cuda.Event, count: int) -> float:
    end.synchronize()
    return start.elapsed_time(end) * 1000 / count
