"""Residuals and norms between matmuls."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import kernels
from support.graphs import outline, rewritten, specs_of
from support.kernels import check_fused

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


def test_the_matmuls_around_an_rms_norm_fuse(random):
    args = arguments(random)
    args[1][0, 0], args[1][0, 1, 5], args[1][0, 2, 5], args[0][0, 0] = 0, torch.inf, torch.nan, 0
    assert len(check_fused(lambda *args: block(written_out, *args), args)) == 2


def reduced_by_inductor(graph):
    """The most elements that any reduction outside our kernels reads."""
    reductions = [node for node in graph.graph.nodes if node.name.startswith(("mean", "sum", "var_mean"))]
    return max((node.args[0].meta["val"].numel() for node in reductions), default=0)


@pytest.mark.parametrize("norm", [builtin, layer_norm])
def test_a_wide_norm_keeps_its_statistics(norm):
    _, (forward, _) = rewritten(lambda *args: block(norm, *args), *arguments(kernels.random, grad=True))
    assert "mm_add" in specs_of(forward) and reduced_by_inductor(forward) == 70 * WIDTH


@pytest.mark.parametrize("shape", [(200,), (3, 64)], ids=["row", "heads"])
def test_a_narrow_layer_norm_is_finished_in_the_kernel(random, shape):
    def normed(x, w, stream, gain, bias):
        return F.layer_norm((stream + F.linear(x, w)).unflatten(-1, shape), gain.shape, gain, bias)

    width = math.prod(shape)
    args = random(70, 32), random(width, 32), random(70, width) + 200, random(shape[-1]), random(shape[-1])
    args[2][0], args[0][0], args[2][1, 5], args[2][2, 5] = 7, 0, torch.inf, torch.nan
    assert len(check_fused(normed, args)) == 1
    if not args[0].is_cuda:
        assert set(outline(rewritten(normed, *args)[1][0]).split()) <= {
            "_fused_gemm",
            "getitem",
            "permute",
            "reshape",
            "expand",
        }


@pytest.mark.parametrize("norm", [builtin, layer_norm])
def test_training_through_a_norm(random, norm):
    assert check_fused(lambda *args: block(norm, *args), arguments(random, grad=True))


def test_residuals_that_are_added_in_float32(unforced):
    """As in a video transformer. Each reader widens the stream anew, so no float32 copy of it is stored."""

    def modulated_block(x, stream, down, up, scale, gate):
        stream = stream + F.linear(x, down)
        normed = (F.layer_norm(stream.float(), (WIDTH,)) * (1 + scale)).to(x.dtype)
        return (stream.float() + F.linear(normed, up).float() * gate).to(x.dtype)

    shapes = (2, 70, 32), (2, 70, WIDTH), (WIDTH, 32), (WIDTH, WIDTH)
    modulation = (kernels.random(2, 1, WIDTH, dtype=torch.float32) for _ in range(2))
    report, (graph,) = rewritten(modulated_block, *(kernels.random(*shape) for shape in shapes), *modulation)
    assert all("add" in site.operations for site in report.sites)
    assert specs_of(graph).count("out bf16") == specs_of(graph).count("out ") == 2
