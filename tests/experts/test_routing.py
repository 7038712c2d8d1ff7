"""A router's top-k, and the sort by expert."""

import pytest
import torch
from expert_layers import CHOSEN, EXPERTS, LAYERS, TOKENS, hugging_face, judged_rewrites, scores, widen_transformers
from support.graphs import outline, rewritten
from support.groups import grouped_mm
from support.kernels import kernels_run, random

from torch_bufops.kernels.counting_sort.template import CountingSortTemplate, reference
from torch_bufops.kernels.top_k.template import TopKTemplate
from torch_bufops.ops.routing import counting_sort, top_k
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


@pytest.mark.parametrize(
    ("count", "bins", "dtype"),
    [
        (600, 40, torch.int64),
        (0, 5, torch.int64),
        pytest.param(70001, 8, torch.int32, marks=pytest.mark.slow),
        pytest.param(300, 600, torch.int64, marks=pytest.mark.slow),
    ],
)
def test_counting_sort(device, count, bins, dtype):
    keys = (torch.rand(count, 2) ** 3 * bins).to(device, dtype)[:, 1]
    with kernels_run(device) as names:
        got = counting_sort(keys, bins)
    torch.testing.assert_close([each.cpu() for each in got], list(reference(keys.cpu(), bins)))
    assert names == ["bufops_count_keys", "bufops_add_counts", "bufops_place_keys"]


def test_the_tuners_checks_pass():
    top = TopKTemplate(View.dense(0, torch.float32, (70, 128)), 8, torch.device("cpu"), Policy())
    sort = CountingSortTemplate(View.dense(0, torch.int64, (70,)), 20, torch.device("cpu"), Policy())
    assert all(each.agrees(*each.candidates()) and each.plan(*each.candidates()).fits for each in (top, sort))


def operators_in(*graphs):
    return {name for graph in graphs for name in outline(graph).split()}


@pytest.mark.parametrize("name", ["qwen3_moe", "titan"])
def test_a_layer_routes_with_our_kernels(monkeypatch, name):
    widen_transformers(monkeypatch)
    names = operators_in(*judged_rewrites(monkeypatch, *LAYERS[name](grad=True)))
    assert {"_top_k", "_counting_sort"} <= names and names.isdisjoint({"sort", "topk", "histc", "index_put", "ge"})


def test_choices_past_the_last_expert_keep_their_mask(monkeypatch):
    widen_transformers(monkeypatch)
    assert {"_counting_sort", "ge"} <= operators_in(
        *judged_rewrites(monkeypatch, *hugging_face("qwen3_moe", extra_experts=1))
    )


@pytest.mark.parametrize(("most", "descending"), [(EXPERTS, False), (2 * EXPERTS, False), (EXPERTS, True)])
def test_counts_ahead_of_the_sort_and_an_inverse_by_argsort(monkeypatch, most, descending):
    def layer(x, scores, weights):
        chosen = scores.topk(CHOSEN).indices
        counts = torch.histc(chosen.float(), EXPERTS, 0, most)
        order = chosen.flatten().argsort(stable=True, descending=descending)
        return grouped_mm(x[order // CHOSEN], weights, counts.cumsum(0).int())[order.argsort()], counts

    args = random(TOKENS, 64), scores(TOKENS, "cpu", False), random(EXPERTS, 64, 64)
    names = operators_in(*judged_rewrites(monkeypatch, layer, args))
    assert ("sort" in names) == descending and ("histc" in names) == (descending or most != EXPERTS)


def test_a_top_k_that_routes_nothing_is_left_alone():
    layer, args = LAYERS["qwen3_moe"]()
    _, (graph,) = rewritten(lambda *args: layer(*args).topk(3), *args)
    assert [name for name in outline(graph).split() if "top" in name] == ["_top_k", "topk"]
