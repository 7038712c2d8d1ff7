"""Rewrites around grouped matmuls, so that `fuse_epilogues` can take in the rest of a mixture of experts."""
