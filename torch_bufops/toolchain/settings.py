"""Triton's settings for the kernels that we generate."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from triton import knobs
from triton.backends.nvidia.compiler import get_ptxas_version

from .checked_cache import CheckedCache
from .torch_private import inductor_cache

_TORCHS_PTXAS = str(Path(torch.__file__).absolute().parent / "bin" / "ptxas")

_lock = threading.Lock()
_users: list[object] = []
_undo = contextlib.ExitStack()


def kernel_cache() -> Path:
    """Inductor sets an unset TRITON_CACHE_DIR midway, so Triton's choice would differ between cold and warm starts."""
    inductors = inductor_cache() / "triton"
    chosen = Path(os.environ.get("TRITON_CACHE_DIR") or inductors)
    return inductors / "bufops" if chosen.is_relative_to(inductors) else chosen


@contextlib.contextmanager
def own_settings(cache: Path) -> Iterator[None]:
    """Triton has only the whole process's settings, so ours hold while any thread is inside."""
    with _lock:
        if not _users:
            _override(knobs.cache, "dir", str(cache))
            _override(knobs.cache, "manager_class", CheckedCache)
            _override(knobs.compilation, "store_binary_only", False)  # the launcher reads the PTX
            if "TRITON_DISABLE_LINE_INFO" not in os.environ:  # source lines take a quarter of the compile time
                _override(knobs.compilation, "disable_line_info", True)
            if os.environ.get("TRITON_PTXAS_PATH") == _TORCHS_PTXAS:
                _use_tritons_ptxas()
        _users.append(cache)
    try:
        yield
    finally:
        with _lock:
            _users.pop()
            if not _users:
                _undo.close()


def _use_tritons_ptxas() -> None:
    """Inductor switches to torch's own in its workers, and midway elsewhere. Our kernels were timed with Triton's."""
    _undo.callback(get_ptxas_version.cache_clear)
    _override(knobs.nvidia, "ptxas", None)
    get_ptxas_version.cache_clear()  # it is part of Triton's cache key


def _override(group: Any, name: str, value: object) -> None:
    """Triton's own setter changes the environment, which can fail a thread that is just starting ptxas."""
    values = vars(group)
    _undo.callback(values.update, {name: values[name]} if name in values else {})
    _undo.callback(values.pop, name, None)
    values[name] = value
