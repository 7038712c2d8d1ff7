"""Find each matmul's region in a functional ATen graph, and write it down as a spec."""
