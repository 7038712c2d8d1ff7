"""A program over whole rows as one kernel, with a block for each row.

`source.py` writes the kernel from the parts in `sweeps.py`, `reference.py` defines its result,
and `template.py` runs it.
"""
