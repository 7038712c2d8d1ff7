"""Leave a decoding step few launches, and let them overlap."""

from .masks import store_decoding_masks
from .rewrite import fold_around_few_rows

__all__ = ["fold_around_few_rows", "store_decoding_masks"]
