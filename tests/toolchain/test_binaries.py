"""What we know of a compiled kernel is true of the cubin that is launched."""

import re
import subprocess
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from triton.language.extra import libdevice

from torch_bufops.__main__ import _driver, _report
from torch_bufops.runtime import launch
from torch_bufops.toolchain import driver
from torch_bufops.toolchain.compiler import compile_kernel


@triton.jit
def normalize(pointer, SIZE: tl.constexpr, SINE: tl.constexpr):
    values = tl.load(pointer + tl.arange(0, SIZE))
    if SINE:
        values = libdevice.sin(values)
    tl.store(pointer + tl.arange(0, SIZE), values / tl.sum(values))


def machine_code(binary, folder):
    (folder / "kernel.cubin").write_bytes(binary.cubin)
    return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, folder / "kernel.cubin"], text=True)


@pytest.mark.parametrize("registers", [32, 128])
def test_spilled_bytes_are_the_cubins_stores_to_its_stack(tmp_path, registers):
    binary, _ = compile_kernel(normalize, torch.ones(1), 8192, False, maxnreg=registers)
    bits = re.findall(r"\bSTL(?:\.(\d+))?", machine_code(binary, tmp_path))
    assert binary.spilled_bytes == sum(int(each or 32) // 8 for each in bits)
    assert binary.spills == (registers == 32)


def test_a_library_functions_array_is_no_spill():
    binary, _ = compile_kernel(normalize, torch.ones(1), 128, True)
    assert "st.local" in binary.text("ptx") and not binary.spills


@pytest.mark.parametrize(
    ("version", "message"), [((11, 8), "too old.*CUDA 11.8.*Install a driver"), ((99, 0), "image")]
)
def test_a_kernel_that_does_not_load_names_an_old_driver(monkeypatch, version, message):
    binary, _ = compile_kernel(normalize, torch.ones(1), 128, True)
    refusal = RuntimeError("device kernel image is invalid")
    monkeypatch.setattr(launch, "operators", mock.Mock(**{"_load_kernel.side_effect": refusal}))
    monkeypatch.setattr(driver, "driver_cuda_version", lambda: version)
    with pytest.raises(RuntimeError, match=message):
        launch._load(binary, 0)


@pytest.mark.parametrize(("version", "is_healthy"), [((11, 8), False), ((99, 0), True)])
def test_the_doctor_names_an_old_driver(monkeypatch, capsys, version, is_healthy):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.version, "cuda", "12.6")
    monkeypatch.setattr(driver, "driver_cuda_version", lambda: version)
    assert _report("Driver", _driver) == is_healthy
    printed = capsys.readouterr().out
    assert f"supports CUDA {version[0]}.{version[1]}" in printed and ("too old" in printed) != is_healthy


@pytest.mark.gpu
def test_the_driver_at_hand_is_new_enough():
    assert driver.driver_cuda_version()[0] >= 12 and "supports CUDA" in driver.check_driver()
