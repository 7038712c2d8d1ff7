"""Triton's compiler under settings of our own.

Triton reads its settings from globals that every kernel in the process shares. So we run a second instance of its
NVIDIA backend and of its `compile` function, whose globals are ours.
"""

import contextlib
import importlib.util
import os
import sys
from contextvars import ContextVar
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
import triton
from triton import knobs
from triton.backends.nvidia import compiler as shared_backend
from triton.compiler.compiler import compile as shared_compile

from .cache_hints import with_cache_hints
from .checked_cache import CacheUse, CheckedCache

_TORCHS_PTXAS = Path(torch.__file__).absolute().parent / "bin" / "ptxas"
_TRITONS_PTXAS = Path(shared_backend.__file__).parent / "bin" / "ptxas"

_printed: ContextVar[list[str]] = ContextVar("printed")


def assembler(capability: int) -> knobs.NvidiaTool:
    """Inductor switches to torch's ptxas in its workers, and midway elsewhere. Our kernels are tested with Triton's."""
    tool = shared_backend.get_ptxas(capability)
    return knobs.NvidiaTool.from_path(str(_TRITONS_PTXAS)) if Path(tool.path) == _TORCHS_PTXAS else tool


class _Overridden:
    """`original`, but for some attributes."""

    def __init__(self, original: Any, **overrides: Any) -> None:
        vars(self).update(overrides, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


class _CompilationKnobs(_Overridden):
    store_binary_only = False  # the launcher reads the PTX, and the simulator the TTGIR

    @property
    def disable_line_info(self) -> bool:
        """Source lines take a quarter of the compile time, so they are left out unless asked for."""
        return "TRITON_DISABLE_LINE_INFO" not in os.environ or self._original.disable_line_info


_knobs = _Overridden(knobs, compilation=_CompilationKnobs(knobs.compilation))


def _load_own_backend() -> Any:
    spec: Any = importlib.util.spec_from_file_location(f"{__name__}_backend", shared_backend.__file__)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    vars(module).update(
        knobs=_Overridden(_knobs, nvidia=_Overridden(knobs.nvidia, dump_ptxas_log=True)),
        get_ptxas=assembler,
        print=lambda text: _printed.get([]).append(text),  # Triton shows the assembler's log in no other way
    )
    return module


class Backend(_load_own_backend().CUDABackend):  # type: ignore[misc]
    def hash(self) -> str:
        """Others' builds of the same kernel have source lines, and no log."""
        return f"bufops {super().hash()}"

    def make_cubin(self, ptx: str, metadata: dict[str, Any], *args: Any) -> bytes:
        _printed.set([])
        cubin = super().make_cubin(with_cache_hints(ptx), metadata, *args)
        (metadata["assembler_log"],) = _printed.get()
        return cubin


def compile_source(source: Any, backend: Backend, options: dict[str, Any], cache: CacheUse) -> tuple[Any, str]:
    """What `triton.compile` returns, and the assembler's log."""
    if triton.compile is not shared_compile and cache.builds:
        return _compile_through_wrapper(source, backend, options)
    with contextlib.ExitStack() as locks:
        ours = {
            "knobs": _knobs,
            "make_backend": lambda target: backend,
            "get_cache_manager": lambda key: CheckedCache(cache, key, locks),
        }
        own = FunctionType(
            shared_compile.__code__, shared_compile.__globals__ | ours, argdefs=shared_compile.__defaults__
        )
        compiled = own(source, target=backend.target, options=options)
    return compiled, compiled.metadata.assembler_log


def _compile_through_wrapper(source: Any, backend: Backend, options: dict[str, Any]) -> tuple[Any, str]:
    """A tool that wraps `triton.compile` sees our kernels too. Its settings are the process's, so we assemble anew."""
    compiled, metadata = triton.compile(source, target=backend.target, options=options), dict[str, Any]()
    assembling = backend.parse_options(dict(options)), backend.target.arch
    compiled.asm["cubin"] = backend.make_cubin(compiled.asm["ptx"], metadata, *assembling)
    return compiled, metadata["assembler_log"]
