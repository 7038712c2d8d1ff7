"""A loss whose logits leave the graph too, as in Hugging Face models.

The graph still computes both, but without autograd. `attach_backward` gives them their backward pass outside it.
"""

import logging
import math
from functools import partial
from typing import Any

import torch

from ....epilogue.builder import Unsupported
from ....epilogue.rows import RowProgram
from ....ops.losses.offload import start_offload
from ....ops.losses.programs import from_logits, result_name
from ....ops.losses.returned import MEAN, OF_SHOWN, attach_backward, gradient_link
from ....ops.losses.token_losses import Stage, evaluate, trained_loss
from ....toolchain.sizes import as_meta
from ...dynamo import Editor, Rewrite, Step, Value
from ...dynamo.steps import comparable, steps_behind
from ...options import Options
from ...report.sites import current_record, site_of
from .regions import (
    CUTS,
    LIKELIHOODS,
    REDUCTIONS,
    RESHAPES,
    Loss,
    cuts_nothing,
    layer_operands,
    losses_in,
    needed_by_logits,
    row_steps,
    spans_tokens,
)
from .rewrite import check_size, leaving, replay, stopping_steps
from .sites import compile_ahead
from .totals import divisor
from .translation import Translation, cut_tokens

aten = torch.ops.aten
log = logging.getLogger(__name__)


def detach_returned_logits(editor: Editor, options: Options) -> None:
    """Rewrites the last such loss, if there is one."""
    for loss in reversed(losses_in(editor, options)):
        if returned := [each for each in loss.returned if each.requires_grad]:
            try:
                check_size(loss, options)
                _rewrite(editor, loss, _shown(returned[0]))
            except Unsupported as reason:
                log.info("the backward pass of %s stays in the graph: %s", loss.layers[0].node.name, reason)
            else:
                return _report(loss)


def _shown(returned: Value) -> Value:
    """The tensor that `returned` is a view of, as it then is."""
    while returned.memory.first is not returned and not returned.step.written:
        returned = returned.step.source
    return returned


def _rewrite(editor: Editor, loss: Loss, shown: Value) -> None:
    steps = _steps_of(editor, loss, shown)
    (layer,), ends = loss.layers, [each for each in leaving(steps) if each is not shown]
    x, weight, bias = layer_operands(layer)
    if any(each in loss.class_axes for each in ends) or not any(each.requires_grad for each in ends):
        raise Unsupported("the logits are needed in a second form, or the loss has no gradient")
    if any(step.written for step in steps) or (bias and bias.shape != layer.result.shape[-1:]):
        raise Unsupported("the logits are changed in place, or the bias is not one number for each class")
    place = next(each.step for each in reversed(ends) if each.requires_grad)
    draft = editor.join(steps, shown, *ends, stopping=stopping_steps(steps), place=place)
    shift = _Shift(draft, loss)
    translation, inner = (
        Translation(draft, loss, steps, shift.cuts, shift.labels),
        {each for step in steps for each in step.results},
    )
    build, trained_ends = translation.build, [each for each in ends if each.requires_grad]
    rows = {result_name(index, True): translation.of(each) for index, each in enumerate(trained_ends)}
    of_shown = build.reduce("row_sum", build("mul", translation.of(shown), build.read(*OF_SHOWN)))
    with_shown = translation.program(rows | {result_name(len(rows), True): of_shown})
    program, operands = translation.finish(rows, list(rows.values()))
    is_cut = any(step.name in CUTS and not cuts_nothing(step) and step not in shift.cuts for step in steps)
    if is_cut or loss.class_axes[shown] != -1 or {*with_shown.inputs} != {*program.inputs, OF_SHOWN}:
        raise Unsupported("the loss is not over all that is returned")
    if not translation.reached_from([of_shown]) <= translation.reached_from(list(rows.values())):
        raise Unsupported("the returned logits have a gradient that the loss has not")
    examples, trained = (
        [each.example for each in operands],
        [at for at, each in enumerate(operands) if each.requires_grad],
    )
    from_logits(trained_loss(program, examples, trained), False)  # raises if a step has no derivative

    outer = (each for step in steps for each in step.inputs if each.requires_grad and each not in inner)
    new = {each: draft(aten.detach.default, draft.in_time(each)) for each in outer}
    last = shift.likelihood if sum(step.op == "shift" for step in with_shown.program) == 1 else None
    replay(draft, [step for step in steps if step is not last], new)
    statistics, labels = _cross_entropy(draft, last, shift, new) if last else ([], None)
    if examples[0].is_cuda:
        compile_ahead(examples[0].device, partial(_backward_on_meta, program, examples, trained, len(statistics)))
    operands[0] = draft.in_time(x)  # as the graph has it, so that it returns no second view
    if x.requires_grad and not weight.requires_grad:
        # No gradient reads the hidden states, unless the caller writes to the logits that are kept.
        is_writable = shown.dtype == layer.result.dtype or loss.returned != [shown]
        if is_writable and (given := _as_given(x)):
            draft.ahead = start_offload, given
        if draft.ahead or not is_writable:
            operands[0] = draft(gradient_link, operands[0])
    results, texts = [new[each] for each in (shown, *ends)], [program.text, with_shown.text]
    divisors = [_divisor(draft, each) if each.requires_grad else False for each in ends]
    kept = [new[layer.result], *statistics]
    draft.commit(*draft(attach_backward, operands, results, divisors, kept, labels, texts), outside=True)


def _as_given(value: Value) -> Value | None:
    """The graph's input of which `value` is all, in the same layout, if the graph does not write to it."""
    given = value.memory.first
    layouts = {
        (each.shape, each.strides, each.dtype, *comparable([each.example.storage_offset()])) for each in (value, given)
    }
    return given if value.memory.is_input and not value.memory.writes and len(layouts) == 1 else None


def _steps_of(editor: Editor, loss: Loss, shown: Value) -> list[Step]:
    """Those behind the reductions and the shown logits. Views that are only returned are taken again outside."""
    members = {*loss.steps, *needed_by_logits(loss, row_steps(loss, editor.replaced, with_cuts=False))}
    ends = [shown, *(each for step in loss.reductions for each in step.results)]
    return sorted(steps_behind(ends, lambda each: each.step in members), key=lambda step: step.position)


class _Shift:
    """A plain cross-entropy over a slice of the tokens is one over all of them, with the others' labels ignored."""

    def __init__(self, draft: Rewrite, loss: Loss) -> None:
        self.cuts: list[Step] = []
        self.labels: dict[Step, Value] = {}
        plain = [step for step in loss.reductions if _is_plain_cross_entropy(step) and step.source in loss.class_axes]
        self.likelihood = plain[0] if len(plain) == 1 else None
        if not self.likelihood:
            return
        self.scores = value = self.likelihood.source
        while spans_tokens(self.likelihood) and _only_moves_tokens(value.step) and len(value.users) == 1:
            if value.step.name in CUTS and not cuts_nothing(value.step):
                self.cuts, self.scores = [value.step, *self.cuts], value.step.source
            value = value.step.source
        if self.cuts:
            target, tokens = draft.in_time(self.likelihood["target"]), math.prod(self.scores.example.shape[:-1])
            every = draft(aten.arange.default, tokens, dtype=torch.int64, device=target.example.device)
            ignored = draft(aten.full_like.default, every, self.likelihood["ignore_index"])
            places = cut_tokens(draft, loss, every, self.cuts, ())
            self.labels[self.likelihood] = draft(aten.scatter.src, ignored, 0, places, target)


def _is_plain_cross_entropy(step: Step) -> bool:
    is_plain = step.name == "cross_entropy_loss" and not step["label_smoothing"]
    return is_plain and step["target"].dtype == torch.int64 and step.source.rank == 2


def _only_moves_tokens(step: Step) -> bool:
    keeps_values = step.name in {*RESHAPES, *CUTS, "clone", "_to_copy"} and step.result.dtype in (
        step.source.dtype,
        torch.float32,
    )
    return keeps_values and step.result.shape[-1] == step.source.shape[-1]


def _cross_entropy(draft: Rewrite, last: Step, shift: _Shift, new: dict[Value, Value]) -> tuple[list[Value], Value]:
    """Adds its result to `new`. Returns each row's maximum and total, and the labels for `attach_backward` to check."""
    target, classes = shift.labels.get(last) or draft.in_time(last["target"]), last.source.example.shape[1]
    rows = draft(aten.reshape.default, new[shift.scores], [target.example.shape[0], classes])
    rows = draft(aten.to.dtype, rows, torch.float32)
    top = draft(aten.amax.default, rows, [1], True)
    shifted = draft(aten.sub.Tensor, rows, top)
    total = draft(aten.sum.dim_IntList, draft(aten.exp.default, shifted), [1], True)
    logarithms = draft(aten.sub.Tensor, shifted, draft(aten.log.default, total))
    is_ignored = draft(aten.eq.Scalar, target, last["ignore_index"])
    labels = draft(aten.masked_fill.Scalar, draft(aten.clamp.default, target, 0, classes - 1), is_ignored, -1)
    weights = last["weight"] and draft(aten.to.dtype, draft.in_time(last["weight"]), torch.float32)
    value = draft(aten.nll_loss_nd.default, logarithms, labels, weights, last["reduction"], -1)
    new[last.result] = draft(aten.to.dtype, value, last.result.dtype)
    return [top, total], draft(aten.masked_fill.Scalar, target, is_ignored, 0)


def _divisor(draft: Rewrite, end: Value) -> Any:
    """By which the gradient of `end` is divided for each token: a tensor, MEAN or None."""
    step = end.step
    if step.name not in REDUCTIONS or not spans_tokens(step):
        return None
    if end.rank:
        raise Unsupported(f"`{step.node.name}` adds up only some of the tokens")
    count = divisor(draft, step) if step.name in LIKELIHOODS else MEAN if step.name == "mean" else None
    return count if count is None or isinstance(count, Value) else MEAN


def _backward_on_meta(
    program: RowProgram, examples: list[torch.Tensor], trained: list[int], statistics: int, op: Any
) -> None:
    x, weight, *_ = operands = list(map(as_meta, examples))
    rows = x.new_empty(len(x), dtype=torch.float32)
    kept = [x.new_empty(len(x), len(weight)), *[rows] * statistics]
    evaluate(program, Stage.RETURNED, operands, trained, [rows] * len(program.outputs), kept, op=op)


def _report(loss: Loss) -> None:
    (layer,) = loss.layers
    x, weight, _ = layer_operands(layer)
    tokens, classes, width = math.prod(x.example.shape[:-1]), layer.result.example.shape[-1], x.example.shape[-1]
    details = {"operations": ("cross_entropy",), "kernel": "bufops_cross_entropy_mm"}
    for operand, sizes in ((x, (tokens, width, classes)), (weight, (classes, width, tokens))):
        if operand.requires_grad:
            current_record().sites.append(site_of(layer.node, "backward", sizes, True, "", **details))
