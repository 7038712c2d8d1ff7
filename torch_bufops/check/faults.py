"""What the simulator reports."""

from collections.abc import Sequence
from enum import StrEnum
from typing import Any, NamedTuple

from .source import Stack, authors_frame, format_stack


class FaultKind(StrEnum):
    DEADLOCK = "deadlock"
    READ_BEFORE_FULL = "read-before-full"
    OVERWRITTEN_IN_USE = "overwritten-in-use"
    MISSING_FENCE = "missing-fence"
    BYTE_COUNT = "byte-count"
    PHASE = "phase"
    BARRIER_MISUSE = "barrier-misuse"
    ACCUMULATOR_IN_FLIGHT = "accumulator-in-flight"
    EXIT_IN_FLIGHT = "exit-in-flight"
    OUT_OF_BOUNDS = "out-of-bounds"
    MISALIGNED = "misaligned"
    GLOBAL_RACE = "global-race"
    EARLY_ACCESS = "early-access"
    ASSERTION = "assertion"
    UNSUPPORTED = "unsupported"


class Site(NamedTuple):
    """A role at a place in the source."""

    role: str
    stack: Stack

    @property
    def file(self) -> str | None:
        frame = authors_frame(self.stack)
        return frame.file if frame else None

    @property
    def line(self) -> int | None:
        frame = authors_frame(self.stack)
        return frame.line if frame else None


class KernelFault(RuntimeError):
    """A kernel did something that could hang a GPU or give wrong results on one.

    `file` and `line` are the innermost frame of `stack` outside Triton and `torch_bufops.language`.
    `related` holds the other parties, each with a few words on what it does there.
    """

    def __init__(
        self, kind: FaultKind, detail: str, site: Site | None = None, related: Sequence[tuple[str, Site]] = ()
    ) -> None:
        super().__init__(kind, detail)
        self.kind = kind
        self.detail = detail
        self.site = site  # if None, the interpreter fills in the op that was running
        self.related = tuple(related)
        self.block: tuple[int, ...] | None = None

    @property
    def role(self) -> str | None:
        return self.site.role if self.site else None

    @property
    def stack(self) -> Stack:
        return self.site.stack if self.site else ()

    @property
    def file(self) -> str | None:
        return self.site.file if self.site else None

    @property
    def line(self) -> int | None:
        return self.site.line if self.site else None

    def __str__(self) -> str:
        where = f"In {self.role}" + (f" of block {self.block}:" if self.block else ":")
        parts = [f"{self.kind}: {self.detail}", where, format_stack(self.stack)]
        for action, site in self.related:
            parts += [f"{site.role} {action}:", format_stack(site.stack)]
        return "\n".join(parts)


def unsupported(what: Any) -> KernelFault:
    return KernelFault(FaultKind.UNSUPPORTED, f"the simulator does not know {what}")
