"""`torch_bufops.explain`: what the backend does with each matmul of a model, and why."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any

import torch

from ...toolchain import dynamo
from ...toolchain.inductor import every_pass_runs
from .. import bufops
from ..passes.masks import MaskDecision
from .sites import Fp8Layer, Site, recording
from .summary import summary


@dataclass(frozen=True)
class Report:
    sites: list[Site]
    masks: list[MaskDecision]
    unfused_attention: list[str]
    graph_breaks: list[tuple[str, str]]  # the user's line, and Dynamo's reason
    was_compiled: bool  # whether the model had been through `torch.compile` already
    fp8: list[Fp8Layer] = field(default_factory=list)  # under `bufops.precision="fp8"`

    @property
    def share(self) -> float:
        """Of all matmul and attention FLOPs, those on our kernels."""
        return sum(site.flops for site in self.sites if site.fused) / max(sum(site.flops for site in self.sites), 1)

    def to_json(self) -> str:
        return json.dumps({"share": self.share, **asdict(self)}, indent=2, default=str)

    def __str__(self) -> str:
        return summary(self)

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
        with dynamo.uncompiled(model) as (original, was_compiled), recording() as record, every_pass_runs():
            torch.compile(original, backend=bufops, **settings)(*args, **kwargs)
        breaks = list(dict.fromkeys(dynamo.graph_breaks()))
    finally:
        torch.compiler.reset()
    return Report(record.sites, record.masks, record.unfused_attention, breaks, was_compiled, record.fp8)
