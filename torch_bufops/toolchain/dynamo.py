"""What Dynamo records on its graph's nodes, and its higher-order operators."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._dynamo.eval_frame import innermost_fn
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch._dynamo.utils import get_static_address_type
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node
from torch.fx.traceback import get_current_meta
from torch.utils._sympy.symbol import SymT, symbol_is_type
from torch.utils.checkpoint import CheckpointPolicy
from torch.utils.flop_counter import flop_registry

from .origin import innermost_line

_CONTEXT_FN = "_checkpoint_context_fn"
_ADDED = "bufops_added"


def example(node: Node) -> Any:
    """What Dynamo computed for a node. A tensor's metadata are those at the end of the graph."""
    return node.meta.get("example_value")


def set_example(node: Node, value: Any) -> None:
    node.meta["example_value"] = value


def has_static_address(tensor: torch.Tensor) -> bool:
    """Whether it is a parameter or a buffer, or `mark_static_address` has marked it."""
    return isinstance(tensor, torch.nn.Parameter) or get_static_address_type(tensor) is not None


def is_checkpoint(node: Node) -> bool:
    return node.target is torch.ops.higher_order.tag_activation_checkpoint


def is_plain_call(node: Node) -> bool:
    """Whether a higher-order operator only calls its subgraph."""
    return is_checkpoint(node) or node.target is torch.ops.higher_order.invoke_subgraph


def is_higher_order(node: Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def has_policy(body: GraphModule) -> bool:
    """Whether a checkpoint's body is selective."""
    return _CONTEXT_FN in body.meta


def mark_as_added(node: Node) -> None:
    node.meta["custom"] = {**node.meta.get("custom", {}), _ADDED: True}


def is_added(node: Node) -> bool:
    return _ADDED in node.meta.get("custom", {})


def extend_policy(body: GraphModule) -> None:
    """Have a selective checkpoint treat the matmuls and attention in added nodes as it treated the last of the user's.

    The user's policy never sees an added operator, so one that counts calls keeps its count.
    """
    make_contexts = body.meta[_CONTEXT_FN]

    @functools.wraps(make_contexts)  # which keeps the hash that a user may have attached for AOTAutograd's cache
    def extended() -> Any:
        contexts = make_contexts()
        for context in contexts:
            if hasattr(context, "policy_fn"):
                context.policy_fn = _inheriting(context.policy_fn)
        return contexts

    body.meta[_CONTEXT_FN] = extended


def _inheriting(policy: Callable[..., Any]) -> Callable[..., Any]:
    last_verdict = CheckpointPolicy.PREFER_RECOMPUTE

    def inheriting(context: Any, op: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal last_verdict
        is_costly = getattr(op, "overloadpacket", None) in flop_registry or "attention" in op.__name__
        if _ADDED in get_current_meta().get("custom", {}):
            return last_verdict if is_costly else CheckpointPolicy.PREFER_RECOMPUTE
        verdict = policy(context, op, *args, **kwargs)
        last_verdict = verdict if is_costly else last_verdict
        return verdict

    return inheriting


def restart_if_floats_are_guarded() -> None:
    """Have Dynamo trace again with a constant for each Python float that the graph's guards mention."""
    shape_env = getattr(detect_fake_mode(), "shape_env", None)
    symbols = {symbol for guard in shape_env.guards for symbol in guard.expr.free_symbols} if shape_env else set()
    names = [str(symbol) for symbol in symbols if symbol_is_type(symbol, SymT.FLOAT)]
    if new := [name for name in names if not TensorifyState.should_specialize(name)]:
        for name in new:
            TensorifyState.specialize(name)
        raise TensorifyScalarRestartAnalysis


def graph_breaks() -> list[tuple[str, str]]:
    """Since the last reset: each one's line in the user's code, and the first line of Dynamo's reason."""
    return [
        (innermost_line([(frame.filename, frame.lineno) for frame in each.user_stack]), each.reason.partition("\n")[0])
        for each in torch._dynamo.utils.graph_break_reasons
    ]


@contextlib.contextmanager
def uncompiled(model: Callable[..., Any]) -> Iterator[tuple[Callable[..., Any], bool]]:
    """Yields `model` as it was before it or its parts were compiled, and whether any were."""
    original = innermost_fn(getattr(model, "_orig_mod", model))
    changes: list[tuple[dict[str, Any], str, Any]] = []
    for module in original.modules() if isinstance(original, torch.nn.Module) else ():
        changes += [(vars(module), "_compiled_call_impl", None)] * (module._compiled_call_impl is not None)
        if (forward := vars(module).get("forward")) and innermost_fn(forward) is not forward:
            changes.append((vars(module), "forward", innermost_fn(forward)))
    with contextlib.ExitStack() as stack:
        for attributes, name, value in changes:
            stack.callback(attributes.__setitem__, name, attributes[name])
            attributes[name] = value
        yield original, original is not model or bool(changes)
