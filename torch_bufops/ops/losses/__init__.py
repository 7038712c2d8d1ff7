"""Any loss that is a program over the rows of some linear heads' logits, without all those logits at once.

`programs.py`, `screening.py` and `factored.py` derive from the loss the steps for a chunk of tokens. `chunks.py` takes
those steps, and `steps.py` runs each. `token_losses.py` is all that as an operator, and `row_results.py` and
`returned.py` tie it to autograd.
"""
