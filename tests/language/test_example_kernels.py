import ast
import importlib
from pathlib import Path

import pytest
import torch
from support.kernels import random

import torch_bufops.language as bl
from torch_bufops.toolchain.compiler import compile_kernel

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    return importlib.import_module


def assert_as_accurate_as_eager(ours, fn, *inputs):
    exact = fn(*(each.double() for each in inputs))
    assert ours.shape == exact.shape
    assert (ours - exact).abs().max() <= 2 * (fn(*inputs) - exact).abs().max()


def tall(rows, device):
    """Enough rows that each block takes several tiles."""
    return rows * (67 if device == "cuda" else 1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_pipelined_copy(example, device, dtype):
    x = random(tall(500, device), 200, device=device, dtype=dtype)
    assert torch.equal(example("pipelined_copy").copy(x), x)


@pytest.mark.parametrize(("m", "n", "k"), [(300, 520, 328), (1, 8, 8), (2200, 264, 64)])
def test_gemm(example, device, m, n, k):
    a, b = random(tall(m, device), k, device=device), random(k, n, device=device)
    assert_as_accurate_as_eager(example("gemm").gemm(a, b), torch.mm, a, b)


@pytest.mark.parametrize(("m", "n", "k"), [(700, 136, 200), (3, 256, 64)])
def test_gemm_softmax(example, device, m, n, k):
    a, b = random(tall(m, device), k, device=device), random(k, n, device=device, scale=0.1)
    assert_as_accurate_as_eager(example("gemm_softmax").gemm_softmax(a, b), lambda a, b: (a @ b).softmax(1), a, b)


def test_the_gemm_stores_by_matrix_copy_and_does_not_spill(example):
    descriptors = [bl.descriptor(random(256, 256), block) for block in ((128, 64), (64, 256), (64, 64))]
    binary, _ = compile_kernel(example("gemm").gemm_kernel, *descriptors, maxnreg=168)
    assert str(bl.stmatrix()) in binary.text("ptx")
    assert not binary.spills


KERNEL_EXAMPLES = sorted(path for path in EXAMPLES.glob("*.py") if path.stem not in ("demo", "generate"))


@pytest.mark.parametrize("path", KERNEL_EXAMPLES, ids=lambda path: path.name)
def test_examples_use_only_public_names(path):
    public = {"torch", "torch_bufops.language", "torch_bufops.check", *(each.stem for each in EXAMPLES.glob("*.py"))}
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert {getattr(node, "module", name.name) for name in node.names} <= public
        elif isinstance(node, ast.Attribute):
            assert not node.attr.startswith("_")
