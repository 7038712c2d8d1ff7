"""One weight for Q, K and V, whose parts have norms or RoPE."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import judge, kernels
from support.graphs import kernels_by_definition, outline, rewrites_only, specs_of
from support.kernels import check_fused
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint


def rotated(q, cos, sin):
    one, other = q.chunk(2, -1)
    return q * cos + torch.cat((-other, one), -1) * sin


def unbound(packed):
    return packed.unflatten(-1, (3, 2, 64)).permute(2, 0, 3, 1, 4).unbind()


def sliced(packed):
    bounds = (0, 256), (256, 320), (320, None)
    return (packed[..., start:end].unflatten(-1, (-1, 64)).transpose(1, 2) for start, end in bounds)


def split_by_heads(packed):
    return packed.unflatten(-1, (-1, 64)).transpose(1, 2).split([4, 1, 1], 1)


def attention(cut, x, w, bias, gain, cos, sin):
    q, k, v = cut(F.linear(x, w, bias))
    q, k = (rotated(F.rms_norm(each, (64,), gain), cos, sin) for each in (q, k))
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).contiguous()


def arguments(length=37, device="cpu", grad=False):
    random = partial(kernels.random, device=device, grad=grad)
    tables = (kernels.random(length, 64, device=device, scale=0.5) for _ in "cs")
    return random(2, length, 72), random(384, 72, scale=0.2), random(384), random(64, scale=0.5), *tables


def graphs_of(fn, *calls, **settings):
    with rewrites_only() as graphs, kernels_by_definition():
        judge.check("bufops", fn, *calls, label="attention", **settings)
    return graphs


@pytest.fixture
def simulated(monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")


@pytest.mark.parametrize("grad", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_parts_share_a_launch(device, grad):
    def projection(x, w, bias, gain, cos, sin):
        q, k, v = unbound(F.linear(x, w, bias))
        return *(rotated(F.rms_norm(each, (64,), gain), cos, sin) for each in (q, k)), v.cumsum(2)

    names = check_fused(projection, arguments(device=device, grad=grad))
    assert any("_cat" in name and name.endswith("_x2_and_addmm") for name in names), names


@pytest.mark.parametrize(("cut", "grad"), [(unbound, True), (sliced, False), (split_by_heads, False)])
def test_no_norm_or_rope_is_left(simulated, cut, grad):
    forward, *backward = graphs_of(partial(attention, cut), arguments(grad=grad))
    assert specs_of(forward).count("paired_32") >= 2 and outline(forward).count("_fused_gemm") == 1
    assert not {"mean", "rsqrt", "cat", "mm", "addmm"} & set(outline(forward).split())
    assert all(outline(each).count("_fused_gemm") == 2 for each in backward), "backward stays packed"


@pytest.mark.slow
def test_at_any_length_and_in_a_checkpoint(simulated):
    def model(*args):
        return checkpoint(partial(attention, sliced), *args, use_reentrant=False)

    *_, forward, backward = graphs_of(model, arguments(grad=True), arguments(50, grad=True))
    assert "paired_32" in specs_of(forward) and specs_of(backward).count("addmm") == 3, "it is computed again"


def returned(x, w, bias, gain, cos, sin):
    q, k, v = sliced(F.linear(x, w))
    return rotated(q, cos, sin), rotated(k, cos, sin), v


def only_scaled(x, w, bias, gain, cos, sin):
    q, k, v = F.linear(x, w).chunk(3, -1)
    return (q * 2).cumsum(1), k.cumsum(1), v.cumsum(1)


@pytest.mark.parametrize("fn", [returned, only_scaled])
def test_it_stays_packed_if_the_user_sees_a_part_or_little_is_gained(simulated, fn):
    (graph,) = graphs_of(fn, arguments())
    assert specs_of(graph).count("acc 0") == 1


def chunked(packed):
    return (each.unflatten(-1, (2, 64)).transpose(1, 2) for each in packed.chunk(3, -1))


def head_by_head(packed):
    return packed.unflatten(-1, (2, 192)).transpose(1, 2).chunk(3, -1)


def keys_first(packed):
    k, q, v = chunked(packed)
    return q, k, v


def plain_attention(cut, x, w, bias, *_):
    return F.scaled_dot_product_attention(*cut(F.linear(x, w * 0.5, bias * 0.1)), is_causal=True).contiguous()


@pytest.mark.parametrize(
    ("cut", "in_place"), [(chunked, True), (unbound, True), (head_by_head, False), (keys_first, False)]
)
def test_attention_writes_the_packed_gradient(simulated, cut, in_place):
    _, backward = graphs_of(partial(plain_attention, cut), arguments(grad=True)[:3])
    names = outline(backward).split()
    assert ("_packed_attention_backward" in names) == in_place == ("cat" not in names)


@pytest.mark.slow
@pytest.mark.parametrize("cut", [chunked, unbound])
def test_the_packed_gradient_on_the_kernels_at_any_length(device, cut):
    calls = [arguments(length, device, grad=True)[:3] for length in (150, 70)]
    _, codes = run_and_get_code(check_fused, partial(plain_attention, cut), *calls, label="attention")
    assert sum("_packed_attention_backward.default(" in code for code in codes) == 2
