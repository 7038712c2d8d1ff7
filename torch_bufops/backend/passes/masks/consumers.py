"""What the graph does with an attention call's result, as far as a change of kernel could upset it."""

from __future__ import annotations

import operator

from torch.fx import Node

from .internals import example, storage_of, target_name, tensors_in
from .program import Program

ANY_LAYOUT = {"transpose", "permute", "reshape", "flatten", "contiguous"}
# In backward these hand their operand a slice of a larger gradient,
SLICES_GRADIENT = {"cat", "stack", "constant_pad_nd", "copy_", "slice_scatter", "select_scatter"}
# and these, like views, hand on the gradient that they get.
FORWARDS_GRADIENT = {"add", "add_", "sub", "sub_", "clone", "_unsafe_view"}


def last_layout_free_view(program: Program, call: Node) -> Node:
    """The end of the chain of sole users that accept any strides. Restoring the layout there is usually free."""
    node = call
    while len(node.users) == 1:
        (user,) = node.users
        is_torch = user.op == "call_method" or getattr(user.target, "__module__", None) == "torch"
        if not is_torch or target_name(user) not in ANY_LAYOUT or not program.has_stable_example(user):
            break
        node = user
    return node


def gradient_may_be_a_slice(program: Program, call: Node) -> bool:
    """Whether backward may pass the call a gradient that starts in the middle of a buffer."""
    pending, seen = [call], {call}
    while pending:
        node = pending.pop()
        for user in node.users.keys() - seen:
            seen.add(user)
            if user.op == "output":
                # Inductor realigns the gradients that enter a graph, but not those that enter a checkpoint.
                pending.extend(filter(None, [program.checkpoints.get(user.graph)]))
                continue
            if user.target is operator.getitem and isinstance(example(node), tuple | list):
                pending.append(user)
                continue
            trace = program.trace(user)
            if isinstance(trace, str) or any(aten.name in SLICES_GRADIENT for aten in trace.calls):
                return True
            forwards = bool(trace.calls) and all(aten.name in FORWARDS_GRADIENT for aten in trace.calls)
            if forwards or _is_view(user, node):
                pending.append(user)
    return False


def _is_view(user: Node, node: Node) -> bool:
    storages = {storage_of(tensor) for tensor in tensors_in(example(node))}
    return any(storage_of(tensor) in storages for tensor in tensors_in(example(user)))
