"""Rewrite linear heads and the loss on their logits, whether only the loss is used or the logits too."""

from .discarded_logits import discard_logits
from .returned_logits import detach_returned_logits
from .rewrite import fuse_losses
from .sites import account_for_losses

__all__ = ["account_for_losses", "detach_returned_logits", "discard_logits", "fuse_losses"]
