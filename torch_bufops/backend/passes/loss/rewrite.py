"""A loss whose logits nothing else uses becomes `linear_cross_entropy`."""

import logging

import torch

from ....epilogue.builder import Unsupported
from ....ops.linear_cross_entropy import linear_cross_entropy
from ....toolchain.origin import leave_note
from ...dynamo import Editor, Rewrite, Value
from ...options import Options
from .reading import CUTS, Loss, losses_in, read_loss

aten = torch.ops.aten
log = logging.getLogger(__name__)


def fuse_losses(editor: Editor, options: Options) -> None:
    for loss in losses_in(editor, options):
        try:
            read_loss(loss, options)
            rewrite = editor.join(loss.steps, loss.last.result)
            rewrite.commit(_without_logits(rewrite, loss))
        except Unsupported as reason:
            leave_note(loss.layer.node, f"the loss keeps its logits: {reason}")
            log.info("%s keeps its logits: %s", loss.last.node.name, reason)


def _without_logits(build: Rewrite, loss: Loss) -> Value:
    old, context, reduction = loss.last.result, loss.last.context, loss.settings["reduction"]
    if context.is_selective:
        raise Unsupported("a checkpoint's policy says whether to keep them")
    x, weight, bias = _tokens_of(build, loss), loss.weight(build), loss.bias
    if bias and bias.shape != weight.shape[:1]:
        bias = build(aten.expand.default, bias, [weight.example.shape[0]])
    target = build(aten.reshape.default, loss.target, [x.example.shape[0]])
    # A scalar loss forms its gradients in the forward pass, which a checkpoint runs twice.
    settings = loss.settings | {"reduction": "none" if context.recomputed else reduction}
    result = build(linear_cross_entropy, x, weight, target, bias, **settings, softcap=loss.softcap)
    if reduction == "none":
        result = build(aten.neg.default, result) if loss.last.name == "gather" else result
        result = build(aten.view.default, result, list(old.example.shape))
    elif context.recomputed:
        result = build(aten.sum.default, result)
        if reduction == "mean":
            counted = build(aten.ne.Scalar, target, settings["ignore_index"])
            result = build(aten.div.Tensor, result, build(aten.sum.default, counted))
    return build(aten.to.dtype, result, old.dtype) if result.dtype != old.dtype else result


def _tokens_of(build: Rewrite, loss: Loss) -> Value:
    """The hidden states of the tokens that reach the loss, as a matrix."""
    x, width = loss.layer.source, loss.layer.source.example.shape[-1]
    for step in loss.token_steps:
        if step.name in CUTS and step.result.shape != step.source.shape:
            x = build(aten.reshape.default, x, [*step.source.example.shape[:-1], width])
            x = build(step.op, **step.arguments | {"self": x})
    return build(aten.reshape.default, x, [loss.target.example.numel(), width])
