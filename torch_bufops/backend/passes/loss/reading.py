"""Read a loss and the path to its logits from Dynamo's graph, where calls are still as the user spelled them."""

import inspect
import math
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import Node

from ..masks.internals import fixed

_CASTS = {"float", "to", "type"}
_RESHAPES = {"view", "reshape", "flatten", "contiguous", "squeeze", "unsqueeze"}
_SIZE_QUERIES = {"size", "dim", "numel", "stride"}
_NO_LABEL_IGNORED = -(2**62)


class OtherForm(Exception):
    """This loss is not one that the operator computes. The message says why."""


@dataclass
class Loss:
    node: Node
    scores: Node  # what the user passed as logits
    target: Node
    class_axis: int
    options: dict[str, Any]
    sign: int = 1  # -1 for a log-probability


@dataclass
class Head:
    """The linear layer, and what stands between it and the loss."""

    node: Node
    x: Node
    weight: Node
    transposed: bool  # the weight is [H, V]
    bias: Node | None
    path: list[Node] = field(default_factory=list)  # from the layer's user to the logits


def example(node: Any) -> Any:
    return node.meta.get("example_value") if isinstance(node, Node) else node


def name_of(node: Any) -> str:
    """The name of one of PyTorch's functions, methods or operators."""
    if not isinstance(node, Node) or not node.op.startswith("call"):
        return ""
    if isinstance(node.target, str):
        return node.target
    module = getattr(node.target, "__module__", None) or ""
    return node.target.__name__ if module.split(".")[0] in ("torch", "_operator") and "_ops" not in module else ""


def loss_at(node: Node) -> Loss | None:
    name = name_of(node)
    if node.target in (F.cross_entropy, F.nll_loss):
        bound = inspect.signature(node.target).bind(*node.args, **node.kwargs)  # type: ignore[arg-type]
        bound.apply_defaults()
        options = dict(bound.arguments)
        scores, target = options.pop("input"), options.pop("target")
        axis = min(1, example(scores).dim() - 1)
        return (
            Loss(node, scores, target, axis, options) if name == "cross_entropy" or _until_log_softmax(scores) else None
        )
    if (
        name == "gather"
        and len(given := (*node.args, *node.kwargs.values())) == 3
        and list(node.kwargs) != ["index", "dim"]
    ):
        scores, axis, index = given
        if _until_log_softmax(scores) and isinstance(axis, int) and axis in (-1, example(scores).dim() - 1):
            options = {"reduction": "none", "ignore_index": _NO_LABEL_IGNORED}
            return Loss(node, scores, index, example(scores).dim() - 1, options, sign=-1)  # type: ignore[arg-type]
    return None


def head_of(loss: Loss) -> Head | None:
    """Follow the logits back to a linear layer, through calls with one tensor input or a bias."""
    path: list[Node] = []
    node = loss.scores
    while name_of(node) and node.all_input_nodes:
        name, given = name_of(node), (*node.args, *node.kwargs.values())
        if name == "linear" and list(node.kwargs) in ([], ["bias"]):
            x, weight, bias = (*given, None)[:3]
            return Head(node, x, weight, False, bias, path[::-1])  # type: ignore[arg-type]
        if name in ("matmul", "mm") and not node.kwargs:
            return Head(node, given[0], given[1], True, None, path[::-1])  # type: ignore[arg-type]
        if not _may_lie_between(node):
            return None
        path.append(node)
        node = node.all_input_nodes[0]
    return None


def operator_options(loss: Loss) -> dict[str, Any]:
    options = dict(loss.options)
    if options.pop("weight", None) is not None:
        raise OtherForm("it has class weights")
    if example(loss.target).dtype != torch.int64:
        raise OtherForm("its targets are not int64 class indices")
    if [options.pop(name, None) for name in ("size_average", "reduce")] != [None, None]:
        raise OtherForm("it uses size_average or reduce")
    # Under dynamic=True every Python float is symbolic, even a default.
    options = {name: fixed(example(value)) for name, value in options.items()}
    if not all(isinstance(value, (str, int, float)) for value in options.values()):
        raise OtherForm("one of its options depends on data")
    return options


@dataclass
class Reading:
    bias: Node | None
    softcap: float | None = None
    row_steps: list[Node] = field(default_factory=list)  # reshapes and slices, which apply to the hidden states too


def read_path(loss: Loss, head: Head, returned: bool = False) -> Reading:
    """Raises OtherForm unless the path only casts, caps, adds a bias, and regroups or drops tokens.

    With `returned`, the layer's own result may also leave the graph.
    """
    if example(head.weight).dim() != 2 or (head.bias is not None and example(head.bias).dim() != 1):
        raise OtherForm("its weight is no matrix, or its bias no vector")
    classes, reading, axis = example(head.node).shape[-1], Reading(head.bias), -1
    arithmetic: list[tuple[str, Any]] = []
    for source, node in zip([head.node, *head.path], [*head.path, loss.node], strict=True):
        others = [user for user in source.users if user is not node and name_of(user) not in _SIZE_QUERIES]
        if any(not (returned and source is head.node and user.op == "output") for user in others):
            raise OtherForm("the logits are used elsewhere too")
        name, before, after = name_of(node), example(source), example(node)
        if node is loss.node:
            break
        if name in _CASTS and after.dtype in (before.dtype, torch.float32) and after.device == before.device:
            continue
        if name == "log_softmax" and _is_last_softmax(node, axis) and loss.node.target is not F.cross_entropy:
            arithmetic.append((name, None))
        elif name in ("transpose", "permute") and axis == -1 and _moves_classes_second(node):
            axis = 1
        elif name in _RESHAPES | {"getitem"} and axis == -1 and after.dim() and _same(after.shape[-1], classes):
            reading.row_steps.append(node)
        elif name == "add" and not arithmetic and axis == -1 and reading.bias is None and _is_bias(node, classes, head):
            reading.bias = node.all_input_nodes[1]
        elif (
            name in ("mul", "truediv", "div", "tanh") and not node.kwargs and (name == "mul" or node.args[0] is source)
        ):
            arithmetic.append((name, next((each for each in node.args if each is not source), None)))
        else:
            raise OtherForm(f"{name} stands between the layer and the loss")
    if axis % example(loss.scores).dim() != loss.class_axis:
        raise OtherForm("its classes are not the layer's outputs")
    if loss.node.target is not F.cross_entropy and arithmetic.pop()[0] != "log_softmax":
        raise OtherForm("arithmetic follows the log_softmax")
    rows = example(loss.scores).shape[:-1]
    if loss.sign < 0 and not all(map(_same, example(loss.target).shape, (*rows, 1))):
        raise OtherForm("it does not gather one class for each token")
    reading.softcap = _softcap(arithmetic) if arithmetic else None
    return reading


def _may_lie_between(node: Node) -> bool:
    name = name_of(node)
    if name == "getitem":
        index = node.args[1] if isinstance(node.args[1], tuple) else (node.args[1],)
        return isinstance(example(node.args[0]), torch.Tensor) and all(
            isinstance(each, slice) or each is ... for each in index
        )
    return name in _CASTS | _RESHAPES | {"transpose", "permute", "log_softmax", "add", "mul", "truediv", "div", "tanh"}


def _until_log_softmax(node: Any) -> bool:
    while name_of(node) and name_of(node) != "log_softmax" and _may_lie_between(node):
        node = node.all_input_nodes[0]
    return name_of(node) == "log_softmax"


def _is_last_softmax(node: Node, class_axis: int) -> bool:
    axis, rank = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim"), example(node).dim()
    widens = example(node).dtype in (example(node.all_input_nodes[0]).dtype, torch.float32)
    return isinstance(axis, int) and axis % rank == class_axis % rank and widens


def _moves_classes_second(node: Node) -> bool:
    """As `cross_entropy` wants them for [batch, classes, length]."""
    axes: Any = node.args[1] if isinstance(node.args[-1], (tuple, list)) else node.args[1:]
    if example(node).dim() != 3 or node.kwargs or not all(isinstance(axis, int) for axis in axes):
        return False
    axes = [axis % 3 for axis in axes]
    return axes == [0, 2, 1] if name_of(node) == "permute" else sorted(axes) == [1, 2]


def _is_bias(node: Node, classes: Any, head: Head) -> bool:
    bias = example(node.args[-1])
    vector = isinstance(bias, torch.Tensor) and bias.dim() == 1 and _same(bias.shape[0], classes)
    return vector and not node.kwargs and bias.dtype == example(head.node).dtype


def _softcap(arithmetic: list[tuple[str, Any]]) -> float:
    """The c of `tanh(x / c) * c`."""
    match arithmetic:
        case [(inward, int() | float() as first), ("tanh", _), ("mul", int() | float() as cap)] if cap > 0:
            if inward != "log_softmax" and math.isclose(first, 1 / cap if inward == "mul" else cap, rel_tol=1e-9):
                return float(cap)
    raise OtherForm("the logits are scaled or capped by something other than tanh(x / c) * c, with a fixed c")


def _same(one: Any, other: Any) -> bool:
    """Without adding a guard."""
    return str(one) == str(other)
