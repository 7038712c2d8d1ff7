"""The example GEMM against cuBLAS."""

import importlib
from pathlib import Path

import torch
from compiling import random


def test_example_gemm(contest, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    gemm = importlib.import_module("gemm").gemm
    a, b = random(4096, 4096), random(4096, 4096, scale=4096**-0.5)
    torch.testing.assert_close(gemm(a, b), a @ b, atol=1e-3, rtol=1.6e-2)
    contest(lambda: gemm(a, b), {"cublas": lambda: a @ b}, 0.95)
