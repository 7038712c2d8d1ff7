"""Let benchmark processes share one GPU: they compile side by side, and whoever times anything has it alone."""

import contextlib
import fcntl
import functools
import tempfile
from pathlib import Path
from unittest import mock

import torch
from torch._dynamo.callback import CallbackTrigger, callback_handler
from torch._inductor.runtime.benchmarking import benchmarker

from torch_bufops.runtime import cache, tuning

_modes = [fcntl.LOCK_UN]  # this process's, innermost last


@functools.cache
def _lock_file():
    return Path(tempfile.gettempdir(), "bufops-benchmarks.lock").open("w")


def _switch_to(mode):
    """`flock` drops one mode before it waits for another, so two processes cannot deadlock."""
    if torch.cuda.is_initialized() and not torch.cuda.is_current_stream_capturing():
        torch.cuda.synchronize()
    fcntl.flock(_lock_file(), mode)


@contextlib.contextmanager
def _holding(mode):
    _switch_to(mode)
    _modes.append(mode)
    try:
        yield
    finally:
        _modes.pop()
        _switch_to(_modes[-1])


def alone():
    return _holding(fcntl.LOCK_EX)


def _while_compiling(trigger, *_):
    """Inductor also reports its recordings of CUDA graphs, which `generate` makes in the middle of a timed interval."""
    return contextlib.nullcontext() if trigger is CallbackTrigger.CUDAGRAPH_RECORDING else _holding(fcntl.LOCK_UN)


@contextlib.contextmanager
def sharing(exclusive=False):
    """Use the GPU beside other processes, or alone if `exclusive`. Compiling lets go of it, and autotuning takes it."""
    measured, benchmark_gpu = cache.measured, benchmarker.benchmark_gpu

    def measured_alone(key, device, measure, *more):
        def measure_alone():
            with alone():
                result = cache.recall(key) or measure()  # another process may have measured it meanwhile
                torch.cuda.empty_cache()
                return result

        return measured(key, device, measure_alone, *more)

    with (
        mock.patch.object(cache, "measured", measured_alone),
        mock.patch.object(tuning, "compile_all", _holding(fcntl.LOCK_UN)(tuning.compile_all)),
        mock.patch.object(benchmarker, "benchmark_gpu", alone()(benchmark_gpu)),
        mock.patch.object(callback_handler, "install_callbacks", _while_compiling),
        _holding(fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH),
    ):
        yield
