"""Timing on a GPU: it reads device time, and disturbs nothing else in the process."""

import os
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.nn.functional as F
from support import judge
from support.kernels import random
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_bufops
from torch_bufops.kernels.attention.problem import Problem
from torch_bufops.kernels.attention.template import AttentionTemplate
from torch_bufops.ops.attention import standard_variant
from torch_bufops.ops.attention_fused import forward_operands
from torch_bufops.runtime import cache, timing, tuning

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def cold_tuning_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("BUFOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_entries", {})


def causal(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


def heads(device="cuda", grad=False):
    return [random(4, 8, 1024, 64, device=device, grad=grad) for _ in range(3)]


def test_host_time_is_not_counted():
    vector = torch.ones(1024, device="cuda")
    times = timing.time_on_gpu({"quick": vector.neg_, "slow host": lambda: (time.sleep(0.0005), vector.neg_())})
    assert 0 < times["quick"] < 250 and 0 < times["slow host"] < 250


def test_cold_operands_rotate_out_of_the_cache():
    warm, weight = random(64, 1024, device="cuda"), random(4096, 1025, device="cuda")[:, 1:]
    sets = timing.rotation([warm, weight], cold=[1])
    assert (
        len({each.data_ptr() for _, each in sets}) * weight.nbytes > torch.cuda.get_device_properties(0).L2_cache_size
    )
    for same, copy in sets:
        assert same is warm and torch.equal(copy, weight)
        assert (copy.stride(), copy.data_ptr() % 16) == (weight.stride(), 2)


def test_another_thread_draws_random_numbers_while_attention_is_timed():
    stop, errors = threading.Event(), []

    def draw():
        with torch.cuda.stream(torch.cuda.Stream()):
            while not stop.wait(0.0002):
                try:
                    torch.rand(1024, device="cuda")
                except RuntimeError as error:
                    errors.append(error)

    thread = threading.Thread(target=draw)
    thread.start()
    try:
        torch_bufops.explain(causal, *heads(grad=True))
    finally:
        stop.set()
        thread.join()
    assert not errors and any(isinstance(entry, list) and len(entry) == 2 for entry in cache._entries.values())


def sdpa_microseconds():
    variant = standard_variant(torch.bfloat16, 0.125, None, (None, 0), None)[0]
    problem = Problem.of(variant, forward_operands(*heads(), (), (), heads_inner=False))
    return tuning.time_against_baseline(AttentionTemplate(problem, tuning.Policy(), against_sdpa=True))[1]


def test_attention_is_timed_without_the_caching_allocator():
    program = f"import sys; sys.path[:0] = {sys.path}; import {__name__} as tests; assert tests.sdpa_microseconds() > 0"
    settings = {**os.environ, "PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    subprocess.run([sys.executable, "-c", program], env=settings, check=True, timeout=300)


def test_the_baseline_follows_sdpa_kernel():
    fused_backend = sdpa_microseconds()
    with sdpa_kernel(SDPBackend.MATH):
        assert sdpa_microseconds() > 3 * fused_backend


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_tuning_runs_on_the_tensors_gpu(monkeypatch):
    devices, time_on_gpu = [], timing.time_on_gpu
    monkeypatch.setattr(
        timing, "time_on_gpu", lambda calls: devices.append(torch.cuda.current_device()) or time_on_gpu(calls)
    )
    judge.check("bufops", causal, heads("cuda:1"))
    assert set(devices) == {1} and torch.cuda.current_device() == 0
