"""One job under one compiler, in a process of its own, so that all contenders compile side by side.

Each takes about 3 GB of host memory, and its model's size on the GPU.
"""

import collections
import contextlib
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, wait
from unittest import mock

import gpu_lock
import timing
import torch
import torch._functorch.config
import torch._inductor.config
import triton
from torch.profiler import ProfilerActivity, profile


class Worker:
    """Starts to compile at once. `triton_folder` holds a release to use in place of the installed one."""

    def __init__(self, job, backend, options=None, triton_folder=None, is_small=False):
        with mock.patch.object(sys, "path", [*filter(None, [triton_folder]), *sys.path]):
            self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            self.prepared = self.pool.submit(_prepare, job, backend, options, is_small)

    @property
    def facts(self):
        """The step's `result`, its `peak_mb` and the version of `triton`."""
        return self.prepared.result()

    def ms_per_step(self, calls):
        return self._call(_ms_per_step, calls)

    def kernel_ms(self):
        """One step's time in each kernel."""
        return self._call(_kernel_ms)

    def free_memory(self):
        self._call(_free_memory)

    def _call(self, *call):
        self.prepared.result()
        return self.pool.submit(*call).result()


@contextlib.contextmanager
def all_prepared(workers):
    """Waits for `workers`, and ends their processes on exit."""
    try:
        wait([worker.prepared for worker in workers])
        yield
    finally:
        for worker in workers:
            worker.pool.shutdown(wait=False)


def selected_cases(request):
    """The parameters of each test in the fixture's module that is going to run."""
    return [item.callspec.params for item in request.session.items if item.module is request.module]


def measure_workers(contest, workers, target, **details):
    """Times `workers`, ours among them as "bufops". Returns the time that each spends in each kernel."""
    details["peak_mb"] = {name: worker.facts["peak_mb"] for name, worker in workers.items()}
    with gpu_lock.alone():
        try:
            contest.measure(workers, target, details=details, clock=Worker.ms_per_step)
            return {name: worker.kernel_ms() for name, worker in workers.items()}
        finally:
            for worker in workers.values():
                worker.free_memory()


def _prepare(job, backend, options, is_small):
    """Compile, and run once. Large jobs do that one at a time, or the GPU's memory would run out."""
    global _step, _timed_form
    torch._inductor.config.compile_threads = 1
    torch._functorch.config.force_non_lazy_backward_lowering = True  # no activations are held through a compilation
    _step = job.start(backend, options=options)
    torch.cuda.empty_cache()
    with gpu_lock.sharing(exclusive=not is_small):
        _step()
        _step.model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        result, peak_mb = _step.result(), torch.cuda.max_memory_allocated() >> 20
        _kernel_ms()  # the profiler is slow to start, and slows later launches a little: all contenders bear that
        _timed_form = _step.timed_form()
        _free_memory()
    return {"result": result, "peak_mb": peak_mb, "triton": triton.__version__}


def _ms_per_step(calls):
    return timing.device_ms(_timed_form, calls)


def _kernel_ms():
    with profile(activities=[ProfilerActivity.CUDA]) as trace:
        _step()
        torch.cuda.synchronize()
    times, last_end = collections.Counter(), 0
    for event in sorted((each for each in trace.events() if each.device_time), key=lambda each: each.time_range.end):
        # Our kernels start early and wait for the one before them, which is not time of their own.
        times[event.name] += min(event.device_time, event.time_range.end - last_end) / 1000
        last_end = event.time_range.end
    return +times


def _free_memory():
    _step.model.zero_grad()
    torch.cuda.empty_cache()
