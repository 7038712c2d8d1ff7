"""Extend Gluon's front end: functions that run as Python while a kernel compiles, and compound values."""

import dataclasses
import functools
import hashlib
import inspect
import linecache
import sys
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.runtime.jit import JITFunction

from .fingerprint import fingerprint

_compiling: ContextVar[dict[str, Any]] = ContextVar("compiling")


@gluon.constexpr_function
def _cache_salt() -> None:
    """Triton's cache key skips the source of builtins. This stands in for ours."""


_cache_salt.hash = fingerprint("toolchain", "language")


def builtin(function: Callable[..., Any]) -> Any:
    """Make `function` callable from a kernel. It receives plain Python for whatever is known at compile time."""

    @functools.wraps(function)
    def wrapper(*args: Any, _semantic: Any = None, _generator: Any = None, **kwargs: Any) -> Any:
        context = {"_semantic": _semantic, "_generator": _generator} if _semantic else _compiling.get(None)
        if context is None:
            raise RuntimeError(f"{function.__qualname__} works only inside a kernel; decorate the caller with @bl.jit")
        token = _compiling.set(context)
        try:
            result = function(*_to_python(args), **{name: _to_python(value) for name, value in kwargs.items()})
        finally:
            _compiling.reset(token)
        return _to_kernel(result) if _semantic and result is not None else result

    # The front end passes its state only to functions whose signature asks for it.
    state = {"__triton_builtin__": True, "__triton_aggregate__": True, "hash_attrs": [_cache_salt]}
    vars(wrapper).update(state, __signature__=inspect.signature(wrapper, follow_wrapped=False))
    return wrapper


def emit(operation: Any, *args: Any, **kwargs: Any) -> Any:
    """From inside a builtin, call a Gluon operation or a jit function."""
    context = _compiling.get()
    if isinstance(operation, JITFunction):
        return context["_generator"].call_JitFunction(operation, [_to_kernel(arg) for arg in args], kwargs)
    wanted = inspect.signature(operation).parameters
    return operation(*args, **kwargs, **{name: value for name, value in context.items() if name in wanted})


def side_effect(instruction: str, after: tuple[Any, ...] = ()) -> None:
    """Emit a PTX instruction that has no operands. The compiler computes the 32-bit scalars `after` before it."""
    emit(gl.inline_asm_elementwise, f"{instruction} // $0", "=r" + ",r" * len(after), after, gl.int32, False, 1)


def parameter_symbol(argument: Any) -> str:
    """PTX's name for an argument of the kernel. Gluon has no other way to take a descriptor's address."""
    generator = _compiling.get()["_generator"]
    if not generator.is_kernel:
        raise ValueError("descriptors can be prefetched only in the kernel's own function, not in one that it calls")
    arguments = [generator.fn.args(index).id() for index in range(generator.fn.get_num_args())]
    return f"{generator.function_name}_param_{arguments.index(argument.handle.id())}"


class Record(gl.base_value):
    """An immutable kernel value with named fields. Fields that hold no IR value are part of its type."""

    def __init__(self, **fields: Any) -> None:
        for name, value in fields.items():
            setattr(self, name, _to_kernel(value) if _holds_ir(value) else value)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    @property
    def type(self) -> Any:
        constants = {name: value for name, value in vars(self).items() if not isinstance(value, gl.base_value)}
        types = {name: value.type for name, value in vars(self).items() if name not in constants}
        return _RecordType(type(self), constants, types)

    def _flatten_ir(self, handles: list[Any]) -> None:
        for value in vars(self).values():
            if isinstance(value, gl.base_value):
                value._flatten_ir(handles)

    def _set_name(self, builder: Any, name: str) -> None:
        """Naming IR values after variables is optional."""


class _RecordType(gl.base_type):
    def __init__(self, record: type[Record], constants: dict[str, Any], types: dict[str, Any]) -> None:
        self.record, self.constants, self.types = record, constants, types

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _RecordType) and self.mangle() == other.mangle()

    def mangle(self) -> str:
        fields = [*sorted(self.constants.items()), *((name, kind.mangle()) for name, kind in self.types.items())]
        return self.record.__name__ + hashlib.sha256(repr(fields).encode()).hexdigest()[:16]

    def _flatten_ir_types(self, builder: Any, out: list[Any]) -> None:
        for kind in self.types.values():
            kind._flatten_ir_types(builder, out)

    def _unflatten_ir(self, handles: list[Any], cursor: int) -> tuple[Record, int]:
        value = object.__new__(self.record)
        value.__dict__.update(self.constants)
        for name, kind in self.types.items():
            value.__dict__[name], cursor = kind._unflatten_ir(handles, cursor)
        return value, cursor


@dataclasses.dataclass(frozen=True)
class Constants:
    """Shows a frozen dataclass to a kernel. Gluon takes plain attributes for constants only in some places."""

    source: Any

    @property
    def type(self) -> Any:
        return gl.constexpr(self).type

    def __getattr__(self, name: str) -> Any:
        return _as_constants(getattr(object.__getattribute__(self, "source"), name))


def load_source(text: str) -> ModuleType:
    """Import generated kernel code. Triton reads a function's source back, so the text is registered too."""
    name = "bufops_generated_" + hashlib.sha256(text.encode()).hexdigest()[:16]
    if name not in sys.modules:
        module, path = ModuleType(name), f"{name}.py"
        linecache.cache[path] = (len(text), None, text.splitlines(keepends=True), path)
        exec(compile(text, path, "exec"), vars(module))
        sys.modules[name] = module
    return sys.modules[name]


def _as_constants(value: Any) -> Any:
    if isinstance(value, tuple):
        return gl.tuple([_as_constants(item) for item in value])
    return gl.constexpr(Constants(value) if dataclasses.is_dataclass(value) else value)


def _holds_ir(value: Any) -> bool:
    return any(map(_holds_ir, value)) if isinstance(value, tuple) else isinstance(value, gl.base_value)


def _to_python(value: Any) -> Any:
    if isinstance(value, gl.constexpr):
        return _to_python(value.value)
    if isinstance(value, gl.tuple) and value.type.fields and all(value.type.fields):
        return value  # a named tuple keeps its names
    return tuple(map(_to_python, value)) if isinstance(value, (tuple, list, gl.tuple)) else value


def _to_kernel(value: Any) -> Any:
    if isinstance(value, tuple):
        return gl.tuple([_to_kernel(item) for item in value])
    return value if isinstance(value, gl.base_value) else gl.constexpr(value)
