"""The parts that the GEMM template takes for FP8 operands, and the kernels that quantize them.

Fast accumulation runs the GEMM's own main loop. Full accumulation and block scales run that of `mainloop.py`.
"""
