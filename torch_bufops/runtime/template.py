"""What a kernel family tells the tuner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import torch

from .plan import Plan, Tensors
from .timing import Call

Choice = TypeVar("Choice")


@dataclass(frozen=True)
class Policy:
    dynamic: str = ""  # which of the sizes b, m, n and k change from call to call
    forced: bool = False  # never leave the work to a library
    timed: bool = True  # otherwise the first candidate that fits is chosen, so every process chooses alike


@dataclass(frozen=True)
class Scratch:
    """Tensors to time plans on. They have the geometry of the call's, and valid contents."""

    tensors: Tensors
    cold: Sequence[int] = ()  # the positions of those that a model reads from memory, not from L2, such as weights


@dataclass(frozen=True)
class Baseline:
    """What runs if the kernel is not used."""

    key: object  # all that its time depends on beyond the template's key
    bind: Callable[[Sequence[Tensors]], list[Call]]  # makes a call for each set of scratch tensors


class Template(ABC, Generic[Choice]):
    """One problem of one kernel family. A choice is a frozen dataclass that names one way to run it."""

    policy: Policy

    if TYPE_CHECKING:  # a subclass has it as a field or as a property

        @property
        def device(self) -> torch.device: ...

    @property
    @abstractmethod
    def subject(self) -> str:
        """The kernel and its sizes, for logs and errors."""

    @property
    @abstractmethod
    def key(self) -> object:
        """Problems whose keys have the same `repr` share a choice. The tuner adds the policy, GPU and versions."""

    @abstractmethod
    def candidates(self) -> Sequence[Choice]:
        """The few choices that are worth compiling and timing, the likeliest winner first."""

    def fallbacks(self) -> Iterable[Choice]:
        """Tried in order, if no candidate fits in registers and shared memory."""
        return ()

    def alternatives(self) -> Sequence[Choice]:
        """Choices that do without the kernel. They are timed beside the candidates, and never chosen untimed."""
        return ()

    @abstractmethod
    def restore(self, fields: list[Any]) -> Choice:
        """A choice from its `astuple`, as JSON returns it."""

    @abstractmethod
    def plan(self, choice: Choice) -> Plan: ...

    @abstractmethod
    def scratch(self) -> Scratch: ...

    @abstractmethod
    def agrees(self, choice: Choice) -> bool:
        """Whether the plan of `choice` gives the reference's result, on tensors of the template's own."""

    @property
    def baseline(self) -> Baseline | None:
        """None if the caller has no other way to get the result."""
        return None
