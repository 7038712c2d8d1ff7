"""`varlen_attn` on our kernels, against attention over each sequence alone."""

import itertools

import pytest
import torch
from attention_support import BACKWARD, FORWARD, INF, written_out
from support import judge
from support.graphs import kernels_by_definition, outline, rewrites_only, rewritten
from support.kernels import check_values, random
from torch.nn.attention.varlen import AuxRequest, varlen_attn

slow = pytest.mark.slow


def ends_of(lengths, device):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def packed(device, queries, keys, key_heads=2, grad=True):
    shapes = (sum(queries), 2), (sum(keys), key_heads), (sum(keys), key_heads)
    return [random(*shape, 64, device=device, grad=grad) for shape in shapes]


def one_by_one(q, k, v, queries, keys, window):
    results = []
    for own_q, own_k, own_v in zip(q.split(queries), k.split(keys), v.split(keys), strict=True):
        diagonal = torch.arange(len(own_q), device=q.device)[:, None] + len(own_k) - len(own_q)
        distance = torch.arange(len(own_k), device=q.device) - diagonal
        left, right = (INF if side < 0 else side for side in window)
        heads_first = (each.transpose(0, 1)[None] for each in (own_q, own_k, own_v))
        results.append(written_out(*heads_first, (distance >= -left) & (distance <= right))[0].transpose(0, 1))
    return torch.cat(results)


CASES = pytest.mark.parametrize(
    ("queries", "keys", "window"),
    [
        ([5, 0, 390, 1, 31], None, (-1, 0)),
        ([0, 130, 400, 0], None, (-1, -1)),
        ([128, 512], None, (300, 20)),
        ([300, 7, 100, 0, 60], [40, 420, 0, 300, 60], (-1, 0)),
        ([300, 7, 100, 0, 60], [40, 420, 0, 300, 60], (-1, -1)),
    ],
)


def check_sequences(device, queries, keys, window, grad):
    ends = ends_of(queries, device), ends_of(keys, device)

    def attend(q, k, v):
        return varlen_attn(q, k, v, *ends, max(queries), max(keys), window_size=window)

    compiled, args = judge.compile_fresh(attend, "bufops"), packed(device, queries, keys, grad=grad)
    return check_values(compiled, lambda *qkv: one_by_one(*qkv, queries, keys, window), args)


@CASES
def test_bounds_and_lists(queries, keys, window, monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    with kernels_by_definition(), rewrites_only() as graphs:
        check_sequences("cpu", queries, keys or queries, window, grad=False)
    assert "_sparse_attention" in outline(graphs[0])


@slow
@CASES
def test_sequences(device, queries, keys, window):
    assert {FORWARD, BACKWARD} <= set(check_sequences(device, queries, keys or queries, window, grad=True))


@slow
def test_lengths_that_change(device):
    def attend(q, k, v, ends, longest):
        return varlen_attn(q, k, v, ends, ends, longest, longest, window_size=(-1, 0))

    compiled = judge.compile_fresh(attend, "bufops", dynamic=True)
    for lengths in ([100, 200, 30], [290, 3, 0, 77, 50]):
        names = check_values(
            lambda *qkv, lengths=lengths: compiled(*qkv, ends_of(lengths, device), max(lengths)),
            lambda *qkv, lengths=lengths: one_by_one(*qkv, lengths, lengths, (-1, 0)),
            packed(device, lengths, lengths),
        )
        assert BACKWARD in names


@pytest.mark.gpu
def test_results_are_those_of_flash_attention():
    queries, keys = [300, 7, 100, 0, 60], [40, 420, 0, 300, 60]
    ends = ends_of(queries, "cuda"), ends_of(keys, "cuda")

    def attend(q, k, v):
        return varlen_attn(q, k, v, *ends, 300, 420, window_size=(50, 3), return_aux=AuxRequest(lse=True))

    args = packed("cuda", queries, keys, grad=False)
    torch.testing.assert_close(judge.compile_fresh(attend, "bufops")(*args), attend(*args), atol=0.02, rtol=0.02)


def test_layers_share_their_lists():
    def layers(q, k, v, ends):
        for _ in range(3):
            q = varlen_attn(q, k, v, ends, ends, 200, 200)
        return q

    with kernels_by_definition():
        report, (graph,) = rewritten(layers, *packed("cpu", [300], [300], grad=False), ends_of([100, 200], "cpu"))
    calls = graph.graph.find_nodes(op="call_function", target=torch.ops.bufops._sparse_attention.default)
    assert len(calls) == 3 and len({tuple(call.args[3]) for call in calls}) == 1 and report.share == 1
