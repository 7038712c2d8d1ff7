"""Under `bufops.discard_logits`, a training graph returns a placeholder for the logits beside its loss."""

import contextlib

from ....epilogue.builder import Unsupported
from ....toolchain.placeholder import Placeholder
from ...dynamo import Editor
from ...options import Options
from .regions import losses_in


class DiscardedLogits(Placeholder):
    complaint = (
        "these logits were never computed, since bufops.discard_logits (or BUFOPS_DISCARD_LOGITS) is set and the step "
        "trains; turn the option off to read them, or call the model under torch.no_grad()"
    )


def discard_logits(editor: Editor, options: Options) -> None:
    for loss in losses_in(editor, options) if options.discard_logits else ():
        tokens = loss.layers[0].result.shape[:-1]
        for value in loss.returned:
            if value.requires_grad and value.shape[:-1] == tokens and editor.steps[-1] in value.users:
                with contextlib.suppress(Unsupported):
                    editor.discard(value, DiscardedLogits)
