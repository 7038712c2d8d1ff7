"""Few rows by weights of 8 bits, which the kernel reads as they are stored."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import graphs
from support.fp8 import E4M3, E5M2, operand, scales
from support.kernels import kernels_run, random
from torch._inductor.utils import run_and_get_code

from torch_bufops.backend.passes.epilogues import few_rows
from torch_bufops.kernels.decode import gemm_plan

BF16, F16 = torch.bfloat16, torch.float16


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(autouse=True)
def small_weights_count(monkeypatch):
    monkeypatch.setattr(few_rows, "SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(gemm_plan, "processors", lambda device: 132 if device.type == "cuda" else 11)
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


def weight(columns, depth, dtype, device):
    stored = (
        torch.randint(-128, 128, (columns, depth), dtype=dtype)
        if dtype == torch.int8
        else operand(columns, depth, dtype)
    )
    return [stored.to(device), (scales(columns, 1) / stored.float().std()).to(device)]


def scaled_first(x, w, scale):
    """As torchao spells FP8 weights."""
    return x @ (w.T.float() * scale.T).to(x.dtype)


def scaled_last(x, w, scale):
    """And int8 ones."""
    return F.linear(x, w.to(x.dtype)) * scale.T.to(x.dtype)


def both_in_fp8(x, w, scale, fast=False):
    if x.dtype == torch.float64:
        return x @ (w.double() * scale).T
    return torch._scaled_mm(x.to(E4M3), w.T, scale.new_ones(len(x), 1), scale.T, out_dtype=BF16, use_fast_accum=fast)


def check(fn, x, *weights, **settings):
    """Returns the launches, and the code around them."""
    torch.compiler.reset()
    with kernels_run(x.device) as names:
        got, code = run_and_get_code(torch.compile(fn, backend="bufops", fullgraph=True, **settings), x, *weights)
    wanted = fn(x.double(), *weights)
    assert torch.dist(got.double(), wanted) < 0.005 * wanted.norm()
    assert names and all(name.endswith("_few_rows") for name in names), names
    return names, code[0]


@pytest.mark.parametrize(
    ("linear", "stored", "dtype", "rows"),
    [
        (scaled_first, E4M3, BF16, 1),
        slow(both_in_fp8, E4M3, BF16, 3),
        slow(scaled_last, torch.int8, BF16, 1),
        slow(scaled_first, torch.int8, BF16, 20),
        slow(scaled_last, torch.int8, F16, 5),
        slow(scaled_last, E5M2, F16, 64),
        slow(both_in_fp8, E4M3, BF16, 40),
    ],
)
def test_weights_are_never_expanded(device, linear, stored, dtype, rows):
    x = random(rows, 1040, device=device).to(E4M3).to(dtype)
    names, code = check(lambda *tensors: linear(*tensors).relu(), x, *weight(208, 1040, stored, device))
    assert len(names) == 1 and "relu" in names[0]
    allocations = [line for line in code.splitlines() if "empty_strided" in line and " = empty" in line]
    assert not any("208" in line and "1040" in line for line in allocations), allocations


@pytest.mark.slow
@pytest.mark.parametrize(("linear", "stored"), [(scaled_first, E4M3), (scaled_last, torch.int8), (both_in_fp8, E4M3)])
@pytest.mark.parametrize("packed", [False, True])
def test_a_gate_is_one_launch(device, linear, stored, packed):
    def gate(x, gain, *weights):
        x = x if linear is both_in_fp8 else F.rms_norm(x, x.shape[1:], gain.to(x.dtype), 1e-5)
        first, second = (
            linear(x, *weights[:2]).chunk(2, 1) if packed else (linear(x, *weights[:2]), linear(x, *weights[2:]))
        )
        return F.silu(first) * second

    x, gain = random(2, 512, device=device).to(E4M3).to(BF16), random(512, device=device)
    names, code = check(gate, x, gain, *weight(256, 512, stored, device), *weight(256, 512, stored, device))
    assert len(names) == 1 and "silu" in names[0] and "(512, 256), (1, 512), torch.bfloat16" not in code


@pytest.mark.slow
def test_rows_that_outgrow_the_kernel(device):
    fn, stored = torch.compile(scaled_first, backend="bufops"), weight(128, 256, E4M3, device)
    for rows in (4, 100):
        torch._dynamo.mark_dynamic(x := random(rows, 256, device=device), 0)
        with kernels_run(device) as names:
            got, wanted = fn(x, *stored), scaled_first(x.double(), *stored)
        assert torch.dist(got.double(), wanted) < 0.005 * wanted.norm() and names[0].endswith("_few_rows") == (
            rows == 4
        )


@pytest.mark.slow
def test_scales_that_change_along_k_stay_on_the_weights(device):
    x, (w, _) = random(2, 128, device=device), weight(128, 128, E4M3, device)
    check(lambda x, w, scale: x @ (w.T.float() * scale).to(x.dtype), x, w, scales(128, 1).to(device))


def test_a_gate_forms_where_inductor_has_padded_the_rows():
    def padded(x, *weights):
        return scaled_first(F.pad(x, (0, 0, 0, 6)), *weights)[:2]

    def gate(x, *weights):
        return F.silu(padded(x, *weights[:2])) * padded(x, *weights[2:])

    tensors = random(2, 128), *weight(128, 128, E4M3, "cpu"), *weight(128, 128, E4M3, "cpu")
    with mock.patch.object(graphs._Interpreter, "run", return_value=[None]):
        report, _ = graphs.rewritten(gate, *tensors)
    assert [site.kernel for site in report.sites] == ["bufops_mm_mul_silu_few_rows"] * 2
