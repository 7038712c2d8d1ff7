"""Graphs that are very deep, or spread over streams."""

import functools

import pytest
import torch
import torch.nn.functional as F
from support import judge
from support.graphs import outline, rewrites_only, rewritten, specs_of
from support.kernels import random
from torch.fx.traceback import annotate

slow = pytest.mark.slow
DEPTH = 1100  # more than Python's recursion limit


def repeated(step, value):
    return functools.reduce(lambda value, _: step(value), range(DEPTH), value)


def flipped(y):
    return repeated(lambda y: y.t(), y)


DEEP = {
    "no matmul": lambda x, w, y: repeated(torch.sin, y),
    "epilogue": lambda x, w, y: repeated(torch.abs, x @ w),
    "side branch": lambda x, w, y: repeated(torch.abs, y) + x @ w,
    "sum": lambda x, w, y: repeated(lambda total: total + y * 0, x @ w) + y @ w,
    "views of the product": lambda x, w, y: flipped(x @ w).tanh(),
    "views of a side input": lambda x, w, y: x @ w + flipped(y),
    "views of shared rows": lambda x, w, y: (flipped(x) @ w).tanh() * (flipped(x) @ y),
    "after a wide softmax": lambda x, w, y: repeated(torch.abs, (x @ w.repeat(1, 20)).softmax(-1)),
    "after a norm": lambda x, w, y: repeated(lambda normed: normed * -1, F.rms_norm(x @ w, (16,), eps=0.25)) @ y,
}


@pytest.mark.parametrize("name", [pytest.param(name, marks=[slow] * (name != "no matmul")) for name in DEEP])
def test_a_deep_graph_compiles(name, unforced):
    args = [random(16, 16, scale=0.3) for _ in range(3)]
    with rewrites_only() as graphs, torch._inductor.config.patch(pattern_matcher=False):  # which would drop the views
        got = judge.compile_fresh(DEEP[name], "bufops")(*args)
    torch.testing.assert_close(got, DEEP[name](*args), atol=0.02, rtol=0.05)
    assert len(graphs[0].graph.nodes) > DEPTH - 100 or "_fused_gemm" in outline(graphs[0])


def side_stream(enabled=True):
    """What Dynamo makes of `with torch.cuda.stream(...)`, which needs a GPU."""
    return annotate({"stream": 1} if enabled else {})


def siblings(x, w, y, apart):
    first = (x @ w).tanh()
    with side_stream(apart):
        return first, (x @ y).sin()


def gate(x, w, y, apart):
    first = (x @ w).tanh()
    with side_stream(apart):
        second = x @ y
    return first * second


def summands(x, w, y, apart):
    with side_stream(apart):
        first = x @ w
    return first + y @ w


def tail(x, w, y, apart):
    product = x @ w
    with side_stream(apart):
        return product.tanh()


@pytest.mark.parametrize(
    ("fn", "is_joined"),
    [
        (siblings, lambda graph: outline(graph).count("_fused_gemm") == 1),
        (gate, lambda graph: " n2" in specs_of(graph)),
        (summands, lambda graph: " k2 " in specs_of(graph)),
        (tail, lambda graph: "tanh" in specs_of(graph)),
    ],
    ids=["siblings", "gate", "summands", "tail"],
)
@pytest.mark.parametrize("apart", [False, True], ids=["one stream", "two"])
def test_a_launch_holds_the_work_of_one_stream(fn, is_joined, apart):
    _, (graph,) = rewritten(fn, *(random(16, 16) for _ in range(3)), apart)
    assert is_joined(graph) != apart
    launches = [node for node in graph.graph.nodes if "_fused_gemm" in node.name]
    streams = {node.meta.get("custom", {}).get("stream") for node in launches}
    assert streams == ({None, 1} if apart and fn is not tail else {None})
