"""Run work on whole rows in one pass: a norm's backward with its sums, or a cast to FP8 with its norm and scales."""

from .column_sums import fuse_column_sums
from .row_casts import fuse_row_casts

__all__ = ["fuse_column_sums", "fuse_row_casts"]
