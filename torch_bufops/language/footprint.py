"""Refuse a function whose buffers cannot fit in shared memory, while it compiles.

Triton lets buffers share memory if their lifetimes, from allocation to last use, do not overlap. Uses inside other jit
functions are not seen here, so this errs toward accepting; the simulator checks the compiler's final figure.
"""

import itertools
import math
from dataclasses import dataclass
from typing import Any

from ..toolchain.capacity import SHARED_BYTES, too_much_shared_memory
from ..toolchain.frontend import function_state, ir_values, local_variables
from .spaces import buffer_type

_clock = itertools.count()


@dataclass
class _Lifetime:
    handle: Any
    kind: buffer_type
    start: float
    end: float

    def describe(self) -> tuple[str, int]:
        for name, value in local_variables().items():
            if getattr(value, "kind", None) == self.kind and ir_values(value.memory)[0] is self.handle:
                return f"{name}: {self.kind}", self.kind.nbytes
        return str(self.kind), self.kind.nbytes


class _Lifetimes(list[_Lifetime]):
    def check(self) -> None:
        for moment in (each.start for each in self):
            live = [each for each in self if each.start <= moment <= each.end]
            if (needed := sum(each.kind.nbytes for each in live)) > SHARED_BYTES:
                raise too_much_shared_memory("the kernel", needed, [each.describe() for each in live])


def note_allocation(memory: Any, kind: buffer_type, exclusive: bool) -> None:
    now, lifetimes = next(_clock), function_state(_Lifetimes)
    lifetimes.append(_Lifetime(ir_values(memory)[0], kind, *((-math.inf, math.inf) if exclusive else (now, now))))
    lifetimes.check()


def note_use(value: Any) -> None:
    """Extend the lifetime of each allocation that `value` holds."""
    now, lifetimes, handles = next(_clock), function_state(_Lifetimes), set(map(id, ir_values(value)))
    for each in lifetimes:
        if id(each.handle) in handles:
            each.end = max(each.end, now)
    lifetimes.check()
