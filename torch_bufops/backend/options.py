"""The backend's own options."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..kernels.hopper import is_hopper
from ..ops import switches
from ..runtime.template import Policy

PREFIX = "bufops."
_SWITCHES = ("simulate", "force", "strict", "discard_logits")
_PRECISIONS = ("same", "fp8")


@dataclass(frozen=True)
class Options:
    simulate: bool = False
    force: bool = False
    strict: bool = False
    skip: tuple[str, ...] = ()
    deterministic: bool = False
    discard_logits: bool = False
    precision: str = "same"
    fp8_exclude: tuple[str, ...] = ()
    fallback_random: bool = False  # Inductor's setting: random numbers must be eager's

    @property
    def policy(self) -> Policy:
        """For a kernel whose tuning does not depend on which sizes change."""
        return Policy(forced=self.force, timed=not self.deterministic)

    def runs_kernels_on(self, device: torch.device) -> bool:
        return is_hopper(device) or (self.simulate and device.type == "cpu")


def split_options(given: Mapping[str, Any]) -> tuple[Options, dict[str, Any]]:
    """Ours, with the environment's switches as defaults, and the rest, which are Inductor's."""
    for name in given:
        if not isinstance(name, str):
            raise TypeError(f"the options hold the key {name!r}; an option's name is a string, such as 'bufops.strict'")
    ours = {name.removeprefix(PREFIX): value for name, value in given.items() if name.startswith(PREFIX)}
    skip = _names("skip", ours.pop("skip", ()), "the names of passes")
    fp8_exclude = _names("fp8_exclude", ours.pop("fp8_exclude", ()), "patterns of module paths")
    precision = _precision(ours)
    for name, value in ours.items():
        if name not in _SWITCHES:
            known = ", ".join(PREFIX + each for each in (*_SWITCHES, "skip", "precision", "fp8_exclude"))
            raise ValueError(f"unknown option {PREFIX + name!r}; the options are {known}, and Inductor's own")
        if value not in (True, False):
            raise ValueError(f"the option {PREFIX + name!r} is {value!r}; pass True or False")
    simulate, force, strict, discard_logits = (
        bool(ours[name]) if name in ours else switches.is_set(name) for name in _SWITCHES
    )
    deterministic = torch.are_deterministic_algorithms_enabled()
    options = Options(
        simulate, force or simulate or strict, strict, skip, deterministic, discard_logits, precision, fp8_exclude
    )
    return options, {name: value for name, value in given.items() if not name.startswith(PREFIX)}


def _names(option: str, value: Any, meaning: str) -> tuple[str, ...]:
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(names, (list, tuple, set, frozenset)) or not all(isinstance(name, str) for name in names):
        raise ValueError(f"the option {PREFIX + option!r} is {value!r}; pass a list of {meaning}")
    return tuple(sorted(names))


def _precision(ours: dict[str, Any]) -> str:
    """Takes it out of `ours`."""
    source = "the option 'bufops.precision'" if "precision" in ours else "BUFOPS_PRECISION"
    value = ours.pop("precision", os.environ.get("BUFOPS_PRECISION", "").strip() or "same")
    if str(value).lower() not in _PRECISIONS:
        raise ValueError(f"{source} is {value!r}; pass 'same' or 'fp8'")
    return value.lower()
