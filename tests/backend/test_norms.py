"""Residual, dropout and norms between matmuls."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import judge, kernels
from support.graphs import outline, rewrites_only, rewritten, specs_of
from support.kernels import check_fused, kernels_run

WIDTH = 320  # more than a tile holds


@pytest.fixture
def random(device):
    return partial(kernels.random, device=device)


def written_out(x, gain):
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def builtin(x, gain):
    return F.rms_norm(x, gain.shape, gain, 1e-6)


def layer_norm(x, gain):
    return F.layer_norm(x, gain.shape, gain)


def block(norm, x, stream, down, gain, gate, up, bias):
    stream = stream + F.linear(x, down)
    normed = norm(stream, gain)
    return stream, F.silu(F.linear(normed, gate, bias)) * F.linear(normed, up)


def arguments(random, grad=False, **options):
    """As in a trained model, the stream has a large mean and outlier channels, which the gain plays down."""
    stream, gain = random(2, 35, WIDTH, **options) + 20, random(WIDTH, **options)
    stream[..., ::97] *= 300
    gain[::97] /= 100
    down, gate, up = (random(*shape, scale=0.2, grad=grad, **options) for shape in ((WIDTH, 32), *[(72, WIDTH)] * 2))
    return random(2, 35, 32, grad=grad, **options), stream, down, gain.requires_grad_(grad), gate, up, up[:, 0].detach()


def test_rms_norm_runs_in_two_epilogues(random):
    args = arguments(random)
    args[1][0, 0], args[1][0, 1, 5], args[1][0, 2, 5], args[0][0, 0] = 0, torch.inf, torch.nan, 0
    assert len(check_fused(lambda *args: block(written_out, *args), args)) == 2


@pytest.mark.parametrize("norm", [written_out, builtin])
def test_only_the_sums_are_left_to_inductor(norm, monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    with rewrites_only() as graphs:
        judge.check("bufops", lambda *args: block(norm, *args), arguments(kernels.random))
    left = [node for node in graphs[0].graph.nodes if torch.Tag.pointwise in getattr(node.target, "tags", ())]
    assert "out f32[gm]" in specs_of(graphs[0]) and "mean" not in outline(graphs[0])
    assert all(node.meta["val"].numel() == 70 for node in left)


@pytest.mark.parametrize(
    ("fn", "options", "skip"),
    [
        (partial(block, builtin), {"dtype": torch.float16}, []),
        (partial(block, builtin), {"grad": True}, []),
        (partial(block, builtin), {}, ["move_norm_scales"]),
        (partial(block, lambda x, gain: builtin(x, gain) + gain), {}, []),
        (partial(block, lambda x, gain: builtin(x, gain) ** 2), {}, []),
    ],
    ids=["float16", "training", "skipped", "shifted", "squared"],
)
def test_the_scale_stays(fn, options, skip):
    _, (forward, *_) = rewritten(
        lambda *args: fn(*args), *arguments(kernels.random, **options), **{"bufops.skip": skip}
    )
    assert "_fused_gemm" in outline(forward)
    assert "f32[m]" not in specs_of(forward) and "mean" in outline(forward).split()


@pytest.mark.parametrize("norm", [builtin, pytest.param(layer_norm, marks=pytest.mark.slow)])
def test_training_through_a_norm(random, norm):
    assert check_fused(lambda *args: block(norm, *args), arguments(random, grad=True))


def test_dropout_keeps_inductors_mask(random):
    def dropped(x, w, stream):
        return stream + F.dropout(F.linear(x, w).abs() + 1, 0.3)

    args, results = (random(70, 32), random(48, 32), random(70, 48) * 0), []
    for backend in ("inductor", "bufops"):
        compiled = judge.compile_fresh(dropped, backend)
        torch.manual_seed(1)
        with kernels_run(args[0].device) as names:
            results.append(compiled(*args))
    assert len(names) == 1 and "dropout" in names[0]
    assert torch.equal(results[0] == 0, results[1] == 0) and (results[0] == 0).any()
    torch.testing.assert_close(*results, rtol=2**-6, atol=0)
