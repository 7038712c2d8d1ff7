"""The nodes that the rewrite adds to a graph."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import Node
from torch.fx.node import map_arg

from ....toolchain.origin import inherit_origin
from .internals import example, faking, tensors_in, typical_value
from .program import callable_of


class Builder:
    """Adds tensor methods to a graph, in order, ahead of one node."""

    def __init__(self, successor: Node, provenance: Node) -> None:
        self._successor = successor
        self._provenance = provenance

    def __call__(self, method: Any, tensor: Node, *args: Any, **kwargs: Any) -> Node:
        """`method` is a name, or a function that takes the tensor first."""
        graph = self._successor.graph
        with graph.inserting_before(self._successor):
            add: Any = graph.call_method if isinstance(method, str) else graph.call_function
            node = add(method, (tensor, *args), kwargs)
        # AOTAutograd's cache accepts a method call only on a node that has an example.
        with faking(tensors_in(example(tensor))[0]):
            node.meta["example_value"] = callable_of(node)(*map_arg(node.args, example), **map_arg(kwargs, example))
        inherit_origin(node, self._provenance)
        return node


def on_examples(method: str, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A builder that adds nothing, for trying an edit out."""
    with faking(tensor, guards=False):
        return getattr(tensor, method)(*args, **kwargs)


def first_row(build: Any, mask: Any) -> Any:
    return build("clone", build("narrow", mask, -2, 0, 1), memory_format=torch.contiguous_format)


def dense_without_empty_rows(build: Any, mask: Any) -> tuple[Any, Any]:
    """A contiguous boolean mask in which the rows that saw no key see all, and which rows those are."""
    empty_rows = build("logical_not", build("any", mask, -1, keepdim=True))
    return build("contiguous", build("logical_or", mask, empty_rows)), empty_rows


def restore_result(call: Node, last_view: Node, *, empty_rows: Node | None, copy: bool) -> None:
    """Make a changed call's result look as it did: zeros in `empty_rows`, and the old strides from `last_view` on.

    Kernels differ in the layout of their result, and later views were traced against the old one.
    """
    old = example(last_view)
    if empty_rows is not None:
        users = list(call.users)
        zeroed = Builder(call.next, call)("masked_fill", call, empty_rows, 0)
        _redirect(users, call, zeroed)
        last_view = zeroed if last_view is call else last_view

    users, build = list(last_view.users), Builder(last_view.next, call)
    axes = list(range(old.dim()))
    order = sorted(axes, key=lambda axis: -typical_value(old.stride(axis)))
    result = last_view if order == axes else build("permute", last_view, order)
    result = build("clone", result, memory_format=torch.contiguous_format) if copy else build("contiguous", result)
    if order != axes:
        result = build("permute", result, [order.index(axis) for axis in axes])
    _redirect(users, last_view, result)


def _redirect(users: list[Node], old: Node, new: Node) -> None:
    for user in users:
        user.replace_input_with(old, new)
