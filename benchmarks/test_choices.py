"""What the backend does by rule, against the other way that it could have gone."""

import pytest
import torch.nn.functional as F
from compiling import ours, random, weight

TOKENS = 16384


def rms_block(x, stream, out, gain, gate, up, down):
    stream = stream + F.linear(x, out)
    normed = F.rms_norm(stream, gain.shape, gain, 1e-5)
    return stream + F.linear(F.silu(F.linear(normed, gate)) * F.linear(normed, up), down)


def block_arguments(width, inner):
    weights = weight(inner, width), weight(inner, width), weight(width, inner)
    return random(TOKENS, width), random(TOKENS, width), weight(width, width), random(width), *weights


@pytest.mark.parametrize("width", [1024, 2048])
def test_moving_a_norms_scale(contest, width):
    args = block_arguments(width, 3 * width)
    contest(ours(rms_block, *args), {"left": ours(rms_block, *args, skip=["move_norm_scales"])}, 1, repeats=1)
