"""What runs around the compiled graph, in eager mode: a rewrite's last step, and stand-ins for discarded results."""

import operator
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ...epilogue.builder import Unsupported
from ...toolchain import tracing
from ...toolchain.dynamo import example
from ...toolchain.sizes import hint_of
from .drafts import Drafts
from .emitter import Emitter
from .reader import WHOLE, run_node
from .rewrite import Rewrite
from .steps import Context, Step, Value

MAX_FOLLOWERS = 16
MAX_ELEMENTS = 2**20  # in a tensor of theirs that is no view, which eager then computes without fusion
_HOLLOW = torch.ops.aten.empty_strided.default

Wrapper = Callable[[Callable[..., Any]], Callable[..., Any]]


def followers_of(rewrite: Rewrite, steps_of: Mapping[Node, list[Step]], final: Context, drafts: Drafts) -> list[Node]:
    """The nodes that have to move outside too, where the modes are `final`. Raises Unsupported if they cannot."""
    joined = {step.node for step in rewrite.joined}
    moved = dict.fromkeys(value.step.node for value in rewrite.results)
    if (rewrite.anchor.context.graph, rewrite.anchor.context.stream) != (final.graph, final.stream):
        raise Unsupported("it is in a subgraph, or on a stream of its own")
    for node in final.graph.nodes:
        steps = steps_of.get(node, [])
        is_query = not steps and not isinstance(example(node), torch.Tensor)
        if node in joined or node.op == "output" or is_query or moved.keys().isdisjoint(node.all_input_nodes):
            continue
        moved[node] = None
        if not all(step.results and not step.obstacle for step in steps) or not _runs_alike(steps, final, drafts):
            raise Unsupported(f"`{node.name}` depends on it, and needs the graph's modes or compiler")
        computed = (each for step in steps if not step.op.is_view for each in (*step.inputs, *step.results))
        if any(hint_of(each.example.numel()) > MAX_ELEMENTS for each in computed):
            raise Unsupported(f"`{node.name}` depends on it, and is large")
    for step in (step for node in moved if node not in joined for step in steps_of.get(node, [])):
        if any(memory.first.step.node not in moved for memory in step.written) or any(
            write.node not in moved for each in step.inputs for write in each.later_writes
        ):
            raise Unsupported(f"`{step.node.name}` depends on it, and must keep its place among in-place steps")
    if len(moved) > MAX_FOLLOWERS:
        raise Unsupported("too much depends on it")
    return [node for node in moved if node not in joined]


def _runs_alike(steps: list[Step], final: Context, drafts: Drafts) -> bool:
    """Whether one node's steps are the same in the `final` context, as most are with or without autocast."""
    if all(step.context == final for step in steps):
        return True
    own = steps[0].context
    needs_mode = own.modes.grad != final.modes.grad and any(
        each.requires_grad for step in steps for each in step.inputs
    )
    if (own.graph, own.stream) != (final.graph, final.stream) or needs_mode:
        return False
    _, calls = drafts.run(final, lambda: tracing.record(lambda: run_node(steps[0].node), WHOLE))
    again = [(call.op, tracing.tensors_in(call.result)[0].dtype) for call in calls]
    return again == [(step.op, step.result.dtype) for step in steps]


def move_outside(rewrite: Rewrite, followers: list[Node], emitter: Emitter) -> Wrapper:
    """The graph then returns what the step and its followers read. Their old nodes stay behind as dead code."""
    graph, outside, step = rewrite.anchor.context.graph, Graph(), rewrite.new[0].step
    output, arguments = graph.output_node(), graph.find_nodes(op="placeholder")
    given, ahead, computed = map(outside.placeholder, ("given", "ahead", "computed"))
    results: list[Node] = []
    copies: dict[Node, Node] = {}

    def fetch(node: Any) -> Any:
        if isinstance(node, Node) and node not in copies:
            results.extend([] if node in arguments else [node])
            place = (given, arguments.index(node)) if node in arguments else (computed, len(results) - 1)
            copies[node] = outside.call_function(operator.getitem, place)
        return copies[node] if isinstance(node, Node) else node

    args, kwargs = step.passed(lambda each: fetch(emitter.node_of(each, graph) if isinstance(each, Value) else each))
    call = outside.call_function(step.op, args, kwargs | {"ahead": ahead})
    for old, new in zip(rewrite.results, rewrite.new, strict=True):
        copies[old.step.node] = outside.call_function(operator.getitem, (call, step.results.index(new)))
    for node in (*followers, output):
        copies[node] = outside.node_copy(node, fetch)
    output.args = (tuple(results),)
    finish = GraphModule({}, outside).forward
    if not rewrite.ahead:
        return lambda compiled: lambda *given: finish(given, None, compiled(*given))
    start, place = rewrite.ahead[0], arguments.index(rewrite.ahead[1].nodes[graph])
    return lambda compiled: lambda *given: finish(given, start(given[place]), compiled(*given))


def hollow_outputs(
    stand_ins: Mapping[Value, Callable[..., Any]], output: Step, drafts: Drafts, emitter: Emitter
) -> Wrapper:
    """The graph returns a tensor with no memory in place of each of these values, and its caller gets the stand-in."""
    places = {}
    nodes: Any = output.node.args[0]
    for value, stand_in in stand_ins.items():
        layout = list(value.example.shape), [0] * value.rank
        arguments = tracing.by_name(_HOLLOW, layout, {"dtype": value.dtype, "device": value.example.device})
        hollow = emitter.node_of(drafts.add(output, _HOLLOW, arguments).result)
        for index, node in enumerate(nodes):
            if isinstance(node, Node) and example(node) is value.example:
                places[index] = stand_in
                output.node.replace_input_with(node, hollow)

    def complete(compiled: Callable[..., Any], *given: Any) -> Any:
        return tuple(places[index](each) if index in places else each for index, each in enumerate(compiled(*given)))

    return lambda compiled: partial(complete, compiled) if places else compiled
