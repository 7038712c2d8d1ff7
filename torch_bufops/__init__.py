"""Matmul epilogues as warp-specialized kernels, behind `torch.compile(model, backend="bufops")`."""
