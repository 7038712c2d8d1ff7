"""What the backend does by rule, against the other way that it could have gone."""

import pytest
import torch.nn.functional as F
from compiling import ours, random, weight, with_backward

TOKENS = 16384


def rms_block(x, stream, out, gain, gate, up, down):
    stream = stream + F.linear(x, out)
    normed = F.rms_norm(stream, gain.shape, gain, 1e-5)
    return stream + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


def layer_block(x, stream, out, gain, gate, up, down):
    stream = stream + F.linear(x, out)
    return stream + F.linear(F.gelu(F.linear(F.layer_norm(stream, gain.shape, gain), up)), down)


def block_arguments(width, inner):
    weights = weight(inner, width), weight(inner, width), weight(width, inner)
    return random(TOKENS, width), random(TOKENS, width), weight(width, width), random(width), *weights


@pytest.mark.parametrize("width", [1024, 2048])
def test_moving_a_norms_scale(contest, width):
    args = block_arguments(width, 3 * width)
    contest(ours(rms_block, *args), {"left": ours(rms_block, *args, skip=["move_norm_scales"])}, 1, repeats=1)


@pytest.mark.parametrize(("fn", "width"), [(rms_block, 1024), (layer_block, 768)])
def test_leaving_a_norms_statistics_in_training(contest, fn, width):
    args = [each.requires_grad_() for each in block_arguments(width, 3072)]
    args[4].requires_grad_(fn is rms_block)
    left, gathered = (with_backward(ours(fn, *args, force=on)) for on in (False, True))
    contest(left, {"gathered": gathered}, 1, repeats=1)
