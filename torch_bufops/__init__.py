"""Matmul epilogues as warp-specialized kernels, behind `torch.compile(model, backend="bufops")`."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

if sys.orig_argv[-3:] != ["-m", __name__, "doctor"]:  # the doctor must start even where these fail
    from . import check, language, ops

if TYPE_CHECKING:
    from .backend.report.compare import compare
    from .backend.report.explain import explain, explain_with

__all__ = ["check", "compare", "explain", "explain_with", "language", "ops"]
_LAZY = {"compare": "compare", "explain": "explain", "explain_with": "explain"}  # these import Inductor, which is slow


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f".backend.report.{_LAZY[name]}", __name__), name)
