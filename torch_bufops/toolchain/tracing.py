"""Run PyTorch on the fake tensors of Dynamo's graph, and see which ATen operators it calls."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._guards import detect_fake_mode
from torch._prims_common import is_contiguous_or_false as is_contiguous
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.utils._python_dispatch import TorchDispatchMode, is_traceable_wrapper_subclass
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["is_contiguous"]


class Untraceable(RuntimeError):
    """PyTorch cannot run a call on fake tensors outside the context that Dynamo ran it in."""


@dataclass(frozen=True)
class AtenCall:
    op: Any
    arguments: dict[str, Any]  # by their names in the schema, with defaults filled in
    result: Any
    grad_enabled: bool

    @property
    def written(self) -> list[torch.Tensor]:
        return tensors_in([self.arguments[name] for name in _written_names(self.op)])

    @property
    def changes_metadata(self) -> bool:
        """Whether it changes a tensor's sizes, strides, storage or history in place, as `transpose_` does."""
        return torch.Tag.inplace_view in self.op.tags


def name_of(op: Any) -> str:
    """As "add" or "add_" for ATen's operators, and as "namespace::name" for others. A Python function has its own."""
    return op._schema.name.removeprefix("aten::") if hasattr(op, "_schema") else op.__name__


def by_name(op: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    return {
        name: args[place] if place < len(args) else kwargs.get(name, default)
        for place, (name, default, _) in enumerate(_parameters(op))
    }


def as_passed(op: Any, arguments: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The inverse of `by_name`."""
    keywords = {name: arguments[name] for name, _, keyword_only in _parameters(op) if keyword_only}
    return tuple(value for name, value in arguments.items() if name not in keywords), keywords


@functools.cache
def _parameters(op: Any) -> list[tuple[str, Any, bool]]:
    if not hasattr(op, "_schema"):
        return [(p.name, p.default, p.kind is p.KEYWORD_ONLY) for p in inspect.signature(op).parameters.values()]
    return [(each.name, each.default_value, each.kwarg_only) for each in op._schema.arguments]


def writes_an_argument(target: Any) -> bool:
    return hasattr(target, "_schema") and bool(_written_names(target))


@functools.cache
def _written_names(op: Any) -> list[str]:
    return [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]


def tensors_in(value: Any) -> list[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        return [value]
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def map_tensors(function: Callable[[torch.Tensor], Any], value: Any) -> Any:
    return tree_map_only(torch.Tensor, function, value)


def is_dense_fake(value: Any) -> bool:
    """A dense fake tensor: not a subclass such as DTensor, nor a wrapper of `torch.func`."""
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def storage_of(tensor: Any) -> int:
    """Equal for tensors that share memory, through wrappers too."""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return storage_of(torch._C._functorch.get_unwrapped(tensor))
    if is_traceable_wrapper_subclass(tensor):
        return storage_of(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else id(tensor)


def literal_value(tensor: torch.Tensor) -> Any:
    """The number in a one-element tensor that `torch.tensor(...)` made while tracing, or None."""
    if type(tensor) is not torch.Tensor or tensor.numel() != 1 or tensor.is_meta:
        return None
    with unset_fake_temporarily():
        return tensor.item()


@functools.lru_cache(maxsize=256)
def rounded(number: float, dtype: torch.dtype) -> float:
    with unset_fake_temporarily():
        return float(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype))


def fake_mode_of(examples: Any) -> Any:
    """Dynamo's own. The one that is current while a backend runs belongs to AOTAutograd."""
    return next((each.fake_mode for each in tensors_in(examples) if isinstance(each, FakeTensor)), detect_fake_mode())


@contextlib.contextmanager
def faking(fake_mode: Any) -> Iterator[None]:
    """Run PyTorch on fake tensors, leaving no guard behind: Dynamo and AOTAutograd add those that the graph needs."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(_disable_saved_tensors_hooks_during_tracing())  # a checkpoint would count our examples
        stack.enter_context(enable_python_dispatcher())
        stack.enter_context(fake_mode)
        if fake_mode.shape_env is not None:
            stack.enter_context(fake_mode.shape_env.ignore_fresh_unbacked_symbols())
            stack.enter_context(fake_mode.shape_env.suppress_guards())
        yield


@contextlib.contextmanager
def noting_saved_storages() -> Iterator[set[int]]:
    """Yields the storages of the tensors that autograd saves within the block."""
    storages: set[int] = set()

    def pack(tensor: torch.Tensor) -> torch.Tensor:
        storages.add(storage_of(tensor))
        return tensor.detach()

    with contextlib.ExitStack() as stack:
        set_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing
        stack.callback(set_tracing, set_tracing(False))  # Dynamo has switched such hooks off
        stack.enter_context(torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor))
        yield storages


def record(function: Callable[[], Any], whole: Container[str] = ()) -> tuple[Any, list[AtenCall]]:
    """Call `function` under `faking`; return its result and the ATen calls that it made, after autocast.

    Composite operators are taken apart, except those named in `whole`. Autograd sees nothing and no tensor's metadata
    changes, so Dynamo's examples can be the arguments.
    """
    recorder = _Recorder(whole)
    try:
        with torch._C._AutoDispatchBelowADInplaceOrView(), recorder:
            return function(), recorder.calls
    except Exception as error:  # PyTorch's errors have no common base
        raise Untraceable(str(error).partition("\n")[0] or type(error).__name__) from error


class _Recorder(TorchDispatchMode):
    def __init__(self, whole: Container[str], is_inner: bool = False) -> None:
        super().__init__()
        self.calls: list[AtenCall] = []
        self._whole, self._is_inner = whole, is_inner  # an inner one only takes a whole operator apart

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "prim":  # questions about a tensor, such as its device
            return op(*args, **kwargs)
        if op is torch.ops.aten.detach_.default and self.calls and args[0] is self.calls[-1].result:
            return args[0]  # as `torch.tensor` does to the tensor that it has just made
        if torch.Tag.inplace_view in op.tags and not self._is_inner:
            result = args[0]
        elif _is_composite(op) and all(map(is_dense_fake, tensors_in(args[:1]))):
            # Fake tensors get some composites wrong, which autograd otherwise takes apart before they arrive.
            # A mode's handler runs with autocast off, but the parts must see it.
            is_whole = name_of(op) in self._whole
            with torch.overrides.enable_reentrant_dispatch(), _Recorder((), is_inner=True) if is_whole else self:
                result = op.decompose(*args, **kwargs)
            if not is_whole:
                return result
        else:
            result = op(*args, **kwargs)
        if not self._is_inner:
            self.calls.append(AtenCall(op, by_name(op, args, kwargs), result, torch.is_grad_enabled()))
        return result


@functools.cache
def _is_composite(op: Any) -> bool:
    is_dispatched = op.namespace == "aten" and torch._C._dispatch_has_kernel(op.name())
    return is_dispatched and torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd")
