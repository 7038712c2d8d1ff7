"""Grouped GEMMs, whose rows or whose K are cut into groups at offsets that stay on the device.

Device code: `kernel.py` gives the GEMM's pipeline a scheduler, a loader and a store of their own, and `tables.py`
turns the offsets into what the scheduler reads. Host code: `template.py` offers plans to the tuner.
"""
