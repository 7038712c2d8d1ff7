"""Rewrite a linear layer and its cross-entropy, whether only the loss is used or the logits too."""

from .returned_logits import detach_returned_logits
from .rewrite import fuse_losses
from .sites import account_for_losses

__all__ = ["account_for_losses", "detach_returned_logits", "fuse_losses"]
