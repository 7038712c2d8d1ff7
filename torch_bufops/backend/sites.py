"""What happened to each matmul."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field

from .masks import MaskDecision


@dataclass(frozen=True)
class Site:
    module: str
    phase: str  # "forward" or "backward"
    shape: tuple[int | str, ...]  # (M, N, K), or (B, M, N, K); a dynamic size is its expression
    fused: bool  # whether our kernel runs the matmul
    reason: str  # why not, or what ended the region; empty if nothing stood in the way
    operations: tuple[str, ...] = ()
    kernel: str = ""
    tiling: str = ""
    fused_us: float | None = None
    unfused_us: float | None = None


@dataclass
class Record:
    sites: list[Site] = field(default_factory=list)
    masks: list[MaskDecision] = field(default_factory=list)


_record: ContextVar[Record] = ContextVar("record")


@contextlib.contextmanager
def recording() -> Iterator[Record]:
    token = _record.set(record := Record())
    try:
        yield record
    finally:
        _record.reset(token)


def current_record() -> Record:
    """Outside `recording`, a record that nobody reads."""
    return _record.get(Record())
