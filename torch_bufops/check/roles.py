"""A block's warp roles, and the vector clocks that say what each of them can be sure has happened."""

import math
from collections import deque
from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .faults import FaultKind, KernelFault, Site
from .global_memory import GlobalMemory, Storage
from .ir import Op

# For a role, how many of its steps are known to be over; for a role's `fence_key`, how many of those a proxy fence
# covers; for a barrier, how many of its phases are known to be complete.
Clock = dict[Hashable, int]
_PREVIOUS_KERNEL = "the previous kernel"  # in a clock once that kernel is known to be over


def merge(clock: Clock, other: Clock) -> None:
    for key, time in other.items():
        if clock.get(key, 0) < time:
            clock[key] = time


@dataclass(slots=True, eq=False)
class Event:
    """Something a role did. It is over for whoever's clock has reached `time` under `key`."""

    role: "Role"
    op: Op
    key: Hashable
    time: float
    role_name: str  # the default partition is renamed while it is one role among several
    is_async: bool = False  # done by a copy engine or the tensor cores

    def precedes(self, clock: Clock) -> bool:
        return clock.get(self.key, 0) >= self.time

    @property
    def site(self) -> Site:
        return Site(self.role_name, self.op.stack)


class Wait(NamedTuple):
    """What a role yields when it cannot go on."""

    is_over: Callable[[], bool]
    describe: Callable[[], str] | None  # None when it only waits for other roles to finish
    diagnose: Callable[[], None] = lambda: None  # raises if there is more to say than "deadlock"


Run = Generator[Wait, None, Any]


class Queue:
    """Groups of asynchronous work that their issuer awaits by count: all but the newest `n`."""

    def __init__(self, role: "Role") -> None:
        self.role = role
        self.groups: deque[list[Event]] = deque()
        self.uncommitted: list[Event] = []

    def issue(self, commit: bool = True) -> Event:
        event = Event(self.role, self.role.op, self.role, math.inf, self.role.name, is_async=True)
        self.uncommitted.append(event)
        if commit:
            self.commit()
        return event

    def commit(self) -> None:
        self.groups.append(self.uncommitted)
        self.uncommitted = []

    def wait(self, pending: int) -> None:
        while len(self.groups) > pending:
            for event in self.groups.popleft():
                event.time = self.role.clock[self.role]

    def hand_over(self) -> list[Event]:
        """The unfinished work, which something else will now stand for."""
        events = self.unfinished()
        self.groups.clear()
        self.uncommitted = []
        return events

    def unfinished(self) -> list[Event]:
        return [event for group in (*self.groups, self.uncommitted) for event in group]


class Role:
    """The warps of one partition, taken as a single thread."""

    op: Op  # the one now running

    def __init__(
        self, block: "ThreadBlock", name: str, warps: int, registers: list[Any], parent: "Role | None" = None
    ) -> None:
        self.block = block
        self.warps = warps
        self.name = name
        self.registers = registers
        self.inherited: Clock = dict(parent.clock) if parent else {}
        self.clock: Clock = {**self.inherited, self: 1}
        self.fence_key = object()
        self.mmas = Queue(self)
        self.stores = Queue(self)
        self.copies = Queue(self)  # cp.async

    @property
    def site(self) -> Site:
        return Site(self.name, self.op.stack)

    def now(self) -> Event:
        return Event(self, self.op, self, self.clock[self], self.name)

    def tick(self) -> None:
        """Call after handing the clock to others, so that what follows is not taken as known to them."""
        self.clock[self] += 1

    def follow_previous_kernel(self) -> None:
        self.clock[_PREVIOUS_KERNEL] = 1

    def touch(self, storage: Storage, writes: bool) -> None:
        """Until the previous kernel is over, a role may only read, and only what that kernel does not write."""
        storage.is_written |= writes
        in_flight = self.block.memory.in_flight
        if in_flight is not None and _PREVIOUS_KERNEL not in self.clock and (writes or storage.owner in in_flight):
            action = "is written" if writes else "is written by the previous kernel, and is read"
            raise KernelFault(FaultKind.EARLY_ACCESS, f"{storage.name} {action} ahead of `follow_previous_kernel`")

    def fence(self) -> None:
        """A proxy fence covers the ordinary accesses of any role that are ordered before it."""
        for role in self.block.roles:
            self.clock[role.fence_key] = self.clock.get(role, 0)
        self.tick()


@dataclass(eq=False)
class Task:
    role: Role
    run: Run
    wait: Wait | None = None
    is_done: bool = False


@dataclass(eq=False)
class ThreadBlock:
    """One program of the grid."""

    index: tuple[int, ...]
    grid: tuple[int, ...]
    number: int  # from 1, in launch order
    memory: GlobalMemory
    roles: list[Role] = field(default_factory=list)
    barriers: list[Any] = field(default_factory=list)
    tasks: list[Task] = field(default_factory=list)
    repeated_waits: dict[Role, Event] = field(default_factory=dict)  # legal, but the usual cause of a later race
    changes: int = 0  # counts what could end a polling loop

    def start(self, role: Role, run: Run) -> Task:
        self.roles.append(role)
        self.tasks.append(Task(role, run))
        return self.tasks[-1]

    def run(self) -> None:
        """Gives each role a turn until it blocks. Clocks, not this order, decide whether there is a fault."""
        while not all(task.is_done for task in self.tasks):
            progressed = False
            for task in self.tasks:  # grows as roles start others
                if not task.is_done and (task.wait is None or task.wait.is_over()):
                    self._resume(task)
                    progressed = True
            if not progressed:
                raise self._deadlock()

    def _resume(self, task: Task) -> None:
        try:
            task.wait = next(task.run, None)
        except KernelFault as fault:
            fault.site = fault.site or task.role.site
            if fault.kind in (FaultKind.PHASE, FaultKind.READ_BEFORE_FULL, FaultKind.OVERWRITTEN_IN_USE):
                hint = "waited for a phase that it had already seen, which passes at once"
                fault.related += tuple((hint, wait.site) for wait in self.repeated_waits.values())
            raise
        task.is_done = task.wait is None

    def _deadlock(self) -> KernelFault:
        stuck = []
        for task in self.tasks:
            if task.wait and task.wait.describe:
                task.wait.diagnose()
                stuck.append((task.wait.describe(), task.role.site))
        (action, site), *others = stuck
        return KernelFault(FaultKind.DEADLOCK, f"no role can go on; {site.role} {action}", site, others)
