"""A router's top-k, and the sort by expert."""

import pytest
import torch
from expert_layers import LAYERS, judged_rewrites, widen_transformers
from support.graphs import outline, rewritten
from support.kernels import kernels_run, random

from torch_bufops.backend.passes.experts import routing
from torch_bufops.kernels.top_k.template import TopKTemplate
from torch_bufops.ops.top_k import top_k
from torch_bufops.runtime.template import Policy
from torch_bufops.runtime.views import View


def assert_as_a_stable_sort(scores, k):
    with kernels_run(scores.device) as names:
        values, indices = top_k(scores, k)
    wanted = scores.cpu().float().sort(dim=-1, descending=True, stable=True)
    torch.testing.assert_close(values.cpu().float(), wanted.values[..., :k], rtol=0, atol=0, equal_nan=True)
    assert torch.equal(indices.cpu(), wanted.indices[..., :k]) and names == ["bufops_top_k"]


@pytest.mark.parametrize(
    ("shape", "k", "dtype"),
    [
        ((70, 128), 8, torch.float32),
        ((3, 50, 6), 6, torch.bfloat16),
        pytest.param((9, 600), 16, torch.float16, marks=pytest.mark.slow),
    ],
)
def test_top_k(device, shape, k, dtype):
    assert_as_a_stable_sort(random(*shape, device=device, dtype=dtype), k)


def test_ties_infinities_and_nan_in_strided_scores(device):
    choices = torch.tensor([-torch.inf, -1.5, 0, 2, torch.inf, torch.nan, -torch.nan])
    scores = choices[torch.randint(7, (100, 40)) % torch.randint(1, 8, (40,))].to(device).T
    assert_as_a_stable_sort(scores, 8)


def test_the_tuners_check_passes():
    template = TopKTemplate(View.dense(0, torch.float32, (70, 128)), 8, torch.device("cpu"), Policy())
    assert template.agrees(*template.candidates())


@pytest.mark.parametrize("name", ["qwen3_moe", "titan"])
def test_a_layer_routes_with_our_kernel_and_byte_keys(monkeypatch, name):
    widen_transformers(monkeypatch)
    monkeypatch.setattr(routing, "ONE_BLOCK_KEYS", 0)
    graph, backward = judged_rewrites(monkeypatch, *LAYERS[name](grad=True))
    assert "index_put" not in outline(backward), "the narrow sort is no longer known as a permutation"
    (sort,) = (node for node in graph.graph.nodes if "sort" in str(node.target))
    assert "_top_k" in outline(graph).split() and sort.args[0].meta["val"].dtype == torch.uint8


def test_a_top_k_that_routes_nothing_is_left_alone():
    layer, args = LAYERS["qwen3_moe"]()
    _, (graph,) = rewritten(lambda *args: layer(*args).topk(3), *args)
    assert [name for name in outline(graph).split() if "top" in name] == ["_top_k", "topk"]
