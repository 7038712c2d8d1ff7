"""Compile a Triton or Gluon kernel for a named GPU, on any machine."""

import re
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from triton.experimental.gluon._runtime import GluonASTSource
from triton.runtime.jit import create_function_from_signature

from .checked_cache import CacheUse, kernel_cache
from .isolated import Backend, compile_source

HOPPER_CAPABILITY = 90
CUDA_HEADERS = Path(triton.__file__).parent / "backends" / "nvidia" / "include"


@dataclass(frozen=True, eq=False)
class Binary:
    """A compiled kernel."""

    compiled: Any  # Triton's CompiledKernel
    signature: tuple[Any, ...]  # a type name for each parameter, nested as the arguments are
    assembler_log: str  # what ptxas said as it made this very cubin: registers, spills and serialized MMAs

    @property
    def name(self) -> str:
        return self.compiled.metadata.name

    @property
    def shared_bytes(self) -> int:
        return self.compiled.metadata.shared

    @property
    def threads(self) -> int:
        return 32 * self.compiled.metadata.num_warps

    @property
    def scratch_bytes(self) -> tuple[int, int]:
        """Global memory that each block needs behind the two pointers that Triton appends, as under a sanitizer."""
        return self.compiled.metadata.global_scratch_size, self.compiled.metadata.profile_scratch_size

    @property
    def tensor_maps(self) -> list[dict[str, Any]]:
        """The box, swizzle and element size that the code assumes of each descriptor argument."""
        return self.compiled.metadata.tensordesc_meta or []

    def text(self, stage: str) -> str:
        """The program at one stage: "ttir" (plain Triton only), "ttgir" or "ptx"."""
        return self.compiled.asm[stage]

    @property
    def cubin(self) -> bytes:
        return self.compiled.asm["cubin"]

    def runtime_arguments(self, arguments: tuple[Any, ...]) -> list[tuple[str, Any]]:
        """The type and value of each argument that was not compiled in, with tuples flattened."""
        return list(_flatten(self.signature, arguments))

    @cached_property
    def parameter_bytes(self) -> list[int]:
        """The size of each parameter, as the kernel's own entry point declares it."""
        entry = self.text("ptx").split(".entry ", 1)[1].split(")", 1)[0]
        declared = re.findall(r"\.param (?:\.align \d+ )?\.[a-z]+(\d+) [^\[\n]*(?:\[(\d+)\])?", entry)
        return [int(bits) // 8 * int(count or 1) for bits, count in declared]

    @cached_property
    def spilled_bytes(self) -> int:
        """What a thread stores to its stack for want of registers, over all such instructions in the cubin."""
        if self.compiled.metadata.instrumentation_mode:
            return 0  # a sanitizer's own spills must not rule out the kernel that it is to check
        return max(map(int, re.findall(r"(\d+) bytes spill stores", self.assembler_log)))

    @property
    def spills(self) -> bool:
        return self.spilled_bytes > 0


class _OneFrontEndAtATime:
    """Python's parser fails now and then when threads share it. The later stages run side by side."""

    _lock = threading.RLock()

    def hash(self) -> str:
        with self._lock:
            return super().hash()  # type: ignore[misc]

    def make_ir(self, *args: Any, **kwargs: Any) -> Any:
        with self._lock:
            return super().make_ir(*args, **kwargs)  # type: ignore[misc]


class _GluonSource(_OneFrontEndAtATime, GluonASTSource):
    pass


class _TritonSource(_OneFrontEndAtATime, ASTSource):
    pass


def sanitizer() -> str:
    """The instrumentation that Triton adds to each kernel, such as "consan", if any."""
    return triton.knobs.compilation.instrumentation_mode


def compile_kernel(
    kernel: Any, /, *args: Any, capability: int = HOPPER_CAPABILITY, cache: CacheUse | None = None, **kwargs: Any
) -> tuple[Binary, tuple[Any, ...]]:
    """Compile as `kernel[grid](*args, **kwargs)` would. Also returns the arguments in parameter order.

    Tensors may be on any device: only their types and alignment count.
    """
    backend = Backend(GPUTarget("cuda", capability, 32))
    kwargs = {"enable_fp_fusion": True, **kwargs}  # Triton's default changes between releases
    kwargs["instrumentation_mode"] = sanitizer()  # so that its cache tells them apart
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    bound, specialization, extra = bind(*args, **kwargs)
    options, signature, constants, attributes = kernel._pack_args(backend, kwargs, bound, specialization, extra)
    source = (_GluonSource if kernel.is_gluon() else _TritonSource)(kernel, signature, constants, attributes)
    compiled, log = compile_source(source, backend, vars(options), cache or CacheUse(kernel_cache()))
    return Binary(compiled, tuple(signature.values()), log), tuple(bound.values())


def _flatten(types: tuple[Any, ...], values: tuple[Any, ...]) -> Iterator[tuple[str, Any]]:
    for type_name, value in zip(types, values, strict=True):
        if isinstance(type_name, tuple):
            yield from _flatten(type_name, value)
        elif type_name != "constexpr":
            yield type_name, value
