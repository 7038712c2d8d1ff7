"""`torch_bufops.compare`: a step's time, memory and error under eager, Inductor and bufops."""

import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.autograd import DeviceType
from torch.profiler import profile

from ...toolchain import dynamo
from .. import bufops
from . import timing
from .summary import table
from .workload import Results, Workload

LARGEST_KERNELS = 5


@dataclass(frozen=True)
class Figures:
    step_ms: float
    first_call_s: float  # with compiling, which caches shorten
    peak_bytes: int | None  # on a GPU
    error: float | None  # the largest relative one, of a result or of all gradients together


@dataclass(frozen=True)
class Comparison:
    figures: dict[str, Figures]  # for "eager", "inductor" and "bufops"
    has_backward: bool
    device: str
    reference: str  # what the errors are measured against, or why there are none
    remaining_kernels: list[tuple[str, float]]  # the largest in our step that are not ours, and their milliseconds

    def __str__(self) -> str:
        rows, ours = [("", "step ms", "over bufops", "peak MiB", "first call s", "error")], self.figures["bufops"]
        for name, each in self.figures.items():
            times = f"{each.step_ms:.3f}", f"{each.step_ms / ours.step_ms:.2f}x"
            memory = "-" if each.peak_bytes is None else str(each.peak_bytes >> 20)
            rows.append(
                (name, *times, memory, f"{each.first_call_s:.1f}", "-" if each.error is None else f"{each.error:.1e}")
            )
        lines = [
            f"{'Forward and backward' if self.has_backward else 'Forward'} on {self.device}",
            *table(rows),
            self.reference,
        ]
        if self.remaining_kernels:
            lines.append("Largest kernels that are not ours:")
        return "\n".join([*lines, *(f"  {ms:8.3f} ms  {name[:100]}" for name, ms in self.remaining_kernels)])

    __repr__ = __str__


def compare(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Comparison:
    """Time `model(*args, **kwargs)`, with its backward pass if it returns a loss that needs a gradient.

    The model's buffers and gradients, the arguments and the random state stay as they were. `torch.compile` is reset.
    """
    torch.compiler.reset()
    try:
        with dynamo.uncompiled(model) as (original, _):
            return _compare(Workload(original, args, kwargs))
    finally:
        torch.compiler.reset()


def _compare(work: Workload) -> Comparison:
    functions = {
        "eager": work.eager,
        "inductor": torch.compile(work.model),
        "bufops": torch.compile(work.model, backend=bufops),
    }
    on_gpu = work.device.type == "cuda"
    with torch.cuda.device(work.device if on_gpu else -1):
        first_calls = {name: _first_call(work, name, function) for name, function in functions.items()}
        exact, reference = _reference(work, first_calls["eager"][1])
        _show("timing")
        with work.undone():
            steps = {name: work.step_of(function) for name, function in functions.items()}
            times = timing.interleaved(steps, clock=timing.device_ms if on_gpu else timing.wall_ms)
            peaks = {name: _peak_bytes(step) if on_gpu else None for name, step in steps.items()}
            remaining = _remaining_kernels(steps["bufops"]) if on_gpu else []
    figures = {
        name: Figures(statistics.median(times[name]), seconds, peaks[name], _error(results, exact) if exact else None)
        for name, (seconds, results) in first_calls.items()
    }
    device = torch.cuda.get_device_name(work.device) if on_gpu else "the CPU"
    return Comparison(figures, work.has_backward, device, reference, remaining)


def _first_call(work: Workload, name: str, function: Callable[..., Any]) -> tuple[float, Results]:
    _show(f"first call under {name}")
    start = time.perf_counter()
    results = work.results_of(function)
    return time.perf_counter() - start, results


def _reference(work: Workload, eager: Results) -> tuple[Results | None, str]:
    """What to measure errors against, and a sentence about it."""
    if work.draws_random_numbers():
        return None, "No error is measured, since the step draws random numbers. Try model.eval()."
    _show("reference in float64")
    exact = work.results_in_float64()
    return (
        exact or eager,
        f"Errors are relative, against {'float64' if exact else 'eager: float64 did not run or fit'}.",
    )


def _error(results: Results, exact: Results) -> float:
    pairs = [(ours[true.isfinite()], true[true.isfinite()]) for ours, true in zip(results, exact, strict=True)]
    return float(torch.tensor([0, *((ours - true).norm() / true.norm() for ours, true in pairs if true.any())]).max())


def _peak_bytes(step: Callable[[], Any]) -> int:
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


def _remaining_kernels(step: Callable[[], Any]) -> list[tuple[str, float]]:
    with profile() as trace:
        step()
        torch.cuda.synchronize()
    times: Any = Counter()
    for event in trace.events():
        if event.device_type == DeviceType.CUDA and not (event.is_user_annotation or event.name.startswith("bufops_")):
            times[event.name] += event.device_time / 1000
    return times.most_common(LARGEST_KERNELS)


def _show(activity: str) -> None:
    print(f"bufops.compare: {activity}", file=sys.stderr, flush=True)
