"""Leave a decoding step few launches, and let them overlap."""

from .counters import join_counters
from .masks import store_decoding_masks
from .rewrite import fold_around_few_rows

__all__ = ["fold_around_few_rows", "join_counters", "store_decoding_masks"]
