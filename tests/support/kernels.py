"""Find out which of our kernels really ran, so that falling back to Inductor cannot pass a test."""

import collections
import contextlib
from unittest import mock

import torch
from torch.profiler import ProfilerActivity, profile

from torch_bufops import check
from torch_bufops.runtime import cache
from torch_bufops.runtime.plan import Plan

from . import judge


@contextlib.contextmanager
def kernels_run(device):
    """Yields a list that, on exit, names every launch of ours: from the profiler on a GPU, else from the simulator."""
    names = []
    if torch.device(device).type == "cuda":
        with _trial_launches() as trials, profile(activities=[ProfilerActivity.CUDA]) as trace:
            torch.zeros(1, device=device).item()  # a trace can miss its very first kernel
            yield names
            torch.cuda.synchronize()
        for name in (event.name for event in trace.events() if event.name.startswith("bufops_")):
            trials[name] -= 1
            names += [name] * (trials[name] < 0)
    else:
        with mock.patch.object(check, "execute", wraps=check.execute) as execute:
            yield names
        names += [call.args[0].name for call in execute.call_args_list]


@contextlib.contextmanager
def _trial_launches():
    """Counts the launches of tuning, which say nothing of what the compiled program runs."""
    counts, measured, run = collections.Counter(), cache.measured, Plan.run

    def counting_run(plan, *more):
        counts.update(each.binary.name for each in plan.launches)
        run(plan, *more)

    def counting_measured(*arguments):
        with mock.patch.object(Plan, "run", counting_run):
            return measured(*arguments)

    with mock.patch.object(cache, "measured", counting_measured):
        yield counts


def check_fused(fn, *calls, **options):
    """Judge `fn` under the backend on each tuple of arguments. Returns the distinct kernels that ran, sorted."""
    device = next(argument.device for argument in calls[0] if isinstance(argument, torch.Tensor))
    with kernels_run(device) as names:
        judge.check("bufops", fn, *calls, **options)
    assert names, "no kernel of ours ran"
    return sorted({name.removesuffix("_slices") for name in names})


def check_values(op, reference, args):
    """Judge an operator that has its own rule for layouts. Returns every launch of ours."""
    with kernels_run(args[0].device) as names:
        judge.dirty_free_memory(args[0].device)
        got = judge.execute(op, args).results
    eager, exact = (judge.execute(reference, args, float64=wide).results for wide in (False, True))
    for name in eager:
        judge.compare(name, *(each[name].clone(memory_format=torch.contiguous_format) for each in (got, eager, exact)))
    return names


def random(*shape, device="cpu", dtype=torch.bfloat16, scale=1.0, grad=False):
    return (torch.randn(shape) * scale).to(device, dtype).requires_grad_(grad)
