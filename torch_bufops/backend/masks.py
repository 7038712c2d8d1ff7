"""The mask rewrite on its own, for use in front of another backend."""

from .passes.masks import ALL_TRUE, CAUSAL, MaskChange, MaskDecision, Window, recover_masks

__all__ = ["ALL_TRUE", "CAUSAL", "MaskChange", "MaskDecision", "Window", "recover_masks"]
