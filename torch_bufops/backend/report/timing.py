"""Time whole steps side by side. Under load a GPU throttles on power, so contenders alternate in shuffled order."""

import random
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

ROUNDS = 5
INTERVAL_MS = 200  # long enough for the clock to follow the power that a contender draws

Clock = Callable[[Any, int], float]  # the milliseconds that one of so many calls takes


def device_ms(step: Callable[[], Any], calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(calls):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def wall_ms(step: Callable[[], Any], calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        step()
    return (time.perf_counter() - start) * 1000 / calls


def interleaved(
    contenders: Mapping[str, Any], seed: int = 0, clock: Clock = device_ms, interval_ms: float = INTERVAL_MS
) -> dict[str, list[float]]:
    """For each name, the milliseconds a call in every round. Each interval is sized by the contender's last one."""
    for step in contenders.values():
        clock(step, 1)  # a first call uploads a graph, or refills the allocator
    samples = {name: [clock(step, 2)] for name, step in contenders.items()}
    order = random.Random(seed)
    for _ in range(ROUNDS):
        for name in order.sample(list(contenders), len(contenders)):
            samples[name].append(clock(contenders[name], max(1, round(interval_ms / samples[name][-1]))))
    return {name: times[1:] for name, times in samples.items()}
