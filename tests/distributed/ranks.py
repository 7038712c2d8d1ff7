"""Run a function on every rank of a process group. The processes last from test to test, since they start slowly."""

import concurrent.futures
import datetime
import multiprocessing
import os
import tempfile
import traceback

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile


class Ranks:
    def __init__(self, device, count, folder):
        self.device, self.count, self._folder, self._workers = device, count, folder, []

    def run(self, function, *args):
        """Calls `function(device, *args)`, which must be importable. Returns each rank's result."""
        if not self._workers:
            self._start()
        calls = [worker.submit(_call, function, self.device, *args) for worker in self._workers]
        done, _ = concurrent.futures.wait(calls, return_when=concurrent.futures.FIRST_EXCEPTION)
        for error in filter(None, (call.exception() for call in done)):
            for process in self._processes:
                process.kill()  # it may wait in a collective
            self.stop()
            raise error
        return [call.result() for call in calls]

    def _start(self):
        context = multiprocessing.get_context("spawn")
        others = set(multiprocessing.active_children())
        self._workers = [concurrent.futures.ProcessPoolExecutor(1, context) for _ in range(self.count)]
        store = f"file://{tempfile.mkdtemp(dir=self._folder)}/store"
        calls = [each.submit(_join, self.device, store, rank, self.count) for rank, each in enumerate(self._workers)]
        self._processes = set(multiprocessing.active_children()) - others
        for call in calls:
            call.result()

    def stop(self):
        while self._workers:
            self._workers.pop().shutdown()


def _join(device, store, rank, count):
    switch = "BUFOPS_SIMULATE" if device == "cpu" else "BUFOPS_FORCE"
    os.environ.update({switch: "1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"})
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # a pool of compilers would outlive a killed rank
    backend = "gloo" if device == "cpu" else "nccl"
    dist.init_process_group(backend, store, datetime.timedelta(minutes=5), count, rank)


def _call(function, *args):
    torch.manual_seed(0)
    torch.compiler.reset()
    try:
        return function(*args)
    except Exception:
        raise AssertionError(traceback.format_exc()) from None  # Dynamo's errors cannot be pickled


def collectives_of(step):
    """The result of `step()`, and the name and sizes of each collective that it issued, in order."""
    with profile(activities=[ProfilerActivity.CPU], record_shapes=True) as trace:
        result = step()
    events = sorted(trace.events(), key=lambda event: event.time_range.start)
    issued = [
        each for each in events if each.name.startswith("_c10d_functional::all") or "::reduce_scatter" in each.name
    ]
    return result, [(each.name, each.input_shapes[0]) for each in issued]
