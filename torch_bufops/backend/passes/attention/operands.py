"""The kernel's four-dimensional operands, made from the graph's tensors by views.

Each function takes a `build` that either adds nodes to the graph, or only works on examples.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ....epilogue.builder import Unsupported
from ..masks import edits
from ..masks.gradient_layouts import layout_reaches_an_input
from ..masks.grouped_queries import unrepeated
from ..masks.internals import example, faking, fixed, linear_size, typical_value
from ..masks.logic import ONE
from ..masks.program import Program, callable_of
from .expressions import Side, shape_of
from .found import Found
from .products import Oriented

RANK = 4
_NATURAL = tuple(range(RANK))


def example_of(value: Any) -> torch.Tensor:
    return example(value) if isinstance(value, Node) else value


def with_rank(build: Any, tensor: Any) -> Any:
    while example_of(tensor).dim() < RANK:
        tensor = build("unsqueeze", tensor, 0)
    return tensor


def ungrouped(program: Program, found: Found) -> Found:
    """`found`, with its keys and values as they were before being repeated for each query head, if they were."""
    q, k, v = found.operands
    reader, trace = found.first, program.trace(k.node)
    if k.axes == (0, 1, 3, 2) and not isinstance(trace, str) and len(trace.calls) == 1 and len(k.node.users) == 1:
        call = trace.calls[0]
        if call.name == "transpose" and {call.arguments[name] % RANK for name in ("dim0", "dim1")} == {2, 3}:
            reader, k = k.node, Oriented(k.node.all_input_nodes[0], _NATURAL)
    if not k.axes == v.axes == _NATURAL or found.batch != shape_of(example(found.first))[:-2]:
        return found
    keys = unrepeated(program, k.node, reader)
    values = keys and unrepeated(program, v.node, found.last)
    if not keys or not values or shape_of(example(keys))[1] != shape_of(example(values))[1]:
        return found
    if keys.graph is not found.last.graph or values.graph is not found.last.graph:
        return found
    return replace(found, operands=(q, Oriented(keys, _NATURAL), Oriented(values, _NATURAL)))


def attending(build: Any, found: Found, tensor_of: Callable[[Node], Any]) -> list[Any]:
    """q, k and v as [batch, heads, length, head size], in the dtype to which autocast would convert them."""
    dtype, batch = example(found.last).dtype, found.batch
    if len(batch) > RANK - 2 or any(len(operand.axes) > RANK for operand in found.operands):
        raise Unsupported("it has more than two batch axes")
    tensors = [operand.view(build, tensor_of(operand.node)) for operand in found.operands]
    tensors = [each if example_of(each).dtype == dtype else build("to", each, dtype) for each in tensors]
    for index, tensor in enumerate(tensors):
        if example_of(tensor).dim() != len(batch) + 2:
            tensors[index] = _regrouped(build, tensor, found)
    q, k, v = (with_rank(build, tensor) for tensor in tensors)
    q_shape, k_shape, v_shape = (shape_of(example_of(each)) for each in (q, k, v))
    if q_shape[:2] != (ONE, ONE, *batch)[-2:] or k_shape[1:3] != v_shape[1:3] or q_shape[3] != k_shape[3]:
        raise Unsupported("its queries, keys and values do not share their batch axes and sizes")
    if (k_shape[1] != q_shape[1] or k_shape[0] != q_shape[0]) and batch != shape_of(example(found.first))[:-2]:
        raise Unsupported("it regroups batch axes that the keys broadcast")
    if {k_shape[0], v_shape[0]} - {ONE, q_shape[0]}:
        raise Unsupported("it regroups the batch axes between its products")
    if k_shape[0] != q_shape[0] or v_shape[0] != q_shape[0]:
        k, v = (build("expand", each, build("size", q, 0), -1, -1, -1) for each in (k, v))
    return [q, k, v]


def beside_scores(build: Any, found: Found, side: Side, tensor: Any) -> Any:
    """A mask or an input of the score function, as it broadcasts against [batch, heads, query, key]."""
    shape = shape_of(side.example)
    if side.folded and len(found.batch) == 2 and len(shape) == 3 and shape[0] != ONE:
        assert found.frame is not None
        tensor = build("unflatten", tensor, 0, (-1, fixed(found.frame.shape[1])))
    device = example(found.last).device
    return with_rank(build, tensor if side.example.device == device else build("to", tensor, device))


def _regrouped(build: Any, tensor: Any, found: Found) -> Any:
    """[batch * heads] as [batch, heads], or the reverse."""
    frame, own = example(found.first) if found.frame is None else found.frame, example_of(tensor)
    if linear_size(math.prod(own.shape[:-2])) != linear_size(math.prod(frame.shape[:-2])):
        raise Unsupported("it regroups batch axes that an operand broadcasts")
    if (own.dim(), frame.dim()) == (4, 3):
        return build("flatten", tensor, 0, 1)
    if (own.dim(), frame.dim()) == (3, 4):
        return build("unflatten", tensor, 0, (-1, fixed(frame.shape[1])))
    raise Unsupported("it regroups its batch axes in a way that the kernel cannot follow")


def as_result(build: Any, found: Found, result: Node) -> Node:
    """The kernel's result with the axes of the node that it replaces."""
    wanted = shape_of(example(found.last))
    natural = tuple(wanted[found.result_axes.index(axis)] for axis in range(len(wanted)))
    if shape_of(example(result))[RANK - len(natural) :] == natural:
        while example(result).dim() > len(natural):
            result = build("squeeze", result, 0)
    elif len(natural) == 3:
        result = build("flatten", result, 0, 1)
    else:
        heads = fixed(example(found.last).shape[found.result_axes.index(1)])
        result = build("unflatten", build("flatten", result, 0, 1), 0, (-1, heads))
    return (
        result if list(found.result_axes) == sorted(found.result_axes) else build("permute", result, found.result_axes)
    )


def gradient_orders(original: Found, found: Found) -> str:
    """For q, k and v, the order of axes in memory that eager gives the gradient; empty where nobody can see it."""
    orders: list[tuple[int, ...]] = []
    readers = (original.first, original.first, original.last)
    for before, now, reader in zip(original.operands, found.operands, readers, strict=True):
        if not layout_reaches_an_input(now.node):
            orders.append(())
        elif now != before:
            orders.append(_NATURAL)  # the sum over the copies
        else:
            gradient = with_rank(edits.on_examples, now.view(edits.on_examples, _gradient(reader, now.node)))
            orders.append(tuple(sorted(_NATURAL, key=lambda axis: -typical_value(gradient.stride(axis)))))
    return ",".join("".join(map(str, order)) for order in orders)


def _gradient(reader: Node, operand: Node) -> torch.Tensor:
    dtype = example(reader).dtype

    def stand_in(node: Node) -> Any:
        value = example(node)
        if not isinstance(value, torch.Tensor) or not value.is_floating_point():
            return value
        return value.detach().to(dtype).requires_grad_(node is operand)

    with faking(example(reader), guards=False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
        inputs = {node: stand_in(node) for node in reader.all_input_nodes}
        args, kwargs = map_arg((reader.args, reader.kwargs), inputs.__getitem__)
        result = callable_of(reader)(*args, **kwargs)
        return torch.autograd.grad(result, inputs[operand], torch.empty_like(result))[0]
