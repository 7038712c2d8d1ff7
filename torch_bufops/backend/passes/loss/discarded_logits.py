"""Under `bufops.discard_logits`, a training graph returns a placeholder for the logits beside its loss."""

import contextlib

from ....epilogue.builder import Unsupported
from ....toolchain.placeholder import Placeholder
from ...dynamo import Editor, Value
from ...dynamo.steps import steps_behind
from ...options import Options
from .regions import LIKELIHOODS, Loss, losses_in


class DiscardedLogits(Placeholder):
    complaint = (
        "these logits were never computed, since bufops.discard_logits (or BUFOPS_DISCARD_LOGITS) is set and the step "
        "trains; turn the option off to read them, or call the model under torch.no_grad()"
    )


def discard_logits(editor: Editor, options: Options) -> None:
    for loss in losses_in(editor, options) if options.discard_logits else ():
        # A router's scores may have a loss of their own, but the model goes on to use them.
        is_head = not loss.obstacle or any(step.name in LIKELIHOODS for step in loss.reductions)
        for value in loss.returned if is_head else ():
            if value.requires_grad and _are_logits(loss, value) and editor.steps[-1] in value.users:
                with contextlib.suppress(Unsupported):
                    editor.discard(value, DiscardedLogits)


def _are_logits(loss: Loss, value: Value) -> bool:
    """Unlike probabilities, or the logits of a few tokens, which the caller has asked for."""
    steps = steps_behind([value], lambda each: each in loss.class_axes)
    return value.shape[:-1] == loss.layers[0].result.shape[:-1] and all(step.name != "_softmax" for step in steps)
