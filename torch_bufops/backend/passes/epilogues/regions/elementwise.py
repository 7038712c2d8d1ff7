"""Translate an elementwise FX node into the epilogue IR."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from .....epilogue.aten import Term, is_known, operator_name, translate
from .....epilogue.builder import Builder, Unsupported, Value
from .nodes import MATMULS, RESHAPES, aten, example, is_tensor, is_view, source_name


def translate_node(build: Builder, node: Node, value_of: Callable[[Node], Value]) -> Value:
    def convert(argument: Any) -> Any:
        if is_tensor(argument):
            return Term(value_of(argument), example(argument))
        if isinstance(argument, Node):
            raise Unsupported("one of its arguments is a Python number that changes from call to call")
        return argument

    if not is_tensor(node):
        raise Unsupported("it is not an elementwise operation that the epilogue knows")
    if is_view(node):
        raise Unsupported("it is a view")
    args, kwargs = tuple(map(convert, node.args)), {name: convert(value) for name, value in node.kwargs.items()}
    explicit = source_name(node) in ("_to_copy", operator_name(node.target))
    return translate(build, node.target, args, kwargs, example(node).dtype, explicit)


def is_elementwise(node: Node) -> bool:
    """Whether or not the epilogue knows it. A copy is not arithmetic."""
    tagged = torch.Tag.pointwise in getattr(node.target, "tags", ())
    return (tagged or is_known(node.target)) and operator_name(node.target) != "clone" and not is_view(node)


def matmul_behind(node: Node, depth: int = 12) -> Node | None:
    """A matmul from whose whole result `node` is computed elementwise."""
    if node.target in MATMULS:
        return node
    if not depth or not (node.target in (*RESHAPES, aten.permute.default, aten.clone.default) or is_elementwise(node)):
        return None
    return next(
        filter(None, (matmul_behind(each, depth - 1) for each in node.all_input_nodes if is_tensor(each))), None
    )


def check_translatable(node: Node, device: torch.device) -> None:
    """Raises Unsupported, with the reason, unless the epilogue can compute `node` from its inputs."""
    build = Builder()
    translate_node(build, node, lambda argument: build.input(example(argument).dtype, ""))
    for argument in filter(is_tensor, node.all_input_nodes):
        if example(argument).device != device:
            raise Unsupported(f"one of its inputs is on {example(argument).device}")
