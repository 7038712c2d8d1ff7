"""Which roles do what with a ring, turns or a store queue, so that `specialize` can refuse wrong arrival counts."""

import itertools
from abc import ABC, abstractmethod
from collections import defaultdict
from contextvars import ContextVar
from typing import NamedTuple

from ..toolchain.frontend import function_state


class RoleName(NamedTuple):
    serial: int
    function: str


current_role: ContextVar[RoleName | None] = ContextVar("current_role", default=None)
_serials = itertools.count()


def enter_role(function: str) -> None:
    current_role.set(RoleName(next(_serials), function))


class Usage(ABC):
    """A record's field that gathers, while the roles compile, who calls each of the record's methods."""

    def __init__(self) -> None:
        self.serial, self.traceable = next(_serials), True
        self.callers: dict[str, set[RoleName]] = defaultdict(set)
        function_state(Usages).append(self)

    def note(self, action: str) -> None:
        if role := current_role.get():
            self.callers[action].add(role)

    @abstractmethod
    def check(self, taking_turns: set[RoleName]) -> None:
        """Raise if the calls cannot add up."""

    def __repr__(self) -> str:
        """Part of the name of each jit function that takes the record. Triton then compiles it anew for each role."""
        return f"{self.serial} in {current_role.get()}"

    def __eq__(self, other: object) -> bool:
        """Triton compares types where control flow merges two values, after which their calls cannot be told apart."""
        if isinstance(other, Usage) and other is not self:
            self.traceable = other.traceable = False
        return type(other) is type(self)


class Usages(list[Usage]):
    """Those made in one jit function."""

    def forget_calls(self) -> None:
        for usage in self:
            usage.callers.clear()

    def check(self) -> None:
        taking_turns = {role for usage in self for role in usage.callers["turn"]}
        for usage in self:
            if usage.traceable:
                usage.check(taking_turns)


class RingUsage(Usage):
    def __init__(self, description: str, consumers: int, alternating: bool) -> None:
        super().__init__()
        self.description, self.consumers, self.alternating = description, consumers, alternating

    def check(self, taking_turns: set[RoleName]) -> None:
        releasers = self.callers["release"]
        facts = f"the ring of {self.description} has consumers={self.consumers}, but {_listed(releasers)} it"
        if 0 < len(releasers) < self.consumers:
            raise ValueError(f"specialize: {facts}; its slots would never be free")
        if len(releasers) > self.consumers and not (self.alternating or releasers <= taking_turns):
            raise ValueError(
                f"specialize: {facts}; a slot would be refilled while in use. Pass consumers={len(releasers)}, or "
                "alternating=True if the roles take different steps"
            )


class TurnsUsage(Usage):
    def __init__(self, roles: int) -> None:
        super().__init__()
        self.roles = roles

    def check(self, taking_turns: set[RoleName]) -> None:
        if len(waiters := self.callers["turn"]) not in (0, self.roles):
            raise ValueError(f"specialize: the turns are for {self.roles} roles, but {_listed(waiters, 'await')} them")


class QueueUsage(Usage):
    def check(self, taking_turns: set[RoleName]) -> None:
        if len(users := self.callers["store"]) > 1:
            raise ValueError(f"specialize: a store queue serves one role, but {_listed(users, 'use')} it")


def _listed(roles: set[RoleName], verb: str = "release") -> str:
    names = ", ".join(role.function for role in sorted(roles))
    return f"1 role ({names}) {verb}s" if len(roles) == 1 else f"{len(roles)} roles ({names}) {verb}"
