"""A loss whose logits leave the graph too, as in Hugging Face models.

The graph still computes both, but without autograd. `KeptLogits` attaches their backward pass outside it.
"""

import logging

import torch

from ....epilogue.builder import Unsupported
from ....ops.logit_gradients import attach_backward
from ...dynamo import Editor, Rewrite, Value
from ...options import Options
from ...report.sites import current_record, site_of
from .reading import Loss, losses_in, read_loss, returned_logits

aten = torch.ops.aten
log = logging.getLogger(__name__)

NO_CLASS = 2**31 - 1


def detach_returned_logits(editor: Editor, options: Options) -> None:
    """Rewrites the last such loss, if there is one."""
    for loss in reversed(losses_in(editor, options)):
        returned = [each for each in returned_logits(loss) if each.requires_grad]
        if loss.last.name == "cross_entropy_loss" and returned:
            try:
                read_loss(loss, options)
                shown = _shown(loss, returned[0])
                rewrite = editor.join(list(dict.fromkeys([*loss.steps, shown.step])), loss.last.result, shown)
                rewrite.commit(*_attached(rewrite, loss, shown.dtype), outside=True)
            except Unsupported as reason:
                log.info("the backward pass of %s stays in the graph: %s", loss.last.node.name, reason)
            else:
                return _report(loss)


def _shown(loss: Loss, returned: Value) -> Value:
    """The layer's result, or its cast to float32 if `returned` is that or a view of it."""
    logits, step = loss.layer.result, returned.memory.first.step
    is_widened = step.name == "_to_copy" and step.source is logits and step.result.dtype == torch.float32
    return step.result if is_widened and step.result.example.device == logits.example.device else logits


def _attached(build: Rewrite, loss: Loss, shown_dtype: torch.dtype) -> list[Value]:
    layer, scores, settings = loss.layer, loss.last.source, loss.settings
    same_rows = scores.rank == 2 <= layer.result.rank and all(
        each.name not in ("slice", "select") or each.source.shape == each.result.shape for each in loss.token_steps
    )
    has_own_bias = loss.bias is layer.arguments.get("bias") and (not loss.bias or loss.bias.shape == scores.shape[1:])
    if loss.softcap or settings["label_smoothing"] or not has_own_bias or not same_rows:
        raise Unsupported("it is not the plain cross-entropy of the layer's own result")
    operands = layer.source, loss.weight(build), loss.bias
    logits = build(aten.linear.default, *(each and build(aten.detach.default, each) for each in operands))
    rows = build(aten.to.dtype, build(aten.reshape.default, logits, list(scores.example.shape)), torch.float32)
    top = build(aten.amax.default, rows, [1], True)
    shifted = build(aten.sub.Tensor, rows, top)
    total = build(aten.sum.dim_IntList, build(aten.exp.default, shifted), [1], True)
    logarithms = build(aten.sub.Tensor, shifted, build(aten.log.default, total))
    # A negative label must fail as in eager. Inductor would count it from the end.
    ignore_index, target = settings["ignore_index"], loss.target
    is_wrong = build(
        aten.logical_and.default, build(aten.lt.Scalar, target, 0), build(aten.ne.Scalar, target, ignore_index)
    )
    labels = build(aten.masked_fill.Scalar, target, is_wrong, NO_CLASS)
    value = build(aten.nll_loss_nd.default, logarithms, labels, None, loss.last["reduction"], ignore_index)
    value = build(aten.to.dtype, value, loss.last.result.dtype)
    is_dynamic = not all(isinstance(size, int) for size in logits.shape)
    shown = logits if shown_dtype == logits.dtype else build(aten.to.dtype, logits, shown_dtype)
    options = [ignore_index, settings["reduction"], is_dynamic]
    return build(attach_backward, *operands, value, logits, shown, top, total, target, options)


def _report(loss: Loss) -> None:
    x, weight = loss.layer.operands[:2]
    tokens, classes, width = *loss.last.source.example.shape, x.example.shape[-1]
    details = {"operations": ("cross_entropy",), "kernel": "bufops_cross_entropy_mm"}
    for operand, sizes in ((x, (tokens, width, classes)), (weight, (classes, width, tokens))):
        if operand.requires_grad:
            current_record().sites.append(site_of(loss.layer.node, "backward", sizes, True, "", **details))
