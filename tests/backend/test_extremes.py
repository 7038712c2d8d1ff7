"""Backward finds a maximum again by equality, which must hold however the two passes round."""

import pytest
import torch
import torch.nn.functional as F
from support import judge
from support.kernels import kernels_run, random
from torch.utils.checkpoint import checkpoint

slow = pytest.mark.slow


def scattered(y):
    groups = (torch.arange(len(y), device=y.device) % 3)[:, None].expand_as(y)
    return y.new_zeros(3, y.shape[1]).scatter_reduce(0, groups, F.gelu(y), "amax", include_self=False)


def winner_only(y):
    y = y.float().tanh()
    return torch.where(y >= y.amax(-1, keepdim=True), y, 0).sum(-1)


TAILS = {
    "scaled": lambda y: (y * 0.3).amax(-1),
    "activation, by columns": lambda y: F.gelu(y).amin(0),
    "float32": lambda y: y.float().tanh().amax(-1),
    "whole tensor": lambda y: F.silu(y).max(),
    "infinity norm": lambda y: torch.linalg.vector_norm(y * 0.3, torch.inf, -1),
    "scattered": scattered,
    "the user's comparison": winner_only,
    "median": lambda y: (y * 0.3).median(),
    "heads": lambda y: y.float().square().unflatten(-1, (2, -1)).amax(-1),
    "both ends": lambda y: (y.sigmoid().amax(-1) - y.sigmoid().amin(-1)) * 0.5,
}
QUICK = list(TAILS)[:6]


def assert_eagers_gradient(layer, device, dtype=torch.bfloat16, columns=40):
    """Near ties may fall either way, so most rows must be eager's, and the total, which is nearly the same for any."""
    shapes = ((24, 32), 1), ((columns, 32), 0.1), ((columns,), 0.3)
    args = [random(*shape, scale=scale, device=device, dtype=dtype, grad=True) for shape, scale in shapes]
    with kernels_run(device) as names:
        got = judge.execute(judge.compile_fresh(layer, "bufops"), args).results
    eager = judge.execute(layer, args).results
    assert all(each.isfinite().all() for each in got.values())
    ours, theirs = (each["grad of argument 2"].double() for each in (got, eager))
    assert abs(ours.sum() - theirs.sum()) <= 0.05 * theirs.abs().sum()
    ours, theirs = (each["grad of argument 0"].double() for each in (got, eager))
    assert ((ours - theirs).norm(dim=1) <= 0.05 * theirs.norm(dim=1)).float().mean() >= 0.75
    return names


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (name not in QUICK)) for name in TAILS])
def test_the_gradient_is_eagers(device, name):
    names = assert_eagers_gradient(lambda x, w, bias: TAILS[name](F.linear(x, w, bias)), device)
    assert any(each.startswith("bufops_addmm") for each in names)


def test_a_wide_row_under_a_checkpoint(device):
    def layer(x, w, bias):
        return checkpoint(lambda x: TAILS["float32"](F.linear(x, w, bias)), x, use_reentrant=False)

    assert any("amax" in each for each in assert_eagers_gradient(layer, device, columns=328))


def test_without_our_kernels_too():
    """Inductor alone gives NaN here."""
    assert not assert_eagers_gradient(lambda x, w, bias: F.gelu(F.linear(x, w, bias)).amax(-1), "cpu")
