"""Grow a region around each matmul, and run the two as one kernel."""
