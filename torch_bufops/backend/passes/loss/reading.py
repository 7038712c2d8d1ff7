"""Read a cross-entropy, and the path from a linear layer to it."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch

from ....epilogue.builder import Unsupported
from ....epilogue.spec import MATMUL_DTYPES
from ....toolchain.sizes import fixed, hint_of
from ...dynamo import Build, Editor, Step, Value
from ...options import Options

MIN_LOGITS = 2**26  # with fewer, the operator's many small launches cost more than the traffic that it saves
SOFTCAPS = (1e-37, 1e37)  # that the operator takes
RESHAPES = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze"}
CUTS = {"slice", "select"}
_COPIES = {"clone", "alias", "_to_copy"}
_ARITHMETIC = {"mul", "div", "tanh", "_log_softmax"}
_MAY_LIE_BETWEEN = RESHAPES | CUTS | _COPIES | _ARITHMETIC | {"transpose", "permute", "add"}
_REDUCTIONS = ("none", "mean", "sum")  # as ATen numbers them
_NO_LABEL_IGNORED = -(2**62)


@dataclass
class Loss:
    """`steps` run from the linear layer to the loss."""

    steps: list[Step]
    bias: Value | None = None
    softcap: float | None = None
    token_steps: list[Step] = field(default_factory=list)  # reshapes and cuts, which apply to the hidden states too
    settings: dict[str, Any] = field(default_factory=dict)  # the operator's keywords

    @property
    def layer(self) -> Step:
        return self.steps[0]

    @property
    def last(self) -> Step:
        return self.steps[-1]

    @property
    def target(self) -> Value:
        return self.last.operands[1]

    def weight(self, build: Build) -> Value:
        """As [classes, width]."""
        weight = self.layer.operands[1]
        return weight if self.layer.name == "linear" else build(torch.ops.aten.t.default, weight)


def losses_in(editor: Editor, options: Options) -> list[Loss]:
    """Those whose logits come from a layer that our kernels can run. Only their `steps` are filled in."""
    losses = []
    for last in editor.find("cross_entropy_loss", "nll_loss_nd", "gather"):
        steps = [last, last.source.step]
        while steps[-1].name in _MAY_LIE_BETWEEN:
            # A bias or a factor may be the first operand. The logits are the larger one.
            steps.append(max(steps[-1].operands, key=lambda each: each.rank).step)
        layer, names = steps[-1], {step.name for step in steps}
        is_loss = layer.name in ("linear", "matmul", "mm") and names & {"cross_entropy_loss", "_log_softmax"}
        if is_loss and layer.result.dtype in MATMUL_DTYPES and options.runs_kernels_on(layer.result.example.device):
            losses.append(Loss(steps[::-1]))
    return losses


def returned_logits(loss: Loss) -> list[Value]:
    """What the graph returns of the layer's result, through the kinds of step that may stand before a loss."""
    reached = [loss.layer.result]
    for value in reached:
        steps = (user for user in value.users if user.name in _MAY_LIE_BETWEEN and not user.obstacle)
        reached += [step.result for step in dict.fromkeys(steps) if step.result not in reached]
    return [value for value in reached if value.is_returned]


def read_loss(loss: Loss, options: Options) -> None:
    """Fill in the rest. Raises Unsupported unless the steps only cast, cap, add a bias, and regroup or cut tokens."""
    loss.settings, loss.bias = _settings(loss.last), loss.layer.arguments.get("bias")
    scores, classes = loss.last.source, loss.layer.result.shape[-1]
    if loss.layer.operands[1].rank != 2 or (loss.bias and loss.bias.rank > 1):
        raise Unsupported("its weight is no matrix, or its bias no vector")
    axis = -1
    arithmetic: list[tuple[str, Any]] = []
    for before, step in zip((each.result for each in loss.steps), loss.steps[1:-1], strict=False):
        after, others = step.result, [each for each in step.operands if each is not before]
        keeps_classes = axis == -1 and after.shape[-1:] == (classes,)
        if step.name in _COPIES and after.dtype in (before.dtype, torch.float32):
            is_understood = after.example.device == before.example.device
        elif step.name in ("transpose", "permute"):
            is_understood, axis = axis == -1 and _moves_classes_second(step), 1
        elif step.name in RESHAPES | CUTS:
            is_understood = keeps_classes and (step.name != "select" or step["dim"] % before.rank < after.rank)
            loss.token_steps.append(step)
        elif step.name == "add" and others and not (arithmetic or loss.bias) and step["alpha"] == 1:
            # The operator rounds the sum to the layer's type, so a float32 sum stays as it is.
            loss.bias = others[0]
            is_understood = keeps_classes and loss.bias.rank <= 1 and after.dtype == loss.layer.result.dtype
            is_understood = is_understood and loss.bias.dtype == after.dtype and after.shape == before.shape
        else:
            is_over_classes = step.name != "_log_softmax" or step["dim"] % after.rank == axis % after.rank
            is_plain = len(step.operands) == 1 and not step.arguments.get("rounding_mode")
            is_understood = step.name in _ARITHMETIC and is_plain and is_over_classes
            arithmetic.append((step.name, fixed(step.arguments.get("other"))))
        if not is_understood:
            raise Unsupported(f"{step.name} stands between the layer and the loss")
    is_gather = loss.last.name == "gather"
    if axis % scores.rank != (loss.last["dim"] % scores.rank if is_gather else min(1, scores.rank - 1)):
        raise Unsupported("its classes are not the layer's outputs")
    if is_gather and (axis != -1 or loss.target.shape != (*scores.shape[:-1], 1)):
        raise Unsupported("it does not gather one class for each token")
    if loss.last.name != "cross_entropy_loss" and arithmetic.pop()[0] != "_log_softmax":
        raise Unsupported("arithmetic follows the log_softmax")
    loss.softcap = _softcap(arithmetic) if arithmetic else None
    if not (options.force or options.discard_logits) and hint_of(scores.example.numel()) < MIN_LOGITS:
        raise Unsupported("there are too few of them to repay its many launches")


def _settings(last: Step) -> dict[str, Any]:
    if last.arguments.get("weight") is not None:
        raise Unsupported("it has class weights")
    if last.operands[1].dtype != torch.int64:
        raise Unsupported("its targets are not int64 class indices")
    if last.name == "gather":
        return {"ignore_index": _NO_LABEL_IGNORED, "reduction": "none", "label_smoothing": 0.0}
    if (ignore_index := fixed(last["ignore_index"])) is None:
        raise Unsupported("its ignore_index depends on data")
    smoothing = last.arguments.get("label_smoothing", 0.0)
    return {"ignore_index": ignore_index, "reduction": _REDUCTIONS[last["reduction"]], "label_smoothing": smoothing}


def _moves_classes_second(step: Step) -> bool:
    """As `cross_entropy` wants them for [batch, classes, length]."""
    if step.name == "permute":
        return [axis % step.result.rank for axis in step["dims"]] == [0, 2, 1]
    return step.result.rank == 3 and {step["dim0"] % 3, step["dim1"] % 3} == {1, 2}


def _softcap(arithmetic: list[tuple[str, Any]]) -> float:
    """The c of `tanh(x / c) * c`."""
    match arithmetic:
        case [("mul" | "div" as inward, int() | float() as first), ("tanh", _), ("mul", int() | float() as cap)]:
            if SOFTCAPS[0] <= cap <= SOFTCAPS[1] and math.isclose(first, 1 / cap if inward == "mul" else cap):
                return float(cap)
    raise Unsupported("the logits are scaled or capped by something other than tanh(x / c) * c, with a fixed c")
