"""Concatenations around matmuls, as diffusion transformers join their text and image streams."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import judge, kernels
from support.graphs import outline, rewrites_only, specs_of
from support.kernels import check_fused
from torch._inductor.exc import InductorError
from torch._inductor.utils import run_and_get_code

slow = pytest.mark.slow
WIDTH = 128


@pytest.fixture
def random(device):
    return partial(kernels.random, device=device)


def streams(random, batch=1, lengths=(70, 90), grad=False):
    tokens = [random(batch, length, 32, grad=grad) for length in lengths]
    return *tokens, *(random(WIDTH, 32, scale=0.2, grad=grad) for _ in lengths)


def along_rows(x, y, v, w):
    return torch.cat([F.linear(x, v), F.linear(y, w).relu()], 1)


def along_columns(x, y, v, w):
    return torch.cat([F.linear(x, v).tanh(), x, F.linear(x, w)], -1)


def by_heads(x, y, v, w):
    return torch.cat([F.linear(*pair).unflatten(-1, (-1, 64)).transpose(1, 2) for pair in ((x, v), (y, w))], 2)


def beside_a_computed_part(x, y, v, w):
    return torch.cat([y.repeat(1, 1, 4) * 2, F.linear(x, v)], 1)


def used_twice(x, y, v, w):
    joined = along_rows(x, y, v, w)
    return F.layer_norm(joined, (WIDTH,)), joined + 1


def windows_in(graph):
    return [window for node in graph.graph.nodes for window in node.meta.get("bufops_windows", {}).values()]


def graphs_of(fn, *calls, **options):
    with rewrites_only() as graphs, pytest.MonkeyPatch.context() as patch:
        patch.setenv("BUFOPS_SIMULATE", "1")
        judge.check("bufops", fn, *calls, **options)
    return graphs


@pytest.mark.parametrize(
    ("fn", "batch", "copies"),
    [
        (by_heads, 2, 0),
        *(pytest.param(fn, batch, 0, marks=slow) for fn in (along_rows, by_heads) for batch in (1, 3)),
        pytest.param(along_columns, 2, 1, marks=slow),
        pytest.param(beside_a_computed_part, 2, 1, marks=slow),
    ],
)
def test_results_are_stored_in_place(random, fn, batch, copies):
    arguments = streams(random, batch)
    check_fused(fn, arguments)
    _, (code,) = run_and_get_code(torch.compile(fn, backend="bufops"), *arguments)
    assert code.count("= async_compile.") == copies


@slow
@pytest.mark.parametrize("fn", [along_rows, by_heads, used_twice])
def test_with_gradients_at_changing_sizes(random, device, request, fn):
    if fn is used_twice and device == "cuda":
        reason = "torch 2.11's Inductor fails on this program without us too"
        request.applymarker(pytest.mark.xfail(reason=reason, raises=InductorError))
    check_fused(fn, *(streams(random, *sizes, grad=True) for sizes in ((2, (70, 90)), (3, (33, 25)), (2, (5, 9)))))


@pytest.mark.parametrize("fn", [along_rows, along_columns, used_twice])
def test_windows_at_fixed_and_changing_sizes(fn):
    graphs = graphs_of(fn, streams(kernels.random, 2), streams(kernels.random, 3, (80, 100)))
    assert [len(windows_in(graph)) for graph in graphs] == [2, 2]


def also_returned(x, y, v, w):
    return torch.cat([first := F.linear(x, v), y.repeat(1, 1, 4)], 1), first


def twice(x, y, v, w):
    return torch.cat([F.linear(x, v)] * 2, 1)


def misaligned(x, y, v, w):
    return torch.cat([x[..., :3], F.linear(x, v)], -1)


def transposed(x, y, v, w):
    return torch.cat([F.linear(x, v).mT, F.linear(y, w).mT], -1)


def batch_of_one(x, y, v, w):
    return torch.cat([torch.bmm(x, v.T[None]).view(2, 35, WIDTH), y[:, :70].repeat(1, 1, 4).view(2, 35, WIDTH)], 1)


def one_column(x, y, v, w):
    return torch.cat([torch.bmm(torch.stack((v, w)), x[0, :2, :, None]).squeeze(-1), y[0, :2]], -1)


@pytest.mark.parametrize("fn", [also_returned, twice, misaligned, transposed, batch_of_one, one_column])
def test_what_cannot_be_stored_in_place(fn):
    (graph,) = graphs_of(fn, streams(kernels.random))
    assert "_fused_gemm" in outline(graph) and not windows_in(graph)


def rotated_after_joining(x, y, v, w, cos, sin):
    q = torch.cat([F.rms_norm(F.linear(*pair).unflatten(-1, (-1, 64)), (64,)) for pair in ((x, v), (y, w))], 1)
    real, imaginary = q.unflatten(-1, (-1, 2)).unbind(-1)
    swapped = torch.stack([-imaginary, real], -1).flatten(3)
    return (q.float() * cos[:, None] + swapped.float() * sin[:, None]).to(q.dtype)


def normalized_after_joining(x, y, v, w, cos, sin):
    q = torch.cat([F.linear(*pair).unflatten(-1, (-1, 64)) for pair in ((x, v), (y, w))], 1).transpose(1, 2)
    q = F.rms_norm(q, (64,))
    return q * cos.to(q.dtype) + torch.cat([-q[..., 32:], q[..., :32]], -1) * sin.to(q.dtype)


def with_tables(random, batch=2, lengths=(70, 90)):
    return *streams(random, batch, lengths), *(random(sum(lengths), 64, dtype=torch.float32) for _ in "cs")


@pytest.mark.parametrize("fn", [rotated_after_joining, normalized_after_joining])
def test_steps_after_a_concatenation_join_each_matmul(fn):
    (graph,) = graphs_of(fn, with_tables(kernels.random))
    assert len(windows_in(graph)) == 2 and {"add", "neg", "rsqrt"}.isdisjoint(outline(graph).split())


@slow
@pytest.mark.parametrize("fn", [rotated_after_joining, normalized_after_joining])
def test_steps_after_a_concatenation_at_changing_sizes(random, fn):
    names = check_fused(fn, with_tables(random), with_tables(random, 2, (40, 131)))
    assert all("cat" in name for name in names)


@pytest.mark.parametrize("step", [lambda x: x.cumsum(1), lambda x: x - x.mean(1, keepdim=True), lambda x: x[:, 1:] * 2])
def test_steps_that_mix_the_parts_stay_behind(step):
    (graph,) = graphs_of(lambda *arguments: step(along_rows(*arguments)), streams(kernels.random))
    assert outline(graph).count("_fused_gemm") == 2


def projected(x, y, w, bias):
    return x + F.linear(torch.cat([x, y], -1), w, bias)


def test_a_concatenated_operand_is_a_longer_sum():
    shapes = (2, 35, 32), (2, 35, 72), (32, 104), (32,)
    (graph,) = graphs_of(projected, [kernels.random(*shape) for shape in shapes])
    assert "cat" not in outline(graph) and " k2 " in specs_of(graph)


@slow
def test_a_concatenated_operand_in_the_kernel(random):
    calls = ([random(*shape) for shape in ((2, rows, 32), (2, rows, 72), (32, 104), (32,))] for rows in (35, 200))
    check_fused(projected, *calls)


def test_slices_that_are_joined_again():
    def rejoined(x, w):
        return torch.cat([(y := x @ w)[:, :5], y[:, 5:]], 1).neg()

    (graph,) = graphs_of(rejoined, (kernels.random(2, 37, 32), kernels.random(32, 64)))
    assert {"cat", "neg"}.isdisjoint(outline(graph).split())
