"""Matmuls with fused epilogues.

Device code: `dense.py` composes a scheduler, a loader, a main loop and a store, and `pipeline.py` gives them warps.
Host code: `template.py` and `horizontal.py` offer plans to the tuner, and `call.py` is what callers hold.
"""
