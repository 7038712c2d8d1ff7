"""Attention.

Device code starts at `forward.py` and `backward.py`, `summary.py` and `gaps.py` for the block summary of a mask, and
`lists.py` for block lists.
Host code: `template.py` offers plans to the tuner, and `call.py` is what callers use.
"""
