"""Find the steps of a loss: all that is done to some heads' logits, up to values with one element for each token."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch

from ....epilogue.spec import MATMUL_DTYPES
from ....toolchain.sizes import hint_of
from ...dynamo import Editor, Step, Value
from ...dynamo.steps import OUTPUT, comparable, hints, steps_behind
from ...options import Options
from .formulas import FORMULAS

MIN_LOGITS = 2**26  # with fewer, the operator's many small launches cost more than the traffic that it saves
MAX_STEPS = 256

LAYERS = {"linear", "matmul", "mm", "addmm", "einsum"}
RESHAPES = {"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "expand"}
PERMUTATIONS = {"transpose", "permute", "t"}
CUTS = {"slice", "select"}
SOFTMAXES = {"_softmax", "_log_softmax"}
LIKELIHOODS = {"cross_entropy_loss", "nll_loss_nd"}
REDUCTIONS = {
    "logsumexp",
    "sum",
    "mean",
    "amax",
    "amin",
    "argmax",
    "max",
    "gather",
    "index",
    "var",
    "linalg_vector_norm",
    *LIKELIHOODS,
}
_COPIES = {"clone", "alias", "detach", "_to_copy"}
_EXPONENTIALS = {*SOFTMAXES, "logsumexp", "cross_entropy_loss", "exp"}


@dataclass
class Loss:
    layers: list[Step]
    class_axes: dict[Value, int]  # of each value with an element for each token and class, counted from the end
    steps: dict[Step, None]  # the layers, the steps on such values, and the reductions that end them
    obstacle: str = ""  # what else needs the logits, apart from the graph's caller
    rows: dict[Value, None] = field(default_factory=dict)  # the reductions' results with one element for each token

    @property
    def reductions(self) -> list[Step]:
        return [step for step in self.steps if step.name in REDUCTIONS]

    @property
    def returned(self) -> list[Value]:
        return [value for value in self.class_axes if value.is_returned]

    @property
    def is_large(self) -> bool:
        """The operator also moves the hidden states a few times, which only more classes than those repay."""
        width = max(hint_of(layer_operands(each)[0].example.shape[-1]) for each in self.layers)
        has_classes = hint_of(self.layers[0].result.example.shape[-1]) >= 2 * width
        return has_classes and _count(self.layers[0].result) >= MIN_LOGITS

    @property
    def is_loss(self) -> bool:
        """A lone statistic suits the matmul's epilogue, unless backward would keep many logits for it."""
        sources = [step for step in self.steps if step.name in REDUCTIONS | SOFTMAXES]
        is_more = len(sources) > 1 or any(step.name in LIKELIHOODS for step in sources)
        trains = self.is_large and any(step.result.requires_grad for step in self.reductions)
        return bool(self.reductions) and (is_more or trains)


def losses_in(editor: Editor, options: Options) -> list[Loss]:
    """Heads that meet in a step make one loss, if nothing else needs their logits."""
    layers = dict.fromkeys(layer for step in editor.find(*_EXPONENTIALS) for layer in _layers_behind(step.source))
    losses: list[Loss] = []
    for layer in sorted(layers, key=lambda step: step.position):
        result = layer.result
        if result.dtype in MATMUL_DTYPES and options.runs_kernels_on(result.example.device) and not layer.is_draft:
            loss = _walk(layer)
            for other in [each for each in losses if not each.steps.keys().isdisjoint(loss.steps)]:
                if not any(each.obstacle or each.returned for each in (loss, other)):
                    losses.remove(other)
                    loss = Loss(
                        other.layers + loss.layers,
                        other.class_axes | loss.class_axes,
                        other.steps | loss.steps,
                        rows=other.rows | loss.rows,
                    )
            losses.append(loss)
    return [loss for loss in losses if loss.is_loss]


def layer_operands(layer: Step) -> tuple[Value, Value, Value | None]:
    """Its input, weight and bias."""
    if layer.name == "addmm":
        return layer["mat1"], layer["mat2"], layer["self"]
    return layer.operands[0], layer.operands[1], layer.arguments.get("bias")


def has_rows_of_classes(layer: Step) -> bool:
    """Whether its weight is [classes, width]."""
    return layer.name == "linear" or (layer.name == "einsum" and _einsum_weight_axes(layer) == "vd")


def is_elementwise(step: Step) -> bool:
    is_known = step.name in _COPIES or (step.op is not None and torch.Tag.pointwise in getattr(step.op, "tags", ()))
    return (is_known or step.name in ("masked_fill", "rsub", *FORMULAS)) and _is_plain(step)


def cuts_nothing(step: Step) -> bool:
    """Whether it is a slice of everything, or selects from an axis of size 1."""
    if step.name == "select":
        return step.source.shape[step["dim"]] == 1
    return step.name == "slice" and step.result.shape == step.source.shape


def one_class(value: Value, axis: int) -> list[Any]:
    """Its sizes, with 1 for the classes."""
    return [1 if place == axis else size for place, size in enumerate(value.example.shape, -value.rank)]


def reduced_axes(step: Step) -> list[int]:
    """Counted from the end."""
    rank, given = step.source.rank, step.arguments.get("dim")
    if step.name in (*LIKELIHOODS, "index"):
        return [min(1, rank - 1) - rank]
    axes = [given] if isinstance(given, int) else given or range(rank)
    return [axis % rank - rank for axis in axes]


def spans_tokens(reduction: Step) -> bool:
    """Whether it goes on to combine the tokens."""
    return bool(reduction["reduction"]) if reduction.name in LIKELIHOODS else len(reduced_axes(reduction)) > 1


def row_steps(loss: Loss, replaced: set[Step], with_cuts: bool) -> list[Step]:
    """The steps after the reductions that work on each token alone, and read nothing else that has a gradient."""
    rows, steps = dict(loss.rows), []
    later = _dependents(step.result for step in loss.layers)
    for step in sorted({user for value in later for user in value.users}, key=lambda step: step.position):
        own, others = ([each for each in step.inputs if (each in rows) == side] for side in (True, False))
        if not own or step in loss.steps or step in replaced or not _is_plain(step):
            continue
        is_plain = not any(each.memory.writes for each in (*own, step.result)) and _same_place(step, own[0].step)
        keeps_tokens = (
            all(_count(each) == _count(step.result) for each in own)
            and step.result.example.device == own[0].example.device
        )
        if step.name == "stack":
            joins = step["dim"] == 0 and not others
        elif step.name in RESHAPES | CUTS:
            joins = step.result.dtype == own[0].dtype and (
                (with_cuts or cuts_nothing(step)) if step.name in CUTS else keeps_tokens
            )
        else:
            is_stored_exactly = step.result.dtype in (*MATMUL_DTYPES, torch.float32, torch.bool)
            has_sizes = any(isinstance(each, torch.SymInt) for each in step.arguments.values())
            joins = is_elementwise(step) and keeps_tokens and is_stored_exactly and not has_sizes
        if joins and is_plain and not any(each.requires_grad or each in later for each in others):
            rows[step.result] = None
            steps.append(step)
    return steps


def needed_by_logits(loss: Loss, steps: list[Step]) -> list[Step]:
    """Those of `steps` whose results go back into steps on logits, as a hand-written softmax's do."""
    return steps_behind((each for step in loss.steps for each in step.inputs), lambda each: each.step in steps)


def _is_plain(step: Step) -> bool:
    """Only its first result may be used, as of `log_sigmoid`."""
    return bool(step.results) and not step.obstacle and not any(each.users for each in step.results[1:])


def _same_place(one: Step, other: Step) -> bool:
    """The grad mode may differ: a loss's program knows where gradients stop."""
    ours, theirs = one.context, other.context
    return (ours.graph, ours.stream, ours.modes.autocast) == (theirs.graph, theirs.stream, theirs.modes.autocast)


def _count(value: Value) -> int:
    """Enough to tell whether a step broadcasts: sizes of 1 are never symbolic."""
    return hint_of(value.example.numel())


def _dependents(values: Iterable[Value]) -> dict[Value, None]:
    found = dict.fromkeys(values)
    pending = list(found)
    while pending:
        new = [each for user in pending.pop().users for each in user.results if each not in found]
        found |= dict.fromkeys(new)
        pending += new
    return found


def _einsum_weight_axes(step: Step) -> str | None:
    """Whether an einsum's second operand is "vd" or "dv", where the first is [..., d] and the result [..., v]."""
    match = re.fullmatch(r"([\w.]+)(\w),(\w\w)->\1(\w)", step["equation"].replace(" ", "").replace("...", "."))
    if not match or len(set(letters := match[1] + match[2] + match[4])) < len(letters):
        return None
    return {match[4] + match[2]: "vd", match[2] + match[4]: "dv"}.get(match[3])


def _is_layer(step: Step) -> bool:
    if step.name not in LAYERS or (step.name == "einsum" and not _einsum_weight_axes(step)):
        return False
    x, weight = (hints(each.example) for each in layer_operands(step)[:2])
    return len(weight) == 2 and x[-1] == weight[has_rows_of_classes(step)]  # an einsum may broadcast the width


def _layers_behind(scores: Value) -> list[Step]:
    layers, reached = [], [scores]
    for value in reached:
        step = value.step
        if _is_layer(step) and value.rank > 1:
            layers.append(step)
        elif (is_elementwise(step) or step.name in RESHAPES | PERMUTATIONS | CUTS | SOFTMAXES) and len(
            reached
        ) < MAX_STEPS:
            is_broadcast = (len(step.inputs) > 1 and _count(each) != _count(value) for each in step.inputs)
            reached += [
                each for each, skip in zip(step.inputs, is_broadcast, strict=True) if not skip and each not in reached
            ]
    return layers


def _walk(layer: Step) -> Loss:
    loss, reached = Loss([layer], {layer.result: -1}, {layer: None}), [layer.result]
    for value in reached:
        axis = loss.class_axes[value]
        for step in (each for each in value.users if each.name != OUTPUT and each not in loss.steps):
            if step.name in REDUCTIONS and _reduces(step, value, axis):
                loss.steps[step] = None
                loss.rows |= dict.fromkeys([] if spans_tokens(step) else step.results)
            elif (after := _class_axis_after(step, value, axis)) and len(loss.steps) < MAX_STEPS:
                loss.steps[step], loss.class_axes[step.result] = None, after
                reached.append(step.result)
            else:
                loss.obstacle = loss.obstacle or step.obstacle or f"`{step.name}` needs them"
    return loss


def _reduces(step: Step, value: Value, axis: int) -> bool:
    if step.obstacle or not step.results:
        return False
    if step.name == "index":
        return value is step.source and axis == -1 and _picks_for_each_row(step)
    if step.name in LIKELIHOODS and value is not step.source:  # probabilities from another head
        return value is step["target"] and reduced_axes(step) == [axis]
    if value is not step.source or (
        step.name not in ("sum", "mean", *LIKELIHOODS) and step.arguments.get("dim") is None
    ):
        return False
    if step.name == "gather" and step["index"].shape != comparable(one_class(value, axis)):
        return False
    axes = reduced_axes(step)
    return axes == [axis] or (axis in axes and step.name in ("sum", "mean"))


def _picks_for_each_row(step: Step) -> bool:
    """As `logits[arange(len(labels)), labels]` does."""
    if step.source.rank != 2 or len(step["indices"]) != 2 or None in step["indices"]:
        return False
    counting = step["indices"][0].step
    counting = counting.source.step if counting.name == "detach" else counting  # as PyTorch's factories end
    counts = counting.name == "arange" and (counting.arguments.get("start", 0), counting.arguments.get("step", 1)) == (
        0,
        1,
    )
    return counts and not counting.obstacle and all(each.shape == step.source.shape[:1] for each in step["indices"])


def _class_axis_after(step: Step, value: Value, axis: int) -> int | None:
    """None unless the step keeps each token's classes together, and the tokens in their order."""
    if not _is_plain(step) or step.result.example.device != value.example.device:
        return None
    result, rank = step.result, value.rank
    if is_elementwise(step) or (step.name in SOFTMAXES and reduced_axes(step) == [axis]):
        return axis if hints(result.example) == hints(value.example) else None
    if step.name in PERMUTATIONS:
        order = [each % rank for each in step["dims"]] if step.name == "permute" else list(range(rank))
        if step.name != "permute":
            one, other = (step.arguments.get(name, default) % rank for name, default in (("dim0", 0), ("dim1", 1)))
            order[one], order[other] = other, one
        tokens = [each for each in order if each != rank + axis]
        return order.index(rank + axis) - rank if tokens == sorted(tokens) else None
    if step.name in CUTS:
        return axis if axis == -1 and (step.name == "slice" or step["dim"] % rank < rank - 1) else None
    keeps_classes = axis == -1 and result.shape[-1:] == value.shape[-1:] and _count(result) == _count(value)
    return axis if step.name in RESHAPES and keeps_classes and result.dtype == value.dtype else None
