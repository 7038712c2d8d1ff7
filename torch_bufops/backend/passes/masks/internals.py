"""Everything that this package takes from PyTorch's private modules: fake tensors, sizes, and tracing to ATen."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.utils import _disable_saved_tensors_hooks_during_tracing
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_scalar, statically_known_true
from torch.nn.attention import SDPBackend
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from .logic import Linear, Variable

__all__ = ["statically_known_true"]


class Untraceable(Exception):
    """PyTorch cannot run a call on fake tensors outside the context that Dynamo ran it in."""


@dataclass(frozen=True)
class AtenCall:
    name: str  # "add", or "namespace::name" outside ATen
    arguments: dict[str, Any]  # in the schema's order, with defaults filled in
    written: tuple[torch.Tensor, ...]
    changes_metadata: bool
    result: Any


def example(node: Node) -> Any:
    """What Dynamo computed for a node, as it stands at the end of the graph."""
    return node.meta.get("example_value")


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def is_plain(value: Any) -> bool:
    """A dense fake tensor: not a subclass such as DTensor, nor a wrapper of `torch.func`."""
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def storage_of(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def is_checkpoint(node: Node) -> bool:
    return node.target is torch.ops.higher_order.tag_activation_checkpoint


def is_higher_order(node: Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def changes_metadata(node: Node) -> bool:
    """Whether a node changes a tensor's sizes, strides or storage in place, as `transpose_` does."""
    name = target_name(node)
    if node.op not in ("call_function", "call_method") or not name.endswith("_") or name.startswith("_"):
        return False
    packet = getattr(torch.ops.aten, name, None)
    return packet is not None and any(torch.Tag.inplace_view in getattr(packet, o).tags for o in packet.overloads())


def target_name(node: Node) -> str:
    return str(getattr(node.target, "__name__", node.target)).partition(".")[0]


def selected_backends(node: Node) -> tuple[tuple[SDPBackend, ...], bool] | None:
    """For a node that enters or leaves `sdpa_kernel`: the backends now allowed, and whether their order counts."""
    if node.target is not torch.nn.attention._sdpa_kernel:
        return None
    backends: Any = node.args[0]
    return tuple(getattr(SDPBackend, backend.args[0]) for backend in backends), any(node.args[1:])


def linear_size(size: int | torch.SymInt) -> Linear:
    """A size as a term. Its variables are bounded by what the graph's guards already check."""
    if isinstance(size, int):
        return Linear(int(size))
    expression = sympy.expand(size.node.expr)
    parts = expression.as_coefficients_dict()
    if not all(factor.is_Integer for factor in parts.values()):
        parts = {expression: 1}
    total = Linear(0)
    for part, factor in parts.items():
        if part == 1:
            total += int(factor)
            continue
        bounds = size.node.shape_env.bound_sympy(part)
        lower, upper = (Linear(int(b)) if isinstance(b, sympy.Integer) else None for b in (bounds.lower, bounds.upper))
        total += Variable(part, lower, upper).term * int(factor)
    return total


def typical_value(size: int | torch.SymInt) -> int:
    """A size's value when every symbol in it is large. Orders strides without adding a guard."""
    if isinstance(size, int):
        return size
    expression = size.node.expr
    return int(expression.subs(dict.fromkeys(expression.free_symbols, 4096)))


def hinted(size: int | torch.SymInt) -> int:
    """A size's value in the call that is being compiled, without a guard."""
    return size if isinstance(size, int) else typical_value(size) if size.node.hint is None else int(size.node.hint)


def fixed(number: Any) -> Any:
    """A symbolic number's value, to which the graph is then specialized; None if it depends on a tensor's data."""
    if not isinstance(number, torch.SymInt | torch.SymFloat | torch.SymBool):
        return number
    return None if number.node.hint is None else guard_scalar(number)


@functools.lru_cache(maxsize=256)
def rounded(number: float, dtype: torch.dtype) -> float:
    with unset_fake_temporarily():
        return float(torch.tensor(number, dtype=torch.float64, device="cpu").to(dtype))


def literal_value(tensor: torch.Tensor) -> Any:
    """The number in a one-element tensor that `torch.tensor(...)` made while tracing, or None."""
    if isinstance(tensor, FakeTensor) or tensor.numel() != 1 or tensor.is_meta:
        return None
    with unset_fake_temporarily():
        return tensor.item()


@contextlib.contextmanager
def faking(like: Any, *, guards: bool = True) -> Iterator[None]:
    """Run PyTorch on fake tensors of the same family as `like`, whatever modes the caller is in."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch._C._DisableAutocast())
        stack.enter_context(_disable_saved_tensors_hooks_during_tracing())  # a checkpoint would count our examples
        stack.enter_context(enable_python_dispatcher())
        stack.enter_context(like.fake_mode)
        shape_env = like.fake_mode.shape_env
        if shape_env is not None:
            stack.enter_context(shape_env.ignore_fresh_unbacked_symbols())
            if not guards:
                stack.enter_context(shape_env.suppress_guards())
        yield


def trace_to_aten(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, list[AtenCall]]:
    """Call one of PyTorch's functions under `faking`; return its result and the ATen calls that it made."""
    recorder = _Recorder()
    try:
        with recorder:
            result = function(*args, **kwargs)
    except Exception as error:  # Only PyTorch's code runs here, and its errors have no common base.
        raise Untraceable(str(error).partition("\n")[0] or type(error).__name__) from error
    return result, [_describe(*call) for call in recorder.calls]


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[tuple[Any, Any, Any, Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output in op.tags:
            raise RuntimeError("it reads a tensor's value")
        result = op(*args, **(kwargs or {}))
        if op.namespace != "prim":
            self.calls.append((op, args, kwargs or {}, result))
        return result


def _describe(op: Any, args: Any, kwargs: Any, result: Any) -> AtenCall:
    parameters = op._schema.arguments
    arguments = {
        parameter.name: args[place] if place < len(args) else kwargs.get(parameter.name, parameter.default_value)
        for place, parameter in enumerate(parameters)
    }
    written = [arguments[p.name] for p in parameters if p.alias_info is not None and p.alias_info.is_write]
    name = op._schema.name.removeprefix("aten::")
    return AtenCall(name, arguments, tuple(tensors_in(written)), torch.Tag.inplace_view in op.tags, result)
