"""`x[index]` in front of a matmul that has no groups."""

import pytest
import torch
import torch.nn.functional as F
from expert_layers import judged_rewrites, specs
from support.graphs import outline
from support.kernels import check_fused, random

from torch_bufops.backend.passes.epilogues import fuse_epilogues

GATHERS = {
    "index": lambda x, index: x[index.flatten()],
    "index_select": lambda x, index: x.index_select(0, index.flatten()),
    "batched index": lambda x, index: x[index],
    "embedding": lambda x, index: F.embedding(index, x),
}


def projection(gather):
    return lambda x, index, weight, bias: F.gelu(F.linear(gather(x * 2, index), weight, bias))


def operands(device="cpu", rows=(2, 75)):
    x, weight, bias = (random(*shape, device=device, scale=0.3, grad=True) for shape in ((40, 64), (72, 64), (72,)))
    return x, torch.randint(40, rows, device=device), weight, bias


@pytest.mark.parametrize("name", GATHERS)
def test_forward_and_the_weights_gradient_gather(monkeypatch, name):
    forward, backward = judged_rewrites(monkeypatch, projection(GATHERS[name]), operands())
    assert [(spec.ragged, spec.gathered) for spec in specs(forward)] == [("m", (0,))]
    assert [spec.ragged for spec in specs(backward) if spec.gathered] == ["k"]
    assert all(each.meta["val"].shape != (150, 64) for each in forward.graph.nodes if "index" in each.name)


@pytest.mark.slow
def test_in_the_kernels_at_any_number_of_rows(device):
    calls = (operands(device, (rows,)) for rows in (150, 333))
    assert {"bufops_grouped_mm_add_gelu", "bufops_grouped_mm"} <= set(
        check_fused(projection(GATHERS["index"]), *calls, dynamic=None)
    )


def test_matmuls_that_lose_are_dense_again(monkeypatch):
    monkeypatch.setattr(fuse_epilogues, "_loses", lambda *_: True)
    names = " ".join(map(outline, judged_rewrites(monkeypatch, projection(GATHERS["index"]), operands()))).split()
    assert names.count("mm") == 3 and "_grouped_mm" not in names


def test_rows_that_are_needed_anyway_are_not_gathered_again(monkeypatch):
    def fn(x, index, weight):
        rows = x[index]
        return rows + rows @ weight

    (graph,) = judged_rewrites(monkeypatch, fn, (random(40, 64), torch.randint(40, (150,)), random(64, 64)))
    assert [spec.ragged for spec in specs(graph)] == [""]
