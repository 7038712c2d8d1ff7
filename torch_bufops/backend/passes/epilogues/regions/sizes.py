"""Nodes for symbolic sizes. They come from the graph's inputs, so that no result gains a reader."""

import operator
from functools import partial, reduce
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node

from .....toolchain.sizes import FloorDiv, depends_on_data, expression_of
from .nodes import add_call, aten, first_input, is_tensor, shape_of

_ARITHMETIC = {sympy.Add: operator.add, sympy.Mul: operator.mul, sympy.Pow: operator.pow, FloorDiv: operator.floordiv}


class Sizes:
    def __init__(self, graph: Graph) -> None:
        self._sources: dict[sympy.Expr, tuple[Node, int | None]] = {}
        for node in reversed(graph.find_nodes(op="placeholder")):
            if isinstance(node.meta.get("val"), torch.SymInt):
                self._sources[expression_of(node.meta["val"])] = (node, None)
            elif is_tensor(node):
                self._sources = {size: (node, axis) for axis, size in enumerate(shape_of(node))} | self._sources
        for node in graph.nodes:  # sizes that depend on data, such as the rows that an all-to-all brings
            if isinstance(node.meta.get("val"), torch.SymInt) and depends_on_data(
                size := expression_of(node.meta["val"])
            ):
                self._sources.setdefault(size, (node, None))

    def can_compute(self, size: Any) -> bool:
        """Whether the graph's inputs give `size`, or every size in a list or a step."""
        if isinstance(size, (list, tuple)):
            return all(map(self.can_compute, size))
        if not isinstance(size, sympy.Expr) or size.is_Integer or size in self._sources:
            return True
        return type(size) in _ARITHMETIC and self.can_compute(size.args)

    def argument(self, size: Any, origin: Node) -> Any:
        """A size or a list of them, as numbers, or as new nodes at the insertion point."""
        if isinstance(size, list):
            return [self.argument(each, origin) for each in size]
        if isinstance(size, int) or size.is_Integer:
            return int(size)
        if size in self._sources:
            node, axis = self._sources[size]
            return node if axis is None else add_call(origin, aten.sym_size.int, node, axis)
        return reduce(partial(add_call, origin, _ARITHMETIC[type(size)]), self.argument(list(size.args), origin))

    def detach_all(self, graph: Graph) -> None:
        readers = graph.find_nodes(op="call_function", target=aten.sym_size.int)
        for tensor in dict.fromkeys(map(first_input, readers)):
            if tensor.op != "placeholder":
                self.detach(tensor)

    def detach(self, tensor: Node) -> None:
        """Compute the sizes that are read from `tensor` without it."""
        for reader in [user for user in tensor.users if user.target is aten.sym_size.int]:
            size = expression_of(reader.meta["val"])
            if size.free_symbols and self.can_compute(size) and not depends_on_data(size):
                with tensor.graph.inserting_before(reader):
                    reader.replace_all_uses_with(self.argument(size, tensor))
                tensor.graph.erase_node(reader)
