"""A cross-entropy whose logits leave the graph too, as in Hugging Face models.

The graph still computes both, but without autograd. `attach_backward` gives them their backward pass outside it.
"""

import logging
from functools import partial
from typing import Any

import torch

from ....epilogue.builder import Unsupported
from ....epilogue.rows import RowProgram
from ....ops.losses.programs import result_name
from ....ops.losses.returned import OF_SHOWN, attach_backward
from ....ops.losses.token_losses import Stage, evaluate, programs_of
from ....toolchain.sizes import as_meta
from ...dynamo import Editor, Rewrite, Step, Value
from ...dynamo.steps import steps_behind
from ...options import Options
from ...report.sites import current_record, site_of
from .regions import CUTS, PERMUTATIONS, Loss, layer_operands, losses_in
from .rewrite import check_size, replay
from .sites import compile_ahead
from .totals import divisor
from .translation import Translation

aten = torch.ops.aten
log = logging.getLogger(__name__)


def detach_returned_logits(editor: Editor, options: Options) -> None:
    """Rewrites the last such loss, if there is one."""
    for loss in reversed(losses_in(editor, options)):
        returned = [each for each in loss.returned if each.requires_grad]
        if returned and [step.name for step in loss.reductions] == ["cross_entropy_loss"]:
            try:
                check_size(loss, options)
                last, shown = loss.reductions[0], _shown(returned[0])
                steps = steps_behind([last.result, shown], lambda each: each.step in loss.steps)  # noqa: B023
                rewrite = editor.join(steps, last.result, shown)
                rewrite.commit(*_attached(rewrite, loss, steps, shown), outside=True)
            except Unsupported as reason:
                log.info("the backward pass of %s stays in the graph: %s", loss.layers[0].node.name, reason)
            else:
                return _report(loss)


def _shown(returned: Value) -> Value:
    """The tensor that `returned` is a view of, as it then is."""
    while returned.memory.first is not returned and not returned.step.written:
        returned = returned.step.source
    return returned


def _attached(draft: Rewrite, loss: Loss, steps: list[Step], shown: Value) -> list[Value]:
    (layer,), (last,) = loss.layers, loss.reductions
    x, _, bias = layer_operands(layer)
    if bias and bias.shape != layer.result.shape[-1:]:
        raise Unsupported("its bias is not one number for each class")
    moves_tokens = any(step.name in CUTS | PERMUTATIONS and step.result.shape != step.source.shape for step in steps)
    if last["label_smoothing"] or last["target"].dtype != torch.int64 or last.source.rank != 2 or moves_tokens:
        raise Unsupported("it is not a cross-entropy of all the layer's tokens and classes, without smoothing")
    if any(step.written or step.name in PERMUTATIONS or step.name.endswith("softmax") for step in steps):
        raise Unsupported("the logits are changed in place, transposed or normalized")
    translation = Translation(draft, loss, steps)
    rows, build = translation.of(last.result), translation.build
    of_shown = build.reduce("row_sum", build("mul", translation.of(shown), build.read(*OF_SHOWN)))
    program = translation.program({result_name(0, True): rows, result_name(1, True): of_shown})
    alone, own = translation.finish({result_name(0, True): rows}, [rows])
    if [port for port in program.inputs if port != OF_SHOWN] != list(alone.inputs):
        raise Unsupported("the returned logits depend on a tensor that the loss does not")
    examples, trained = [each.example for each in own], [place for place, each in enumerate(own) if each.requires_grad]
    programs_of(alone, examples, trained).from_logits(False)  # raises if a step has no derivative
    if examples[0].is_cuda:
        compile_ahead(examples[0].device, partial(_backward_on_meta, alone, examples, trained))
    inner = {each for step in steps for each in step.results}
    new = {
        each: draft(aten.detach.default, draft.in_time(each))
        for step in steps
        for each in step.inputs
        if each.requires_grad and each not in inner
    }
    replay(draft, [step for step in steps if step is not last], new)
    value, top, total, labels = _cross_entropy(draft, last, new[last.source])
    own[0] = draft.in_time(x)  # as the graph has it, so that it returns no second view
    texts = [alone.text, program.text]
    computed = value, new[layer.result], new[shown], [top, total], divisor(draft, last), labels
    return draft(attach_backward, own, *computed, texts)


def _backward_on_meta(program: RowProgram, examples: list[torch.Tensor], trained: list[int], op: Any) -> None:
    x, weight, *_ = operands = list(map(as_meta, examples))
    rows = x.new_empty(len(x), dtype=torch.float32)
    evaluate(program, Stage.RETURNED, operands, trained, [rows], [rows, rows, x.new_empty(len(x), len(weight))], op=op)


def _cross_entropy(draft: Rewrite, last: Step, scores: Value) -> tuple[Value, ...]:
    """With each row's maximum and total, and the labels that count, for `attach_backward` to check."""
    rows, target = draft(aten.to.dtype, scores, torch.float32), draft.in_time(last["target"])
    top = draft(aten.amax.default, rows, [1], True)
    shifted = draft(aten.sub.Tensor, rows, top)
    total = draft(aten.sum.dim_IntList, draft(aten.exp.default, shifted), [1], True)
    logarithms = draft(aten.sub.Tensor, shifted, draft(aten.log.default, total))
    is_ignored = draft(aten.eq.Scalar, target, last["ignore_index"])
    labels = draft(aten.clamp.default, target, 0, scores.example.shape[1] - 1)
    labels = draft(aten.masked_fill.Scalar, labels, is_ignored, -1)
    weights = last["weight"] and draft(aten.to.dtype, draft.in_time(last["weight"]), torch.float32)
    value = draft(aten.nll_loss_nd.default, logarithms, labels, weights, last["reduction"], -1)
    return (
        draft(aten.to.dtype, value, last.result.dtype),
        top,
        total,
        draft(aten.masked_fill.Scalar, target, is_ignored, 0),
    )


def _report(loss: Loss) -> None:
    (layer,), (last,) = loss.layers, loss.reductions
    x, weight, _ = layer_operands(layer)
    tokens, classes, width = *last.source.example.shape, x.example.shape[-1]
    details = {"operations": ("cross_entropy",), "kernel": "bufops_cross_entropy_mm"}
    for operand, sizes in ((x, (tokens, width, classes)), (weight, (classes, width, tokens))):
        if operand.requires_grad:
            current_record().sites.append(site_of(layer.node, "backward", sizes, True, "", **details))
