"""Matmuls that read the same input share one launch."""

from functools import partial

import pytest
import torch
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


def rotated(q, cos, sin):
    one, other = q.chunk(2, -1)
    return q * cos + torch.cat((-other, one), -1) * sin


def unbound(x, w, bias, cos, sin):
    q, k, v = F.linear(x, w).view(2, -1, 3, 2, 64).unbind(2)
    return rotated(q, cos, sin), rotated(k, cos, sin), v.cumsum(1)


def sliced(x, w, bias, cos, sin):
    packed = F.linear(x, w)
    q, k, v = (packed[..., start:end].unflatten(-1, (-1, 64)) for start, end in ((0, 256), (256, 320), (320, None)))
    return rotated(q, cos, sin), rotated(k, cos, sin), v.cumsum(1)


def packed_arguments(random):
    return random(2, 37, 72), random(384, 72, scale=0.2), random(384), random(37, 1, 64), random(37, 1, 64)


@pytest.mark.parametrize("fn", [pytest.param(unbound, marks=pytest.mark.slow), sliced])
def test_parts_of_a_packed_weight_get_epilogues_of_their_own(random, fn):
    (rotating,) = (name for name in check_fused(fn, packed_arguments(random)) if "cat" in name)
    assert "_x2_and_" in rotating


def test_a_part_that_the_user_gets_keeps_its_strides(monkeypatch):
    def returned(x, w, bias, cos, sin):
        q, k, v = F.linear(x, w).chunk(3, -1)
        return q * 2, k * 2, v

    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    with rewrites_only() as graphs:
        judge.check("bufops", returned, packed_arguments(kernels.random))
    assert outline(graphs[0]).count("_fused_gemm") == 1 and "split" in outline(graphs[0])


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
