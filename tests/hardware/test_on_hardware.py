"""What only a GPU can show: stray accesses, and hangs or changed bits while another stream takes multiprocessors."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
from families import families
from support.kernels import kernels_run

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent


@pytest.mark.parametrize("name", families("cpu"))
def test_launches_beside_a_competing_stream_change_no_bit(device, name, request):
    if "attention" in name:  # whose backward may otherwise add in any order
        request.getfixturevalue("deterministic")
    call = families(device)[name]
    call()
    with kernels_run(device) as names:
        expected = call()
    assert names
    differs = torch.zeros((), dtype=torch.bool, device=device)
    rival = torch.ones(2048, 2048, device=device)
    stream = torch.Stream(device)
    for turn in range(-(-10_000 // len(names)) if device == "cuda" else 1):
        with stream:
            rival[: 2048 >> turn % 5] @ rival
        for got, wanted in zip(call(), expected, strict=True):
            differs |= (got != wanted).any()
    assert not differs


def run_families(*tool, **settings):
    settings["PYTHONPATH"] = os.pathsep.join([str(HERE.parent), *sys.path])
    command = [*tool, sys.executable, HERE / "families.py"]
    done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout.count(" True\n") == len(families("cpu")), done.stdout + done.stderr
    return done.stdout


@pytest.mark.gpu
def test_memcheck_finds_nothing():
    # Without PyTorch's allocator each tensor is an allocation of its own, whose ends the sanitizer knows.
    tool = "compute-sanitizer", "--kernel-name", "kns=bufops_", "--error-exitcode", "1"
    assert "ERROR SUMMARY: 0 errors" in run_families(*tool, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


@pytest.mark.gpu
@pytest.mark.skipif(triton.__version__.startswith("3.6"), reason="its consan takes ptxas over 19 GB for one kernel")
def test_consan_finds_nothing():
    assert "Assertion" not in run_families(TRITON_INSTRUMENTATION_MODE="consan")
