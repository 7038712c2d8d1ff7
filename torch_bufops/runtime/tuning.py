"""Pick the fastest correct plan for a problem, once for each GPU, version, spec and size bucket."""

import logging
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from typing import Any

import torch
import triton

from ..epilogue.text import to_text
from ..kernels.config import Tiling
from ..toolchain.fingerprint import fingerprint
from . import cache
from .cache import digest
from .choices import Choice, power_factor, ranked
from .launch import Launch, compile_all
from .plan import Operands
from .problem import Problem
from .source import kernel_name
from .trial import Trial, race

log = logging.getLogger(__name__)

MAX_CONTENDERS = 3
CLEAR_LOSS = 1.2  # a choice that the cost model puts this far behind the best is not timed
LONG_K = 16384
LIBRARY = Choice(None)


class NoKernel(RuntimeError):
    """None of our kernels can serve a problem. The message says why."""


class TooLarge(NoKernel):
    """The epilogue outgrows registers or shared memory."""


@dataclass(frozen=True)
class Policy:
    dynamic: str = ""  # which of the sizes b, m, n and k change from call to call
    forced: bool = False  # never leave the matmul to cuBLAS
    timed: bool = True  # otherwise the cost model alone decides, and every process decides alike


def launches_needed(problem: Problem, policy: Policy) -> list[Launch]:
    """What `choose` would compile, for a caller that has many problems and compiles for all of them at once."""
    known = cache.recall(key_of(problem, policy))
    choices = _contenders(problem, policy) if known is None else [_from_json(known)]
    return [launch for choice in choices for launch in choice.plan(problem).launches]


def choose(problem: Problem, policy: Policy) -> Choice:
    if problem.device.type != "cuda":
        return _fitting(problem, policy)[0]
    chosen = _measured(key_of(problem, policy), problem, lambda trial: astuple(_tune(trial, policy)))
    return _fitting(problem, replace(policy, timed=False))[0] if chosen is None else _from_json(chosen)


def time_against_unfused(problem: Problem, policy: Policy, tail_bytes: int) -> tuple[float, float] | None:
    """Microseconds of the chosen plan and of the unfused form, or None where nothing can be timed."""
    if problem.device.type != "cuda" or not policy.timed:
        return None
    choice = choose(problem, policy)

    def measure(trial: Trial) -> list[float]:
        fused, unfused = trial.runner(choice.plan(problem)), trial.unfused_runner(tail_bytes)
        return list(race({"fused": fused, "unfused": unfused}).values())

    times = _measured(digest(key_of(problem, policy), tail_bytes), problem, measure)
    return times and (times[0] * power_factor(choice.tiling, problem), times[1])


def _measured(key: str, problem: Problem, measure: Callable[[Trial], Any]) -> Any:
    subject = f"{kernel_name(problem.spec)} at {problem.sizes}"
    return cache.measured(key, problem.device, lambda: measure(Trial(problem)), subject)


def _tune(trial: Trial, policy: Policy) -> Choice:
    problem, name = trial.problem, kernel_name(trial.problem.spec)
    plans = {choice: choice.plan(problem) for choice in _fitting(problem, policy)}
    order = list(plans)
    if len(plans) > 1:
        times = race({choice: trial.runner(plan) for choice, plan in plans.items()})
        order.sort(key=lambda choice: times[choice] * power_factor(choice.tiling, problem))
        log.info("%s at %s: %s", name, problem.sizes, "; ".join(f"{each} {times[each]:.1f} us" for each in order))
    for choice in order:
        if trial.agrees(plans[choice]):
            return choice
        log.warning("refused %s (%s) at %s: it differs from the unfused result", name, choice, problem.sizes)
    raise NoKernel(f"{name} differs from the unfused result")


def _contenders(problem: Problem, policy: Policy) -> list[Choice]:
    if 0 in problem.depths:
        return [LIBRARY]  # TMA refuses an empty dimension
    estimates = ranked(problem, bool(policy.dynamic))
    if not policy.timed or problem.device.type != "cuda":
        return [choice for _, choice in estimates[:1]]
    close = [choice for cycles, choice in estimates[:MAX_CONTENDERS] if cycles <= CLEAR_LOSS * estimates[0][0]]
    # cuBLAS is worth its extra pass at sizes that nobody timed against it, and where a long K makes that pass small.
    may_win = policy.dynamic or problem.sizes["k"] >= LONG_K
    return close + [LIBRARY] * bool(close and may_win and not policy.forced and problem.spec.is_elementwise)


def _fitting(problem: Problem, policy: Policy) -> list[Choice]:
    """The contenders that do not spill; failing that, the best other choice that does not."""
    if 0 in problem.depths:
        return [LIBRARY]  # the only way there is
    contenders = {choice: choice.plan(problem) for choice in _contenders(problem, policy)}
    compile_all(launch for plan in contenders.values() for launch in plan.launches)
    fitting = [choice for choice, plan in contenders.items() if plan.fits]
    if any(choice.tiling for choice in fitting):
        return fitting
    for _, choice in ranked(problem, bool(policy.dynamic)):
        if choice.plan(problem).fits:
            return [choice, *fitting]
    raise TooLarge(f"{kernel_name(problem.spec)} needs more registers or shared memory than the GPU has")


def key_of(problem: Problem, policy: Policy) -> str:
    device = torch.cuda.get_device_name(problem.device) if problem.device.type == "cuda" else ""
    versions = (
        torch.__version__,
        triton.__version__,
        fingerprint("toolchain", "language", "epilogue", "kernels", "runtime"),
    )
    bucket = [
        size and (size - 1).bit_length() + 1 if axis in policy.dynamic else size for axis, size in problem.sizes.items()
    ]
    operands = Operands(problem)
    layout = (
        operands.a_transposed,
        operands.b_transposed,
        [(view.source, len(view.shape)) for view in operands.a + operands.b],
    )
    accesses = [each.access for each in (*problem.inputs, *problem.outputs)]
    return digest(device, versions, to_text(problem.spec), policy, bucket, layout, accesses)


def _from_json(fields: Any) -> Choice:
    tiling, sliced = fields
    return Choice(tiling and Tiling(*tiling), sliced)
