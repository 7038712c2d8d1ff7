"""The GEMM main loop and its helpers, written in the buffer language."""
