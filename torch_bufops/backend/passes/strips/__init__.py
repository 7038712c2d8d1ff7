"""Run work on whole rows in one pass: a norm with what is around it, its backward with its sums, or a cast to FP8."""

from .column_sums import fuse_column_sums
from .norms import fuse_norms
from .row_casts import fuse_row_casts

__all__ = ["fuse_column_sums", "fuse_norms", "fuse_row_casts"]
