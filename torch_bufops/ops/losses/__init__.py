"""Any loss that is a program over the rows of some linear heads' logits, without all those logits at once.

`programs.py` derives the steps of a chunk of tokens from the loss, `chunks.py` takes them, and `steps.py` runs each.
`token_losses.py` is that as an operator, and `row_results.py` and `returned.py` tie it to autograd.
"""
