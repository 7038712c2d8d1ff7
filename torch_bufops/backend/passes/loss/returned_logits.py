"""A loss whose logits leave the graph too, as in Hugging Face models.

The graph still computes both, but without autograd. Their backward pass is attached outside it, by `KeptLogits`, and so
the little that the graph does with the loss must move outside too.
"""

import logging
import math
import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Graph, GraphModule, Node

from ....ops.logit_gradients import KeptLogits
from ....toolchain.inductor import add_dynamo_call, example_hint
from ....toolchain.origin import module_path
from ...options import Options
from ...report.sites import Site, current_record
from ..masks.internals import is_plain
from .reading import Head, Loss, OtherForm, example, head_of, loss_at, name_of, operator_options, read_path
from .rewrite import MIN_LOGITS, MODE_CHANGES, runs_on_kernels

log = logging.getLogger(__name__)

MAX_STEPS_AFTER_LOSS = 16
NO_CLASS = 2**31 - 1
_IN_PLACE = {name for name in dir(operator) if name[0] == "i" and hasattr(operator, name[1:])} | {"setitem"}

Wrapper = Callable[[Any], Any]


def detach_returned_logits(module: GraphModule, options: Options) -> Wrapper | None:
    """Rewrites the last such loss, if there is one. Returns what completes the compiled `module`."""
    for node in reversed(module.graph.nodes):
        loss = loss_at(node) if node.target is F.cross_entropy else None
        if loss and (head := head_of(loss)) and runs_on_kernels(head, options):
            try:
                settings = _settings(loss, head, options)
                following = _steps_after(loss, head)
            except OtherForm as reason:
                log.info("the backward pass of %s stays in the graph: %s", loss.node.name, reason)
                continue
            return _split(module, loss, head, settings, following)
    return None


def _settings(loss: Loss, head: Head, options: Options) -> tuple[Any, ...]:
    logits, reading, given = example(head.node), read_path(loss, head, returned=True), operator_options(loss)
    is_returned = any(user.op == "output" for user in head.node.users)
    is_large = options.force or math.prod(map(example_hint, logits.shape)) >= MIN_LOGITS
    same_rows = example(loss.scores).dim() == 2 <= logits.dim() and "getitem" not in map(name_of, reading.row_steps)
    operands = [example(each) for each in (head.x, head.weight, head.bias, loss.target) if each]
    if not (is_returned and is_large and logits.requires_grad and all(map(is_plain, operands))):
        raise OtherForm("it returns no large, plain logits that need a gradient")
    if reading.softcap or given["label_smoothing"] or reading.bias is not head.bias or not same_rows:
        raise OtherForm("it is not the plain cross-entropy of the layer's own result")
    dynamic = not all(isinstance(size, int) for size in logits.shape)
    return given["ignore_index"], given["reduction"], dynamic


def _steps_after(loss: Loss, head: Head) -> list[Node]:
    """What depends on the loss. It must be small, and nothing may change the layer's operands before it runs."""
    following, tokens = [loss.node], math.prod(map(example_hint, example(loss.target).shape))
    node = head.node
    while (node := node.next).op != "output":
        name = name_of(node)
        mutates = name in _IN_PLACE or name.endswith("_") or node.kwargs.get("inplace") or "out" in node.kwargs
        if not name or name in MODE_CHANGES or (mutates and ("out" in node.kwargs or node.args[0] not in following)):
            raise OtherForm(f"{node.name} may change what the backward pass reads")
        if any(each in following for each in node.all_input_nodes):
            value = example(node)
            if not isinstance(value, torch.Tensor) or math.prod(map(example_hint, value.shape)) > tokens:
                raise OtherForm(f"{node.name} depends on the loss, and is no small tensor")
            following.append(node)
    if len(following) > MAX_STEPS_AFTER_LOSS:
        raise OtherForm("too much depends on the loss")
    return following[1:]


def _split(module: GraphModule, loss: Loss, head: Head, settings: tuple[Any, ...], following: list[Node]) -> Wrapper:
    graph, outside = module.graph, Graph()
    output, arguments = graph.output_node(), graph.find_nodes(op="placeholder")
    with graph.inserting_before(head.node):
        for operand in head.node.all_input_nodes:
            head.node.replace_input_with(operand, add_dynamo_call(head.node, "detach", operand))
    value, top, total = _written_out(loss, *settings[:2])
    given, computed = outside.placeholder("given"), outside.placeholder("computed")
    results: list[Node] = []
    copies: dict[Node, Node] = {}

    def fetch(node: Node) -> Node:
        if node in copies:
            return copies[node]
        if node not in arguments:
            results.append(node)
        place = (given, arguments.index(node)) if node in arguments else (computed, len(results) - 1)
        return copies.setdefault(node, outside.call_function(operator.getitem, place))

    weight = outside.call_method("t", (fetch(head.weight),)) if head.transposed else fetch(head.weight)
    operands = fetch(head.x), weight, head.bias and fetch(head.bias)
    values = map(fetch, (value, head.node, top, total, loss.target))
    attached = outside.call_function(_attach, (*operands, *values, settings))
    for index, node in enumerate((loss.node, head.node)):
        copies[node] = outside.call_function(operator.getitem, (attached, index))
    for node in (*following, output):
        copies[node] = outside.node_copy(node, fetch)
    output.args = (tuple(results),)
    for node in reversed((loss.node, *following)):
        graph.erase_node(node)
    module.recompile()
    _report(head)
    finish = GraphModule({}, outside).forward
    return lambda compiled: lambda *given: finish(given, compiled(*given))


def _attach(*arguments: Any) -> Any:
    """FX cannot name a class's method as a target."""
    return KeptLogits.apply(*arguments)


def _written_out(loss: Loss, ignore_index: int, reduction: str) -> tuple[Node, Node, Node]:
    """The same loss, and the rows' maxima and totals that backward needs."""

    def call(*arguments: Any, **keywords: Any) -> Node:
        return add_dynamo_call(loss.node, *arguments, **keywords)

    with loss.node.graph.inserting_before(loss.node):
        scores = call("float", loss.scores)
        top = call("amax", scores, [1], keepdim=True)
        shifted = call("sub", scores, top)
        total = call("sum", call("exp", shifted), [1], keepdim=True)
        logarithms = call("sub", shifted, call("log", total))
        # A negative label must fail as in eager. Inductor would count it from the end.
        is_wrong = call("logical_and", call("lt", loss.target, 0), call("ne", loss.target, ignore_index))
        labels = call("masked_fill", loss.target, is_wrong, NO_CLASS)
        result = call(F.nll_loss, logarithms, labels, ignore_index=ignore_index, reduction=reduction)
        return call("to", result, example(loss.node).dtype), top, total


def _report(head: Head) -> None:
    *rows, classes = map(example_hint, example(head.node).shape)
    tokens, width = math.prod(rows), example_hint(example(head.x).shape[-1])
    for operand, shape in ((head.x, (tokens, width, classes)), (head.weight, (classes, width, tokens))):
        if example(operand).requires_grad:
            site = Site(
                module_path(head.node), "backward", shape, True, "", ("cross_entropy",), "bufops_cross_entropy_mm"
            )
            current_record().sites.append(site)
