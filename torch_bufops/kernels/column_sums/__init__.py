"""A row program with sums down its columns, in one pass. A norm's backward, with its parameters' gradients, is one.

`source.py` writes the kernel from the parts in `strips.py`, and `template.py` runs it.
"""
