"""Pick the fastest correct tilings for a problem, once for each GPU, version, recipe and size bucket."""

import logging
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import astuple, replace
from typing import Any

import torch
import triton

from ...kernels.attention.config import Tiling
from ...kernels.hopper import SHARED_BYTES
from ...toolchain.fingerprint import fingerprint
from .. import cache
from ..cache import digest
from ..launch import Launch
from ..trial import race
from ..tuning import NoKernel, TooLarge
from . import trial
from .plan import main_launch, plan_for
from .problem import Problem

log = logging.getLogger(__name__)

# By pass and padded head size: the tilings that are timed, the likeliest winner first.
CONTENDERS = {
    ("", 64): [Tiling(3, 128, 3, turns=False), Tiling(2, 128, 4, turns=False, in_registers=True)],
    ("", 128): [Tiling(2, 128, 2, in_registers=True)],
    ("", 256): [Tiling(2, 64, 2)],
    ("q", 64): [Tiling(3, 64, 4, in_registers=True), Tiling(2, 128, 4, in_registers=True)],
    ("q", 128): [Tiling(2, 64, 4, turns=False, in_registers=True)],
    ("q", 256): [Tiling(2, 32, 2)],
    ("kv", 64): [Tiling(2, 64, 4, turns=False, in_registers=True)],
    ("kv", 128): [Tiling(2, 64, 3)],
    ("k", 256): [Tiling(2, 32, 2)],
    ("v", 256): [Tiling(2, 32, 2)],
}
SMALLEST_BLOCK = 16
PARKED_BYTES = 128  # reading a mask parks a few scalars on the stack, which costs less than a narrower block


def launches_needed(problem: Problem, timed: bool) -> list[Launch]:
    """What `choose` would compile to decide."""
    if problem.device.type != "cuda" or cache.recall(_key(problem, ("tilings", timed))) is not None:
        return []
    return [main_launch(problem, name, each) for name, some in _contenders(problem, timed).items() for each in some]


def choose(problem: Problem, timed: bool) -> list[Tiling]:
    """A tiling for each pass. Untimed, every process chooses alike."""
    if problem.device.type == "cuda":
        chosen = measured(problem, ("tilings", timed), lambda: [astuple(each) for each in _tune(problem, timed)])
        if chosen is not None:
            return [Tiling(*fields) for fields in chosen]
    return [fitting[0] for fitting in _fitting(problem, timed=False)]


def measured(problem: Problem, question: Any, measure: Callable[[], Any]) -> Any:
    subject = f"attention at {problem.views.q.shape}"
    return cache.measured(_key(problem, question), problem.device, measure, subject)


def _tune(problem: Problem, timed: bool) -> list[Tiling]:
    fitting = _fitting(problem, timed)
    chosen = [tilings[0] for tilings in fitting]
    if any(len(tilings) > 1 for tilings in fitting):
        tensors = trial.scratch(problem)
        for index, tilings in enumerate(fitting):
            if len(tilings) > 1:
                plans = {each: plan_for(problem, [*chosen[:index], each, *chosen[index + 1 :]]) for each in tilings}
                times = race({tiling: trial.runner(plan, tensors) for tiling, plan in plans.items()})
                chosen[index] = min(times, key=times.__getitem__)
                log.info("attention %r at %s: %s", problem.passes[index], problem.views.q.shape, times)
    if not trial.agrees(problem, chosen, choose(problem.forward(), timed) if problem.views.gradients else ()):
        raise NoKernel(f"the attention kernel ({'; '.join(map(str, chosen))}) differs from the unfused result")
    return chosen


def _fitting(problem: Problem, timed: bool) -> list[list[Tiling]]:
    """For each pass, the contenders that do not spill; failing that, the widest other tiling that does not."""

    def fits(job: tuple[str, Tiling]) -> bool:
        binary = main_launch(problem, *job).binary
        spilled = re.findall(r"(\d+) bytes spill stores", binary.assembler_log) if binary.spills else []
        return binary.shared_bytes <= SHARED_BYTES and sum(map(int, spilled)) <= PARKED_BYTES

    def fallback(name: str, tilings: Sequence[Tiling]) -> Tiling:
        tiling = replace(tilings[0], consumers=2, in_registers=False)
        while not fits((name, tiling)):
            if tiling.block == SMALLEST_BLOCK:
                raise TooLarge("the score function needs more registers than the GPU has")
            tiling = replace(tiling, block=tiling.block // 2)
        return tiling

    contenders = _contenders(problem, timed)
    jobs = [(name, tiling) for name, tilings in contenders.items() for tiling in tilings]
    with ThreadPoolExecutor() as pool:
        verdicts = dict(zip(jobs, pool.map(fits, jobs), strict=True))
    return [
        [tiling for tiling in tilings if verdicts[name, tiling]] or [fallback(name, tilings)]
        for name, tilings in contenders.items()
    ]


def _contenders(problem: Problem, timed: bool) -> dict[str, list[Tiling]]:
    return {name: CONTENDERS[name, problem.width][: None if timed else 1] for name in problem.passes}


def _key(problem: Problem, question: Any) -> str:
    sources = fingerprint("toolchain", "language", "epilogue", "kernels", "runtime")
    batches, heads, queries, size = problem.views.q.shape
    bucket = [(count - 1).bit_length() for count in (batches * heads, queries, problem.keys, problem.group)]
    configs = [problem.config(name, CONTENDERS[name, problem.width][0]) for name in problem.passes]
    device = torch.cuda.get_device_name(problem.device)
    versions = torch.__version__, triton.__version__, sources
    return digest(device, versions, str(problem.recipe), bucket, size, configs, question)
