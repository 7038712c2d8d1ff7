"""Replace a linear layer and its cross-entropy by `bufops::linear_cross_entropy`, where only the loss is used."""

from .rewrite import fuse_losses
from .sites import account_for_losses

__all__ = ["account_for_losses", "fuse_losses"]
