"""The simulator's own speed. This needs no GPU."""

import torch
from support import judge
from support.kernels import kernels_run, random


def test_fused_gemm_512(benchmark, monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    args = random(512, 512), random(512, 512, scale=512**-0.5), random(512)
    with kernels_run("cpu") as names:
        torch.ops.bufops.gemm(*args, activation="gelu")  # compiles
    result = benchmark.pedantic(torch.ops.bufops.gemm, args, {"activation": "gelu"}, rounds=5)
    judge.verdict("gemm", result, lambda a, b, bias: torch.nn.functional.gelu(torch.addmm(bias, a, b)), args)
    assert names == ["bufops_gemm_bias_gelu"]
    assert benchmark.disabled or benchmark.stats["median"] < 2
