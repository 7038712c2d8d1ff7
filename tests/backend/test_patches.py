"""Convolutions whose windows tile the image."""

import pytest
import torch
import torch.nn.functional as F
from support import judge
from support.graphs import outline, rewrites_only, rewritten
from support.kernels import check_fused, random


def embed(images, weight, bias):
    convolve = {3: F.conv1d, 4: F.conv2d, 5: F.conv3d}[weight.dim()]
    return convolve(images, weight, bias, stride=weight.shape[2:])


def test_patch_embedding(device):
    def tokens(images, weight, bias, positions):
        return embed(images, weight, bias).flatten(2).transpose(1, 2) + positions

    shapes = (2, 3, 16, 24), (48, 3, 4, 4), (48,), (24, 48)
    assert check_fused(tokens, [random(*shape, device=device) for shape in shapes])


@pytest.mark.parametrize(
    ("images", "window", "layout"),
    [
        ((2, 3, 14, 21), (7, 7), torch.contiguous_format),
        ((2, 3, 8, 12), (4, 2), torch.channels_last),
        ((1, 3, 4, 6, 6), (2, 3, 3), torch.contiguous_format),
    ],
)
def test_results_and_gradients_keep_eagers_layout(images, window, layout, monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    args = random(*images).contiguous(memory_format=layout), random(16, 3, *window), random(16)
    with rewrites_only() as graphs:
        judge.check("bufops", embed, [each.requires_grad_() for each in args])
    assert all("convolution" not in outline(graph) and "_fused_gemm" in outline(graph) for graph in graphs)


@pytest.mark.parametrize(
    "settings", [{"stride": 2}, {"stride": 4, "padding": 2}, {"stride": 4, "dilation": 2}, {"stride": (4, 2)}]
)
def test_other_convolutions_stay(settings):
    _, (graph,) = rewritten(lambda x, w: F.conv2d(x, w, **settings), random(2, 3, 16, 16), random(8, 3, 4, 4))
    assert outline(graph) == "convolution"
