"""Attention.

Device code: `forward.py`, `backward.py`, and `summary.py` for the block summary of a mask.
Host code: `template.py` offers plans to the tuner, and `call.py` is what callers use.
"""
