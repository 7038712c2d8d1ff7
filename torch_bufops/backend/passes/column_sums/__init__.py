"""Run a norm's backward with the sums for its weight, its bias and the next layer's bias as one kernel."""

from .rewrite import fuse_column_sums

__all__ = ["fuse_column_sums"]
