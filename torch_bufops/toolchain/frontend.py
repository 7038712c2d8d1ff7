"""Extend Gluon's front end: functions that run as Python while a kernel compiles, and compound values."""

import dataclasses
import functools
import hashlib
import importlib
import inspect
import linecache
import sys
import weakref
from collections.abc import Callable
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.runtime.jit import JITFunction

from .carries import Guarded, guard_current_function
from .fingerprint import fingerprint

_generated: dict[str, str] = {}  # the text of each generated module
_compiling: ContextVar[dict[str, Any]] = ContextVar("compiling")


@gluon.constexpr_function
def _cache_salt() -> None:
    """Triton's cache key skips the source of builtins, and of a config's properties. This stands in for ours."""


_cache_salt.hash = fingerprint("toolchain", "language", "kernels")


def builtin(function: Callable[..., Any]) -> Any:
    """Make `function` callable from a kernel. It receives plain Python for whatever is known at compile time."""

    @functools.wraps(function)
    def wrapper(*args: Any, _semantic: Any = None, _generator: Any = None, **kwargs: Any) -> Any:
        context = {"_semantic": _semantic, "_generator": _generator} if _semantic else _compiling.get(None)
        if context is None:
            raise RuntimeError(f"{function.__qualname__} works only inside a kernel; decorate the caller with @bl.jit")
        token = _compiling.set(context)
        try:
            result = function(*to_python(args), **{name: to_python(value) for name, value in kwargs.items()})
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


@builtin
def require(condition: Any, message: str) -> None:
    """A device assertion on a scalar. Triton's own are compiled only in its debug mode."""
    _compiling.get()["_semantic"].builder.create_assert(condition.handle, message)


def parameter_symbol(argument: Any) -> str:
    """PTX's name for an argument of the kernel. Gluon has no other way to take a descriptor's address."""
    generator = _compiling.get()["_generator"]
    if not generator.is_kernel:
        raise ValueError("descriptors can be prefetched only in the kernel's own function, not in one that it calls")
    arguments = [generator.fn.args(index).id() for index in range(generator.fn.get_num_args())]
    return f"{generator.function_name}_param_{arguments.index(argument.handle.id())}"


def launch_options() -> Any:
    """The options that the kernel is compiled with, such as `maxnreg` and `arch`."""
    return _compiling.get()["_semantic"].builder.options


def function_state(kind: Callable[[], Any]) -> Any:
    """The one instance of `kind` that belongs to the jit function being compiled."""
    states = vars(_compiling.get()["_generator"]).setdefault("bufops_states", {})
    if kind not in states:
        states[kind] = kind()
    return states[kind]


def local_variables() -> dict[str, Any]:
    """Those of the jit function being compiled."""
    return _compiling.get()["_generator"].lscope


def ir_values(value: Any) -> list[Any]:
    """The IR values inside a kernel value. They keep their identity within one jit function."""
    handles: list[Any] = []
    _to_kernel(value)._flatten_ir(handles)
    return handles


def is_jit_function(value: Any) -> bool:
    return isinstance(value, JITFunction)


def allocate_for_whole_kernel(*arguments: Any) -> Any:
    """Shared memory that is live from the kernel's first instruction to its last, so that nothing overlaps it."""
    generator = _compiling.get()["_generator"]
    builder = generator.builder
    here, block = builder.get_insertion_point(), builder.get_insertion_block()
    if not (generator.is_kernel and block.get_num_arguments() and block.arg(0).id() == generator.fn.args(0).id()):
        raise ValueError(
            "an exclusive buffer is allocated in the kernel's own function, "
            "outside loops and branches and before any early return"
        )
    builder.set_insertion_point_to_start(block)
    memory = emit(gl.allocate_shared_memory, *arguments)
    builder.restore_insertion_point(here)
    if "ret" not in vars(builder):
        builder.ret = _ReleasingReturn(weakref.proxy(generator))  # a cycle through the builder is never collected
    builder.ret.allocations.append(memory)
    return memory


@dataclasses.dataclass
class _ReleasingReturn:
    """Stands in for one kernel's return instruction, and gives each allocation a last use before it."""

    generator: Any
    allocations: list[Any] = dataclasses.field(default_factory=list)

    def __call__(self, results: list[Any]) -> Any:
        for memory in self.allocations:
            memory._keep_alive(_semantic=self.generator.semantic)
        return type(self.generator.builder).ret(self.generator.builder, results)


def emit_partitions(calls: list[Any], warps: list[int], registers: list[int], entering: Callable[[str], None]) -> None:
    """`gl.warp_specialize`, which first tells `entering` the function name of each partition that it compiles."""
    context = _compiling.get()
    generator = _AnnouncingGenerator(context["_generator"], entering)
    gl.warp_specialize(calls, warps, registers, _semantic=context["_semantic"], _generator=generator)


@dataclasses.dataclass
class _AnnouncingGenerator:
    generator: Any
    entering: Callable[[str], None]

    def call_JitFunction(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        self.entering(function.__name__)
        return self.generator.call_JitFunction(function, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.generator, name)


class Record(Guarded):
    """An immutable kernel value with named fields. Fields that hold no IR value are part of its type."""

    def __init__(self, **fields: Any) -> None:
        guard_current_function()
        for name, value in fields.items():
            setattr(self, name, _to_kernel(value) if _holds_ir(value) else value)

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")

    def __str__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value}' for name, value in vars(self).items())})"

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
        return isinstance(other, _RecordType) and vars(self) == vars(other)

    def mangle(self) -> str:
        fields = [*sorted(self.constants.items()), *((name, kind.mangle()) for name, kind in self.types.items())]
        return self.record.__name__ + hashlib.sha256(repr(fields).encode()).hexdigest()[:16]

    def _flatten_ir_types(self, builder: Any, out: list[Any]) -> None:
        for kind in self.types.values():
            kind._flatten_ir_types(builder, out)

    def _unflatten_ir(self, handles: list[Any], cursor: int) -> tuple[Record, int]:
        guard_current_function()  # which receives the record as an argument or as a call's result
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
        sys.modules[name], _generated[name] = module, text
    return sys.modules[name]


def with_stable_key(kernel: Any) -> Any:
    """For a kernel of this package, or a generated one, whose module's name is a digest of its text.

    Triton's own cache key depends on which kernels the process has seen before, so another process would miss.
    """
    sources = fingerprint("toolchain", "language", "kernels", "epilogue")
    kernel.hash = f"{sources} {kernel.fn.__module__} {kernel.fn.__name__}"
    return kernel


def reference_to(kernel: Any) -> Callable[[], Any]:
    """A call that another process can unpickle, and that finds `kernel` there."""
    module = kernel.fn.__module__
    return functools.partial(_find_kernel, module, _generated.get(module), kernel.fn.__name__)


def _find_kernel(module: str, text: str | None, name: str) -> Any:
    return with_stable_key(getattr(load_source(text) if text else importlib.import_module(module), name))


def _as_constants(value: Any) -> Any:
    if isinstance(value, tuple):
        return gl.tuple([_as_constants(item) for item in value])
    return gl.constexpr(Constants(value) if dataclasses.is_dataclass(value) else value)


def _holds_ir(value: Any) -> bool:
    return any(map(_holds_ir, value)) if isinstance(value, tuple) else isinstance(value, gl.base_value)


def to_python(value: Any) -> Any:
    if isinstance(value, gl.constexpr):
        return to_python(value.value)
    if isinstance(value, gl.tuple) and value.type.fields and all(value.type.fields):
        return value  # a named tuple keeps its names
    return tuple(map(to_python, value)) if isinstance(value, (tuple, list, gl.tuple)) else value


def _to_kernel(value: Any) -> Any:
    if isinstance(value, tuple):
        return gl.tuple([_to_kernel(item) for item in value])
    return value if isinstance(value, gl.base_value) else gl.constexpr(value)
