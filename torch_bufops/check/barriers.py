"""mbarriers. A wait names only the parity of a phase, so the clocks must prove which phase it will see."""

from dataclasses import dataclass, field

from .faults import FaultKind, KernelFault
from .roles import Clock, Event, Role, Run, Wait, merge

_MAX_COUNT = (1 << 20) - 1  # of arrivals, and of bytes


@dataclass(eq=False)
class _Phase:
    missing_arrivals: int
    expected_bytes: int = 0
    copied_bytes: int = 0
    clock: Clock = field(default_factory=dict)  # what a successful wait learns
    arrivals: list[Event] = field(default_factory=list)
    expectation: Event | None = None
    last_copy: Event | None = None
    earlier_waits: dict[Role, Event] = field(default_factory=dict)  # these pass only until this phase completes


class Barrier:
    def __init__(self, name: str, count: int, role: Role) -> None:
        if not 0 < count <= _MAX_COUNT:
            raise KernelFault(FaultKind.BARRIER_MISUSE, f"{name} cannot count {count} arrivals")
        self.name = name
        self.count = count
        self.initialization = role.now()
        self.completed: list[_Phase] = []
        self.phase = _Phase(count)

    def arrive(self, role: Role, count: int, expected_bytes: int | None = None) -> None:
        phase = self.phase
        if phase.missing_arrivals == 0:
            self.check_bytes()
        if self._known_phases(role) < len(self.completed):
            raise self._overrun("arrives on")
        if count > phase.missing_arrivals:
            raise KernelFault(
                FaultKind.BARRIER_MISUSE, f"{count} arrivals on {self.name}, which lacks only {phase.missing_arrivals}"
            )
        phase.missing_arrivals -= count
        phase.arrivals.append(role.now())
        if expected_bytes is not None:
            phase.expected_bytes += expected_bytes
            phase.expectation = phase.arrivals[-1]
        self._release(role)

    def start_copy(self, role: Role) -> Event:
        """The returned write is over for those who see the current phase complete."""
        return Event(role, role.op, self, len(self.completed) + 1, role.name, is_async=True)

    def adopt(self, copy: Event) -> None:
        """Let a copy that counts no bytes be over for those who see the current phase complete."""
        copy.key, copy.time = self, len(self.completed) + 1
        self.phase.last_copy = copy

    def count_copy(self, role: Role, copy: Event, size: int) -> None:
        if self._known_phases(role) < len(self.completed):
            previous = self.completed[-1]
            if self.phase.arrivals:
                raise self._overrun("copies onto")
            raise self._wrong_bytes(previous, previous.copied_bytes + size, copy)
        self.phase.copied_bytes += size
        self.phase.last_copy = copy
        self._release(role)

    def wait(self, role: Role, parity: int) -> Run | None:
        if parity not in (0, 1):
            raise KernelFault(FaultKind.BARRIER_MISUSE, f"the phase parity for {self.name} is {parity}, not 0 or 1")
        known = self._known_phases(role)
        # On the fastest schedule the wait ends at the first state that has the right parity.
        target = known if known % 2 != parity else known + 1
        if len(self.completed) < target:
            return self._block(role, target)
        self._acquire(role, target)
        return None

    def check_bytes(self) -> None:
        """Call when no further copy can come."""
        phase = self.phase
        if phase.missing_arrivals == 0 or phase.copied_bytes > phase.expected_bytes:
            raise self._wrong_bytes(phase, phase.copied_bytes, phase.last_copy)

    def unfinished_copy(self, role: Role) -> Event | None:
        for phase in (*self.completed[-1:], self.phase):
            if phase.last_copy and not phase.last_copy.precedes(role.clock):
                return phase.last_copy
        return None

    def _block(self, role: Role, target: int) -> Run:
        def describe() -> str:
            arrived = self.count - self.phase.missing_arrivals
            return f"waits for phase {target - 1} of {self.name}, which has {arrived} of {self.count} arrivals"

        def diagnose() -> None:
            if self.phase.missing_arrivals == 0:
                self.check_bytes()

        yield Wait(lambda: len(self.completed) >= target, describe, diagnose)
        self._acquire(role, target)

    def _acquire(self, role: Role, target: int) -> None:
        if len(self.completed) > target:
            raise self._lapped(role.now(), target)
        if role.clock.get(self, 0) < target:
            merge(role.clock, self.completed[-1].clock)
        if role in self.phase.earlier_waits:
            role.block.repeated_waits[role] = role.now()
        self.phase.earlier_waits[role] = role.now()

    def _known_phases(self, role: Role) -> int:
        """How many phases are complete on every schedule when `role` gets here."""
        if not self.initialization.precedes(role.clock):
            related = [("initializes it", self.initialization.site)]
            raise KernelFault(FaultKind.BARRIER_MISUSE, f"{self.name} may not be initialized yet", related=related)
        known = role.clock.get(self, 0)
        for phase in self.completed[known:]:
            if phase.last_copy or not all(arrival.precedes(role.clock) for arrival in phase.arrivals):
                break
            known += 1
        return known

    def _release(self, role: Role) -> None:
        phase = self.phase
        merge(phase.clock, role.clock)
        role.tick()
        role.block.changes += 1
        if phase.missing_arrivals or phase.copied_bytes < phase.expected_bytes:
            return
        if phase.copied_bytes > phase.expected_bytes:
            self.check_bytes()
        self.completed.append(phase)
        phase.clock[self] = len(self.completed)
        self.phase = _Phase(self.count)
        for wait in phase.earlier_waits.values():
            if not wait.precedes(phase.clock):
                raise self._lapped(wait, len(self.completed) - 1)

    def _lapped(self, wait: Event, target: int) -> KernelFault:
        return KernelFault(
            FaultKind.PHASE,
            f"nothing orders this wait against the end of phase {target} of {self.name}, so its parity is ambiguous: "
            "it may pass a lap early, or miss its turn and hang",
            wait.site,
            [(f"completes phase {target}", self.completed[target].arrivals[-1].site)],
        )

    def _overrun(self, action: str) -> KernelFault:
        number, previous = len(self.completed), self.completed[-1]
        return KernelFault(
            FaultKind.PHASE,
            f"{action} {self.name} for phase {number}, but phase {number - 1} may still be open and take it instead",
            related=[(f"arrives for phase {number - 1}", arrival.site) for arrival in previous.arrivals],
        )

    def _wrong_bytes(self, phase: _Phase, copied: int, copy: Event | None) -> KernelFault:
        culprit = phase.expectation or copy
        assert culprit is not None
        return KernelFault(
            FaultKind.BYTE_COUNT,
            f"{self.name} expects {phase.expected_bytes} bytes, but its copies bring {copied}",
            culprit.site,
            [("copies", copy.site)] if copy and copy is not culprit else [],
        )
