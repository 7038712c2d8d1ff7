"""`torch_bufops.explain`: what the backend does with each matmul of a model, and why."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any

import torch

from ...toolchain.inductor import every_pass_runs
from .. import bufops
from ..passes.masks import MaskDecision
from .sites import Site, recording

_COLUMNS = ("module", "phase", "shape", "kernel", "tiling", "fused us", "est. unfused us", "note")


@dataclass(frozen=True)
class Report:
    sites: list[Site]
    masks: list[MaskDecision]
    unfused_attention: list[str]

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=2, default=str)

    def __str__(self) -> str:
        rows = [_COLUMNS, *map(_row, self.sites)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
        summary = f"{sum(site.fused for site in self.sites)} of {len(self.sites)} matmuls run on bufops kernels"
        return "\n".join([*lines, summary, *(f"attention: {note}" for note in (*self.masks, *self.unfused_attention))])

    __repr__ = __str__


def explain(model: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Report:
    """Compile `model`, call it once, and report on every matmul, those of the backward pass included.

    Backward is compiled but not run. Like `torch._dynamo.explain`, this resets `torch.compile`.
    """
    return explain_with(model, {}, *args, **kwargs)


def explain_with(model: Callable[..., Any], settings: dict[str, Any], /, *args: Any, **kwargs: Any) -> Report:
    """`explain`, with `settings` as the keywords of `torch.compile`: `mode`, `options` and `dynamic`."""
    torch.compiler.reset()
    try:
        with recording() as record, every_pass_runs():
            torch.compile(model, backend=bufops, **settings)(*args, **kwargs)
    finally:
        torch.compiler.reset()
    return Report(record.sites, record.masks, record.unfused_attention)


def _row(site: Site) -> tuple[str, ...]:
    times = (f"{time:.1f}" if time else "-" for time in (site.fused_us, site.unfused_us))
    shape = " x ".join(map(str, site.shape))
    return site.module or "-", site.phase, shape, site.kernel or "unfused", site.tiling or "-", *times, site.reason
