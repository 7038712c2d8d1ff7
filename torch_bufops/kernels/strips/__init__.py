"""A row program in one pass, with whole rows in registers, and perhaps sums down its columns.

A norm's backward with its parameters' gradients is one. So is a norm that is quantized row by row. `source.py` writes
the kernel from `parts.py`, and `template.py` runs it.
"""
