"""Matmul epilogues as warp-specialized kernels, behind `torch.compile(model, backend="bufops")`."""

import sys
from typing import TYPE_CHECKING, Any

if sys.orig_argv[-3:] != ["-m", __name__, "doctor"]:  # the doctor must start even where these fail
    from . import check, language, ops

if TYPE_CHECKING:
    from .backend.report.explain import explain, explain_with

__all__ = ["check", "explain", "explain_with", "language", "ops"]


def __getattr__(name: str) -> Any:
    if name not in ("explain", "explain_with"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from .backend.report import explain as report

    return getattr(report, name)
