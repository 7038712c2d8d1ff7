"""Recover what a dense attention mask means from the graph that builds it, and tell the kernel instead."""

from .patterns import ALL_TRUE, CAUSAL, Window
from .rewrite import MaskChange, MaskDecision, decide_masks, recover_masks

__all__ = ["ALL_TRUE", "CAUSAL", "MaskChange", "MaskDecision", "Window", "decide_masks", "recover_masks"]
