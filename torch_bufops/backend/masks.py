"""The mask rewrite on its own, for use in front of another backend."""

from torch.fx import GraphModule

from .dynamo import Editor
from .passes.masks import ALL_TRUE, CAUSAL, MaskChange, MaskDecision, Window, decide_masks

__all__ = ["ALL_TRUE", "CAUSAL", "MaskChange", "MaskDecision", "Window", "recover_masks"]


def recover_masks(module: GraphModule) -> list[MaskDecision]:
    """Simplify the attention calls in a graph from Dynamo, in place. Returns one record for each call."""
    editor = Editor(module)
    decisions = decide_masks(editor)
    editor.finish()
    return decisions
