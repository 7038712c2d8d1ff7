"""Matmuls that read the same input share one launch."""

from functools import partial

import pytest
import torch.nn.functional as F
from support import judge, kernels
from support.graphs import outline, rewrites_only, rewritten
from support.kernels import check_fused


@pytest.fixture
def random(device):
    return partial(kernels.random, device=device)


def projections(x, wq, wk, wv, bias):
    return F.linear(x, wq, bias).relu(), F.linear(x, wv), F.linear(x, wk, bias[: len(wk)]).relu()


def arguments(random, rows=150, **options):
    return random(2, rows, 72, **options), *(random(n, 72, scale=0.2, **options) for n in (264, 72, 72)), random(264)


def test_unequal_widths_and_epilogues_in_one_launch(random):
    assert check_fused(projections, arguments(random)) == ["bufops_addmm_relu_x2_and_mm"]


@pytest.mark.slow
def test_any_length_with_gradients(random):
    calls = [arguments(random, rows, grad=True) for rows in (40, 3, 700)]
    assert any(name.endswith("_x2_and_mm") for name in check_fused(projections, *calls, dynamic=True))


@pytest.mark.slow
def test_a_misaligned_weight_runs_them_apart(random):
    x, wq, wk, _, bias = arguments(random)
    names = check_fused(projections, (x, wq, wk, random(72, 73)[:, 1:], bias))
    assert names == ["bufops_addmm_relu", "bufops_mm"]


def test_rows_that_inductor_has_padded_do_not_part_them(monkeypatch):
    def padded(x, *weights):  # as Inductor pads each matmul on a GPU
        return [(F.pad(x, (0, 0, 0, 2)) @ each)[:-2].relu() for each in weights]

    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    with rewrites_only() as graphs:
        judge.check("bufops", padded, [kernels.random(70, 32), *(kernels.random(32, 40) for _ in range(3))])
    assert outline(graphs[0]).count("_fused_gemm") == 1 and "pad" not in outline(graphs[0])


def needs_the_first(x, one, other):
    sums = F.linear(x, one).cumsum(-1)
    return F.linear(x, other) + sums


def mutated_between(x, one, other):
    first = F.linear(x, one.detach())
    x.mul_(2)
    return first, F.linear(x, other) * one


def matmul_between(x, one, other):
    return F.linear(F.linear(x, one), one).relu(), F.linear(x, other)


@pytest.mark.parametrize(("fn", "launches"), [(needs_the_first, 2), (mutated_between, 2), (matmul_between, 3)])
def test_what_cannot_run_together_stays_apart(fn, launches, monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    with rewrites_only() as graphs:
        judge.check("bufops", fn, [kernels.random(40, 40, scale=0.3, grad=index == 1) for index in range(3)])
    assert outline(graphs[0]).count("_fused_gemm") == launches


@pytest.mark.parametrize(("skip", "launches"), [([], 1), (["join_siblings"], 3)])
def test_no_weight_is_copied(skip, launches):
    report, (graph,) = rewritten(projections, *arguments(kernels.random), **{"bufops.skip": skip})
    assert outline(graph).count("_fused_gemm") == launches and all(site.fused for site in report.sites)
    assert set(outline(graph).split()) == {"_fused_gemm", "getitem", "permute", "reshape", "slice"}


@pytest.mark.gpu
def test_default_settings_at_many_lengths():
    random = partial(kernels.random, device="cuda")
    weights = (*(random(n, 1024, scale=0.03) for n in (1024, 256, 256)), random(1024))

    def activated(x, wq, wk, wv, bias):
        return tuple(F.gelu(F.linear(x, w, bias[: len(w)])) for w in (wq, wk, wv))

    calls = [(random(rows, 1024), *weights) for rows in (4000, 5, 130)]
    assert any("_x3" in name for name in check_fused(activated, *calls, dynamic=True))
