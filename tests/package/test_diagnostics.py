"""Finding out why: the doctor, the logs and the trace."""

import os
import re
import subprocess
import sys

import pytest
import torch
from support.kernels import kernels_run

from torch_bufops.__main__ import doctor
from torch_bufops.kernels.hopper import is_hopper
from torch_bufops.runtime import native

PROGRAM = """
import sys, torch
x, w, bias = (torch.randn(shape).to(sys.argv[1], torch.bfloat16) for shape in ((40, 32), (48, 32), (48,)))
torch.compile(lambda: torch.nn.functional.linear(x, w, bias).relu(), backend="bufops")()
"""


def python(*arguments, **environment):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_doctor_on_a_healthy_install(monkeypatch, capsys):
    device = "cuda" if torch.cuda.is_available() and is_hopper(torch.device("cuda", 0)) else "cpu"
    monkeypatch.setattr(os, "environ", dict(os.environ))  # the doctor sets a switch
    with kernels_run(device) as names:
        assert doctor()
    printed = capsys.readouterr().out
    assert "bufops_gemm" in names and "FAILED" not in printed
    assert f"loaded {native.library_path()}" in printed and f"torch {torch.__version__.split('+')[0]}" in printed


@pytest.mark.slow
def test_doctor_from_the_command_line():
    done = python("-m", "torch_bufops", "doctor")
    assert done.returncode == 0 and "a small matmul is right" in done.stdout, done.stdout


def test_doctor_when_the_build_fails(tmp_path):
    done = python("-m", "torch_bufops", "doctor", CXX="no-such-compiler", BUFOPS_CACHE_DIR=str(tmp_path))
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert re.search(r"^Versions .*triton", done.stdout) and f"{tmp_path}, writable" in done.stdout
    assert re.search(r"^Library +FAILED.*Install g\+\+", done.stdout, re.MULTILINE)


@pytest.mark.slow
def test_logs_and_trace_show_decisions_and_kernels(device, tmp_path):
    uncached = {"TORCHINDUCTOR_FX_GRAPH_CACHE": "0", "TORCHINDUCTOR_AUTOGRAD_CACHE": "0"}
    done = python("-c", PROGRAM, device, TORCH_LOGS="+torch_bufops", TORCH_TRACE=str(tmp_path), **uncached)
    assert done.returncode == 0, done.stderr
    decision = r"Site\(.*shape=\(40, 48, 32\), fused=True.*kernel='bufops_addmm_relu'"
    assert re.search(decision, done.stderr) and "def bufops_addmm_relu(" in done.stderr
    (trace,) = tmp_path.glob("*.log")
    assert "\tdef bufops_addmm_relu(" in trace.read_text()
    assert re.search(r'"artifact": \{"name": "bufops_sites".*\n\t' + decision, trace.read_text())
