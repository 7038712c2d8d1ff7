"""The autotuner: pick a template's fastest correct choice, once for each GPU, version and key."""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import astuple
from functools import partial
from typing import Any

import torch
import triton

from ..toolchain.compiler import sanitizer
from ..toolchain.fingerprint import fingerprint
from . import cache, timing
from .launch import Launch, compile_all, new_route
from .template import Choice, Policy, Template

__all__ = ["NoKernel", "Policy", "TooLarge", "choose", "launches_needed", "time_against_baseline", "wins"]

log = logging.getLogger(__name__)

_BASELINE = "baseline"


class NoKernel(RuntimeError):
    """None of our kernels can serve a problem. The message says why."""


class TooLarge(NoKernel):
    """The kernel outgrows registers or shared memory."""


def launches_needed(template: Template[Any]) -> list[Launch]:
    """What `choose` would compile, for a caller that has many problems and compiles for all of them at once."""
    known = cache.recall(_key(template))
    if known is None:
        candidates, alternatives = _shortlist(template, _is_timed(template))
        choices = [*candidates, *alternatives]
    else:
        choices = list(map(template.restore, known))
    return [launch for choice in choices for launch in template.plan(choice).launches]


def choose(template: Template[Choice]) -> Choice:
    """Raises NoKernel if no choice fits the GPU, or none gives the right result."""
    can_run_trials = timing.timer_for(template.device) is not None
    known = _measured(template, _key(template), partial(_tune, template)) if can_run_trials else None
    if known is None:
        return _fitting(template, timed=False)[0]
    if not known:
        raise NoKernel(f"{template.subject} differs from the unfused result")
    return template.restore(known[0])


def time_against_baseline(template: Template[Any]) -> tuple[float, float] | None:
    """Microseconds of the chosen plan and of the template's baseline, or None where nothing can be timed."""
    if not (_is_timed(template) and template.baseline):
        return None
    choice = choose(template)

    def measure() -> list[float]:
        times = _time(template, [choice])
        return [times[choice], times[_BASELINE]]

    known = _measured(template, _baseline_key(template), measure)
    return known and (known[0], known[1])


def wins(template: Template[Any]) -> bool:
    """Whether a kernel serves the problem and, unless it is forced or cannot be timed, beats the baseline."""
    try:
        choose(template)
    except NoKernel:
        return False
    times = None if template.policy.forced else time_against_baseline(template)
    return times is None or times[0] < times[1]


def _tune(template: Template[Any]) -> list[tuple[Any, ...]]:
    """A list of the winner's fields, which is empty if every choice is wrong."""
    choices, times = _fitting(template, template.policy.timed), {}
    if len(choices) > 1:
        times = _time(template, choices)
        favourite = choices[0]  # the template's own ranking decides what timing cannot
        choices.sort(key=lambda choice: times[choice] * (1 if choice == favourite else timing.NOISE))
    for choice in choices:
        if template.agrees(choice):
            if _BASELINE in times:
                cache.remember(_baseline_key(template), [times[choice], times[_BASELINE]])
            return [astuple(choice)]
        log.warning("refused %s (%s): it differs from the unfused result", template.subject, choice)
    return []


def _time(template: Template[Any], choices: Sequence[Any]) -> dict[Any, float]:
    """Microseconds of each choice, and of the baseline if there is one."""
    timer, scratch = timing.timer_for(template.device), template.scratch()
    assert timer, "callers check that the device can be timed"
    sets = timing.rotation(scratch.tensors, scratch.cold)
    calls: dict[Any, list[timing.Call]] = {}
    for choice in choices:
        run = partial(template.plan(choice).run, new_route())
        calls[choice] = [partial(run, tensors) for tensors in sets]
    if baseline := template.baseline:
        calls[_BASELINE] = baseline.bind(sets)
    # All contenders share one position in the rotation, so that none finds in L2 what another has just read.
    positions = itertools.cycle(range(len(sets)))
    times = timer({name: partial(lambda each: each[next(positions)](), each) for name, each in calls.items()})
    log.info("%s: %s", template.subject, "; ".join(f"{name} {time:.1f} us" for name, time in times.items()))
    return times


def _shortlist(template: Template[Choice], timed: bool) -> tuple[Sequence[Choice], Sequence[Choice]]:
    return (template.candidates(), template.alternatives()) if timed else (template.candidates()[:1], ())


def _fitting(template: Template[Choice], timed: bool) -> list[Choice]:
    """The candidates that fit, or else the first fallback that does; and then the alternatives that fit."""
    candidates, alternatives = _shortlist(template, timed)
    plans = {choice: template.plan(choice) for choice in (*candidates, *alternatives)}
    compile_all(launch for plan in plans.values() for launch in plan.launches)
    fitting = [choice for choice in candidates if plans[choice].fits]
    fitting = fitting or list(itertools.islice((each for each in template.fallbacks() if template.plan(each).fits), 1))
    if not fitting:
        raise TooLarge(f"{template.subject} needs more registers or shared memory than the GPU has")
    return fitting + [choice for choice in alternatives if plans[choice].fits]


def _is_timed(template: Template[Any]) -> bool:
    return template.policy.timed and timing.timer_for(template.device) is not None


def _measured(template: Template[Any], key: str, measure: Any) -> Any:
    return cache.measured(key, template.device, measure, template.subject)


def _key(template: Template[Any]) -> str:
    device = torch.cuda.get_device_name(template.device) if template.device.type == "cuda" else ""
    sources = fingerprint("toolchain", "language", "epilogue", "kernels", "runtime")
    versions = torch.__version__, triton.__version__, sources, sanitizer()  # which takes shared memory and time
    return cache.digest(device, versions, type(template).__name__, template.policy, template.key)


def _baseline_key(template: Template[Any]) -> str:
    return cache.digest(_key(template), template.baseline and template.baseline.key)
