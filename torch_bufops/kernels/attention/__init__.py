"""Attention kernels: forward, backward, and the block summary of a mask."""
