"""Leave a decoding step few launches, and let them overlap."""

from .counters import join_counters
from .masks import store_decoding_masks
from .outer_products import multiply_outer_products
from .rewrite import fold_around_few_rows

__all__ = ["fold_around_few_rows", "join_counters", "multiply_outer_products", "store_decoding_masks"]
