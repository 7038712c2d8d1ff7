"""Matmuls in which each row has a weight of its own, `table[index[row]]`, as a mixture of experts decodes."""
