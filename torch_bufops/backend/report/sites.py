"""What happened to each matmul."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from torch.fx import Graph, Node

from ...toolchain.origin import mark_reported, module_path, source_of
from ...toolchain.sizes import expression_of, hint_of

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
    flops: int = 0  # in the call that was compiled
    source: str = ""  # as "model.py:12"


@dataclass
class Fp8Layer:
    """What `bufops.precision="fp8"` did with one linear layer, and with its two matmuls in backward."""

    module: str
    source: str
    shape: tuple[int, int, int]  # (M, N, K), in the call that was compiled
    reason: str  # why it keeps its precision; empty if it runs in FP8
    error: float | None = None  # the norm of its product's change, over that of the product


class NotFused(RuntimeError):
    """Raised under `bufops.strict`."""

    def __init__(self, site: Site, complaint: str) -> None:
        where = site.module or "the compiled function"
        super().__init__(f"bufops.strict: the {site.phase} matmul {site.shape} in {where}: {complaint}")


@dataclass
class Record:
    sites: list[Site] = field(default_factory=list)
    masks: list["MaskDecision"] = field(default_factory=list)
    unfused_attention: list[str] = field(default_factory=list)  # written-out attention that stays as matmuls, and why
    fp8: list[Fp8Layer] = field(default_factory=list)


def phase_of(graph: Graph) -> str:
    inputs = graph.find_nodes(op="placeholder")
    return "backward" if any(node.name.startswith("tangents") for node in inputs) else "forward"


def site_of(node: Node, phase: str, sizes: Sequence[Any], fused: bool, reason: str, **details: Any) -> Site:
    """For one matmul of `node`. Its `sizes` may be symbolic."""
    mark_reported(node)
    shape = tuple(int(size) if size.is_Integer else str(size) for size in map(expression_of, sizes))
    flops = 2 * math.prod(map(hint_of, sizes))
    return Site(module_path(node), phase, shape, fused, reason, flops=flops, source=source_of(node), **details)


def attention_sizes(q: Sequence[Any], k: Sequence[Any], v: Sequence[Any], phase: str) -> list[tuple[Any, ...]]:
    """Of attention's two matmuls, or of the four in backward, from its operands' shapes."""
    batch, queries, keys, size, value_size = math.prod(q[:-2]), q[-2], k[-2], q[-1], v[-1]
    forward = [(queries, keys, size), (queries, value_size, keys)]
    backward = [(keys, value_size, queries), (queries, keys, value_size), (queries, size, keys), (keys, size, queries)]
    return [(batch, *sizes) for sizes in (forward if phase == "forward" else backward)]


_record: ContextVar[Record] = ContextVar("record")


@contextlib.contextmanager
def recording() -> Iterator[Record]:
    token = _record.set(record := Record())
    try:
        yield record
    finally:
        _record.reset(token)


@contextlib.contextmanager
def attempt() -> Iterator[None]:
    """Forget what is recorded within, if that raises. Dynamo starts some graphs again."""
    lengths = [(entries, len(entries)) for entries in vars(current_record()).values()]
    try:
        yield
    except BaseException:
        for entries, length in lengths:
            del entries[length:]
        raise


def current_record() -> Record:
    """Outside `recording`, a record that nobody reads."""
    return _record.get(Record())
