"""What happened to each matmul."""

import contextlib
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import sympy
from torch.fx import Graph

if TYPE_CHECKING:
    from ..passes.masks import MaskDecision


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
    masks: list["MaskDecision"] = field(default_factory=list)
    unfused_attention: list[str] = field(default_factory=list)  # written-out attention that stays as matmuls, and why


def phase_of(graph: Graph) -> str:
    inputs = graph.find_nodes(op="placeholder")
    return "backward" if any(node.name.startswith("tangents") for node in inputs) else "forward"


def shown_shape(sizes: Iterable[sympy.Expr]) -> tuple[int | str, ...]:
    return tuple(int(size) if size.is_Integer else str(size) for size in sizes)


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
