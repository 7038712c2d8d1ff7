"""Side-by-side GPU timing. Under load the card throttles on power, so contenders take turns in shuffled order."""

import random
import time

import torch

ROUNDS = 5
TURN_MS = 200  # long enough for the clock to follow the power that a contender draws


def graphed(fn, repeats=1):
    """Capture `repeats` calls in a CUDA graph, so that a replay times the device alone."""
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


def device_ms(fn, calls):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    for _ in range(calls):
        fn()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / calls


def host_ms(fn, calls):
    """The time to enqueue a call."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        fn()
    return (time.perf_counter() - start) * 1000 / calls


def race(contenders, seed=0, clock=device_ms, turn_ms=TURN_MS):
    """For each name, the milliseconds a call in every round. Each turn is sized by the contender's last one."""
    for fn in contenders.values():
        clock(fn, 1)  # a first call uploads a graph, or refills the allocator
    samples = {name: [clock(fn, 2)] for name, fn in contenders.items()}
    order = random.Random(seed)
    for _ in range(ROUNDS):
        for name in order.sample(list(contenders), len(contenders)):
            samples[name].append(clock(contenders[name], max(1, round(turn_ms / samples[name][-1]))))
    return {name: times[1:] for name, times in samples.items()}
