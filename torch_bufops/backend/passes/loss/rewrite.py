"""The rewrite of Dynamo's graph. It runs before autograd, because it changes what backward needs."""

import logging
import math
from typing import Any

from torch.fx import GraphModule, Node

from ....epilogue.spec import MATMUL_DTYPES
from ....ops.linear_cross_entropy import linear_cross_entropy
from ....toolchain.inductor import add_dynamo_call, example_hint
from ....toolchain.origin import leave_note
from ...options import Options
from ..masks.internals import is_plain
from .reading import Head, Loss, OtherForm, Reading, example, head_of, loss_at, name_of, operator_options, read_path

log = logging.getLogger(__name__)

MIN_LOGITS = 2**26  # with fewer, the operator's many small launches cost more than the traffic that it saves
MODE_CHANGES = ("_set_grad_enabled", "_enter_autocast", "_exit_autocast", "set_grad_enabled")


def fuse_losses(module: GraphModule, options: Options) -> None:
    """Also within checkpointed functions, which are graphs of their own."""
    for graph_module in (each for each in module.modules() if isinstance(each, GraphModule)):
        losses = [loss for node in graph_module.graph.nodes if (loss := loss_at(node))]
        for loss in losses:
            if (head := head_of(loss)) and runs_on_kernels(head, options):
                try:
                    _replace(loss, head, options, recomputed=graph_module is not module)
                except OtherForm as reason:
                    leave_note(head.node, f"the loss keeps its logits: {reason}")
                    log.info("%s keeps its logits: %s", loss.node.name, reason)
        if losses:
            graph_module.recompile()


def runs_on_kernels(head: Head, options: Options) -> bool:
    logits = example(head.node)
    return logits.dtype in MATMUL_DTYPES and options.runs_kernels_on(logits.device)


def _replace(loss: Loss, head: Head, options: Options, recomputed: bool) -> None:
    settings, reading = operator_options(loss), read_path(loss, head)
    if not all(is_plain(example(each)) for each in (head.x, head.weight, reading.bias, loss.target) if each):
        raise OtherForm("an operand is not a plain tensor")  # a DTensor's shards would have to be gathered
    if not options.force and math.prod(map(example_hint, example(loss.scores).shape)) < MIN_LOGITS:
        raise OtherForm("there are too few of them to repay its many launches")
    node = head.node
    while (node := node.next) is not loss.node:
        if name_of(node) in MODE_CHANGES:
            raise OtherForm("autograd or autocast is switched between the layer and the loss")
    dtype, graph = example(head.node).dtype, loss.node.graph

    def snapshot(tensor: Node, reader: Node) -> Node:
        # The graph may change a tensor in place after the layer has read it. Where not, the copy is optimized away.
        with graph.inserting_before(reader):
            return add_dynamo_call(reader, "clone", add_dynamo_call(reader, "to", tensor, dtype))

    x, weight = snapshot(head.x, head.node), snapshot(head.weight, head.node)
    bias_reader = next((each for each in head.path if name_of(each) == "add"), head.node)
    bias = reading.bias and snapshot(reading.bias, bias_reader)
    # The old path, now unused, is left for AOTAutograd to remove.
    with graph.inserting_before(loss.node):

        def call(target: Any, *args: Any, **kwargs: Any) -> Node:
            return add_dynamo_call(loss.node, target, *args, **kwargs)

        rows = _tokens_of(x, reading, call)
        target, reduction = call("reshape", loss.target, -1), settings["reduction"]
        operands = rows, call("t", weight) if head.transposed else weight, target, bias
        # A scalar loss forms its gradients in the forward pass, which a checkpoint runs twice.
        settings["reduction"] = "none" if recomputed else reduction
        result = call(linear_cross_entropy, *operands, **settings, softcap=reading.softcap)
        if reduction == "none":
            result = call("view_as", call("neg", result) if loss.sign < 0 else result, loss.target)
        elif recomputed:
            result = call("sum", result)
            if reduction == "mean":
                result = call("div", result, call("sum", call("ne", target, settings["ignore_index"])))
        loss.node.replace_all_uses_with(call("to", result, example(loss.node).dtype))


def _tokens_of(x: Node, reading: Reading, call: Any) -> Node:
    """The hidden states of the tokens that reach the loss, as a matrix."""
    slices = [index for index, step in enumerate(reading.row_steps) if name_of(step) == "getitem"]
    for step in reading.row_steps[: max(slices, default=-1) + 1]:
        if name_of(step) == "getitem":
            index = step.args[1] if isinstance(step.args[1], tuple) else (step.args[1],)
            # A slice of the classes takes them all, and so must one of the hidden states.
            of_classes = index[-1] is not ... and (... in index or len(index) == example(step).dim())
            x = call(step.target, x, (*index[:-1], slice(None)) if of_classes else index)
        else:
            sizes = [call("size", step, axis) for axis in range(example(step).dim() - 1)]
            x = call("reshape", x, (*sizes, call("size", x, -1)))
    return call("flatten", x, 0, -2) if example(x).dim() > 1 else call("unsqueeze", x, 0)
