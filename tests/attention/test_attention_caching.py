"""One node that AOTAutograd's cache does not know would make every warm start trace the model again."""

import pytest
import torch
from attention_support import INF, positions, qkv, sdpa
from support import judge
from support.graphs import rewrites_only, run_dynamo_passes
from torch._dynamo.utils import counters
from torch._functorch._aot_autograd.autograd_cache import check_cacheable
from torch._inductor.utils import fresh_cache

from torch_bufops.backend.options import Options
from torch_bufops.backend.passes.masks import calls


@pytest.fixture
def cudnn_serves(monkeypatch):
    monkeypatch.setattr(calls, "kernel_for", lambda *_: calls.Kernel.CUDNN)


def sliced(q, k, v, mask):
    return torch.cat([q[..., :3], sdpa(q, k, v, mask)], -1)


def dropped(q, k, v, mask):
    return sdpa(q, k, v, mask, dropout_p=0.1)


def proven(q, k, v, mask):
    i, j = positions(q, k)
    return sdpa(q, *(each[:, :1].expand_as(each) for each in (k, v)), j <= i)


def one_row(q, k, v, mask):
    return sdpa(q, k, v, mask[:1].expand_as(mask))


def written_out(q, k, v, mask):
    i, j = positions(q, k)
    scores = (q.flatten(0, 1) @ k.flatten(0, 1).mT + (j - i) / 8).masked_fill(~mask, -INF)
    weights = torch.cat([scores, q.flatten(0, 1)[..., :1]], -1).softmax(-1)[..., :-1]
    return weights.to(v.dtype) @ v.flatten(0, 1)


def negated(q, k, v, mask):
    return (q @ k.mT * -2).softmax(-1) @ v


@pytest.mark.usefixtures("cudnn_serves")
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["static", "dynamic"])
@pytest.mark.parametrize(
    ("fn", "fuses", "added"),
    [
        (sliced, False, "_attention_without_cudnn"),
        (proven, False, "aten.scaled_dot_product_attention"),
        (one_row, False, "aten.slice"),
        (negated, False, "aten.neg"),
        (dropped, True, "randint"),
        (written_out, True, "_summarize_mask"),
    ],
)
def test_the_rewritten_graph_can_be_cached(fn, fuses, added, dynamic):
    def backend(module, _):
        run_dynamo_passes(module, Options(simulate=fuses, force=fuses))
        assert added in module.code
        check_cacheable(module)
        return lambda *_: (torch.empty(0),)

    with rewrites_only():
        judge.compile_fresh(fn, backend, dynamic)(*qkv("cpu", 70, batch=3, grad=True), torch.rand(70, 70) < 0.5)


@pytest.mark.slow
@pytest.mark.usefixtures("cudnn_serves")
def test_a_warm_start_finds_attention_that_avoids_cudnn():
    args = *qkv("cpu", 70, grad=True), torch.rand(70, 70) < 0.5
    counters.clear()
    with fresh_cache():
        for _ in range(2):
            judge.verdict("sliced", judge.execute(judge.compile_fresh(sliced, "bufops"), args), sliced, args)
    assert counters["aot_autograd"]["autograd_cache_hit"] == 1
