"""Kernels for token generation, which memory bounds: attention for a few queries, and matmuls for a few rows."""
