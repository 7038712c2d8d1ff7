"""Importing us, or compiling our kernels, changes nothing for anyone else's Triton kernels."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas

import torch_bufops.language as bl
from torch_bufops.toolchain import isolated
from torch_bufops.toolchain.checked_cache import CacheUse
from torch_bufops.toolchain.compiler import compile_kernel
from torch_bufops.toolchain.frontend import builtin

SNAPSHOTS = """
import importlib, os, sys, torch, torch._inductor.compile_fx, triton
for name in ("compiler.code_generator", "backends.nvidia.compiler", "experimental.gluon.nvidia.hopper"):
    importlib.import_module(f"triton.{name}")
modules = [module for name, module in sys.modules.items() if name.split(".")[0] == "triton"]
classes = [each for module in modules for each in vars(module).values() if isinstance(each, type)]
groups = [each for each in vars(triton.knobs).values() if isinstance(each, triton.knobs.base_knobs)]
owners = [*modules, *groups, *(each for each in classes if each.__module__.startswith("triton"))]
before = [dict(vars(owner)) for owner in owners]
environment = {name: value for name, value in os.environ.items() if "TRITON" in name}

import torch_bufops.backend
os.environ["BUFOPS_SIMULATE"] = "1"
torch.ops.bufops.gemm(torch.ones(8, 8).bfloat16(), torch.ones(8, 8).bfloat16())

changed = [(owner, name) for owner, old in zip(owners, before) for name in old if vars(owner)[name] is not old[name]]
assert not changed, changed
assert [dict(vars(group)) for group in groups] == before[len(modules) : len(modules) + len(groups)]
assert environment == {name: value for name, value in os.environ.items() if "TRITON" in name}
"""


def test_no_name_of_tritons_is_replaced(tmp_path):
    subprocess.run([sys.executable, "-c", SNAPSHOTS], env=os.environ | {"TRITON_CACHE_DIR": str(tmp_path)}, check=True)
    assert any(tmp_path.glob("*/bufops_gemm.cubin"))


@triton.jit
def theirs(pointer):
    tl.store(pointer, tl.load(pointer) + 1)


def compile_theirs(folder):
    with mock.patch.dict(os.environ, TRITON_CACHE_DIR=str(folder)):
        source = triton.compiler.ASTSource(theirs, {"pointer": "*fp32"})
        compiled = triton.compile(source, target=GPUTarget("cuda", 90, 32))
    return compiled.hash, compiled.asm["ptx"], get_ptxas(90), sorted(path.name for path in folder.glob("*/*"))


midway = mock.Mock()


@builtin
def pause():
    midway()


@bl.jit
def ours(pointer):
    pause()
    bl.store(pointer, 1.0)


@pytest.mark.parametrize("ptxas", ["", str(isolated._TORCHS_PTXAS)], ids=["tritons", "torchs"])
def test_another_thread_compiles_as_ever_while_we_compile(monkeypatch, tmp_path, capsys, ptxas):
    monkeypatch.delenv("TRITON_DISABLE_LINE_INFO", raising=False)
    monkeypatch.setenv("TRITON_PTXAS_PATH", ptxas or get_ptxas(90).path)
    alone, meanwhile = compile_theirs(tmp_path / "alone"), []
    with ThreadPoolExecutor(1) as pool:
        midway.side_effect = lambda: meanwhile.append(pool.submit(compile_theirs, tmp_path / "meanwhile").result())
        binary, _ = compile_kernel(ours, torch.ones(1), cache=CacheUse(tmp_path / "ours"))
    assert meanwhile == [alone] and ".loc" in alone[1] and not capsys.readouterr().out
    assert ".loc" not in binary.text("ptx") and "/triton/" in isolated.assembler(90).path


def test_source_lines_on_request(monkeypatch, tmp_path):
    midway.side_effect = None
    compile_kernel(ours, torch.ones(1), cache=CacheUse(tmp_path))
    monkeypatch.setenv("TRITON_DISABLE_LINE_INFO", "0")
    assert ".loc" in compile_kernel(ours, torch.ones(1), cache=CacheUse(tmp_path))[0].text("ptx")


def test_threads_that_want_one_kernel_compile_it_once(tmp_path):
    midway.reset_mock(side_effect=True)
    with ThreadPoolExecutor(4) as pool:
        cubins = set(
            pool.map(lambda _: compile_kernel(ours, torch.ones(1), cache=CacheUse(tmp_path))[0].cubin, range(4))
        )
    assert len(cubins) == midway.call_count == 1


def test_a_tool_that_wraps_tritons_compile_sees_our_kernels(tmp_path):
    midway.side_effect = None
    with mock.patch.object(triton, "compile", wraps=triton.compile) as wrapper:
        binary, _ = compile_kernel(ours, torch.ones(1), cache=CacheUse(tmp_path))
    assert wrapper.call_count == 1 and binary.cubin and not binary.spills
