"""Turn drafts into nodes of Dynamo's graph."""

import operator
from functools import cache
from typing import Any

import sympy
import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ...epilogue.builder import Unsupported
from ...toolchain import dynamo
from ...toolchain.dynamo import example
from ...toolchain.origin import inherit_origin
from ...toolchain.sizes import SYMBOLIC, add_arithmetic, expression_of
from .drafts import Drafts, drafts_behind
from .steps import Context, Step, Value


class Emitter:
    def __init__(self, drafts: Drafts) -> None:
        self._drafts = drafts
        self._symbols = cache(_symbol_nodes)

    def check_number(self, graph: Graph, number: Any) -> None:
        if isinstance(number, SYMBOLIC) and not expression_of(number).free_symbols <= self._symbols(graph).keys():
            raise Unsupported(f"the graph has no node for the size {number}")

    def node_of(self, value: Value, graph: Graph | None = None) -> Node:
        """Adds the drafts behind it that are not in the graph yet."""
        for step in drafts_behind([value]):
            if not step.result.nodes:
                self._emit(step)
        return value.nodes[graph or value.step.context.graph]

    def add_call(self, before: Node, origin: Node, context: Context, op: Any, *args: Any, **kwargs: Any) -> Node:
        result = self._drafts.run(context, lambda: op(*map_arg(args, example), **kwargs))
        return _add(before, origin, op, args, kwargs, result)

    def _emit(self, step: Step) -> None:
        graph = step.context.graph

        def argument(each: Any) -> Any:
            if not isinstance(each, SYMBOLIC):
                return each.nodes[graph] if isinstance(each, Value) else each
            with graph.inserting_before(step.node):
                return add_arithmetic(graph, each, self._symbols(graph).__getitem__)

        call = _add(step.node, step.origin or step.node, step.op, *step.passed(argument), step.returned)
        for index, value in enumerate(step.results):
            is_sole = value.example is step.returned
            item = call if is_sole else _add(step.node, step.node, operator.getitem, (call, index), {}, value.example)
            value.nodes[graph] = item


def _add(before: Node, origin: Node, op: Any, args: Any, kwargs: Any, result: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    inherit_origin(node, origin)
    dynamo.set_example(node, result)
    dynamo.mark_as_added(node)
    return node


def _symbol_nodes(graph: Graph) -> dict[sympy.Expr, Node]:
    """The first node for each symbolic number. Dynamo passes a graph each symbol of its inputs' sizes."""
    numbers = [node for node in reversed(graph.nodes) if isinstance(example(node), torch.SymInt | torch.SymFloat)]
    return {expression_of(example(node)): node for node in numbers}
