"""`weight[expert_ids]` in front of a `bmm` with one row, as transformers and gpt-fast decode."""

import pytest
import torch
import torch.nn.functional as F
from expert_layers import EXPERTS, hugging_face, judged_rewrites, scores, specs
from support import judge
from support.graphs import outline, rewrites_only
from support.kernels import check_fused, random

slow = pytest.mark.slow


def copies_a_weight(graph):
    gathers = graph.graph.find_nodes(op="call_function", target=torch.ops.aten.index.Tensor)
    return any(each.meta["val"].dim() > 2 for each in gathers)


@pytest.mark.parametrize(
    ("family", "tokens"),
    [("qwen3_moe", 1), ("gpt_oss", 1), ("mixtral", 3), ("gpt_oss", 3)],
)
@slow
def test_a_layer_decodes_in_two_kernels(device, family, tokens):
    layer, args = hugging_face(family, device, tokens=tokens, implementation="batched_mm")
    up, down = [each for each in check_fused(layer, args) if "indexed_mm" in each]
    assert "sigmoid" in up + down or "silu" in up + down


@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_one_token_is_neither_copied_nor_clamped(monkeypatch, family):
    (graph,) = judged_rewrites(monkeypatch, *hugging_face(family, tokens=1, implementation="batched_mm"))
    assert [(spec.ragged, spec.gathered) for spec in specs(graph)] == [("i", ())] * 2
    assert [spec.early for spec in specs(graph)] == [False, True]
    assert {"clone", "index", "clamp_max", "topk", "sum"}.isdisjoint(outline(graph).split())


def test_more_rows_than_experts_are_sorted(monkeypatch):
    (graph,) = judged_rewrites(monkeypatch, *hugging_face("qwen3_moe", tokens=9, implementation="batched_mm"))
    assert [spec.ragged for spec in specs(graph)] == ["m", "m"] and not copies_a_weight(graph)
    assert outline(graph).count("_counting_sort") == 1


@pytest.mark.parametrize("tokens", [1, 2, 9])
def test_separate_weights_spelled_with_einsum(monkeypatch, tokens):
    def layer(x, scores, gate, up, down):
        weights, chosen = scores.topk(2)
        hidden = F.silu(torch.einsum("ti,taoi->tao", x, gate[chosen])) * torch.einsum("ti,taoi->tao", x, up[chosen])
        return (torch.einsum("tao,taio->tai", hidden, down[chosen]) * weights[..., None]).sum(1)

    tables = (random(EXPERTS, *shape, scale=0.1) for shape in ((96, 64), (96, 64), (64, 96)))
    (graph,) = judged_rewrites(monkeypatch, layer, (random(tokens, 64), scores(tokens, "cpu", False), *tables))
    assert specs(graph)[0].n_segments == (1 if tokens == 9 else 2) and not copies_a_weight(graph)


def matrix_times_vector(x, table, index):
    return torch.bmm(table[index], x[..., None]).relu()


@pytest.mark.parametrize("layout", ["odd sizes", pytest.param("misaligned", marks=slow)])
def test_any_index_and_any_layout(device, layout):
    n, k = (37, 301) if layout == "odd sizes" else (40, 2304)
    x, table = random(4, 2 * k, device=device, dtype=torch.float16), random(5 * n * k + 1, device=device, scale=0.1)
    args = x[:, ::2], table.half()[1:].view(5, n, k), torch.tensor([4, -1, 0, -3], device=device)
    assert "bufops_indexed_mm_relu" in check_fused(matrix_times_vector, args)


def test_an_index_out_of_range_is_refused(monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    with rewrites_only(), pytest.raises(IndexError, match="out of bounds"):
        judge.compile_fresh(matrix_times_vector, "bufops")(random(2, 64), random(5, 64, 64), torch.tensor([0, 5]))


def test_training_stays_right(monkeypatch):
    judged_rewrites(monkeypatch, *hugging_face("qwen3_moe", grad=True, tokens=2, implementation="batched_mm"))


def test_several_rows_for_each_weight_stay_a_bmm(monkeypatch):
    args = random(3, 2, 64), random(5, 64, 72), torch.tensor([0, 4, 2])
    (graph,) = judged_rewrites(monkeypatch, lambda x, table, index: torch.bmm(x, table[index]).relu(), args)
    assert [spec.ragged for spec in specs(graph)] == [""]
