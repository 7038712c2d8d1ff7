"""Work within each attention head: RoPE in its spellings, and per-head norms."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import judge, kernels
from support.graphs import outline, rewrites_only, rewritten, specs_of
from support.kernels import check_fused
from torch._inductor.utils import run_and_get_code

from torch_bufops.runtime.plan import Plan


@pytest.fixture
def random(device):
    return partial(kernels.random, device=device)


def heads_of(x, w, size):
    return F.linear(x, w).unflatten(-1, (-1, size)).transpose(1, 2)


def rotate_half(q, cos, sin):
    half = q.shape[-1] // 2
    return q * cos + torch.cat((-q[..., half:], q[..., :half]), -1) * sin


def chunks(q, cos, sin):
    (one, other), cos, sin = q.chunk(2, -1), cos.chunk(2, -1)[0], sin.chunk(2, -1)[0]
    return torch.cat((one * cos - other * sin, other * cos + one * sin), -1)


def every_other(q, cos, sin):
    return q * cos + torch.stack((-q[..., 1::2], q[..., ::2]), -1).flatten(-2) * sin


def adjacent_pairs(q, cos, sin):
    (real, imaginary), cos, sin = q.unflatten(-1, (-1, 2)).unbind(-1), cos[..., ::2], sin[..., ::2]
    return torch.stack((real * cos - imaginary * sin, real * sin + imaginary * cos), -1).flatten(-2)


def as_complex(q, cos, sin):
    turns = torch.view_as_complex(cos.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(torch.view_as_complex(q.float().unflatten(-1, (-1, 2))) * turns).flatten(-2).to(q.dtype)


def assigned(q, cos, sin, one=slice(0, None, 2), other=slice(1, None, 2)):
    out, cos, sin = q.new_empty(q.shape), cos[..., one], sin[..., other]
    out[..., one] = q[..., one] * cos - q[..., other] * sin
    out[..., other] = q[..., one] * sin + q[..., other] * cos
    return out


def assigned_halves(q, cos, sin):
    return assigned(q, cos, sin, slice(q.shape[-1] // 2, None), slice(q.shape[-1] // 2))


def arguments(random, size, heads=3, length=37, grad=False):
    return random(2, length, 32, grad=grad), random(heads * size, 32, scale=0.2), *(random(length, size) for _ in "cs")


@pytest.mark.parametrize(("rope", "size"), [(rotate_half, 64), (adjacent_pairs, 24)])
def test_rope(random, rope, size):
    def project(x, w, cos, sin):
        return rope(heads_of(x, w, size), cos, sin)

    (name,) = check_fused(project, arguments(random, size))
    assert "cat" in name or "stack" in name


@pytest.mark.parametrize(
    "rope", [rotate_half, chunks, every_other, adjacent_pairs, as_complex, assigned, assigned_halves]
)
@pytest.mark.parametrize(("size", "heads"), [(16, 5), (64, 1), (128, 2), (256, 2)])
def test_rope_leaves_no_arithmetic(rope, size, heads, monkeypatch):
    def project(x, w, cos, sin):
        return rope(heads_of(x, w, size), cos, sin)

    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    with rewrites_only() as graphs:
        judge.check("bufops", project, arguments(kernels.random, size, heads, length=5))
    assert not {"mm", "neg", "cat", "add", "sub"} & set(outline(graphs[0]).split())


@pytest.mark.parametrize("rope", [as_complex, pytest.param(assigned, marks=pytest.mark.slow)])
def test_angles_for_each_pair_are_spread_over_one_head(random, rope):
    def project(x, w, cos, sin):
        return rope(heads_of(x, w, 64), cos, sin)

    _, (code,) = run_and_get_code(check_fused, project, arguments(random, 64, length=130))
    assert code.count("(2, 130, 3, 64), (0, 64, 0, 1)") == 2, "both tables are dense within a head, and shared by all"


def test_a_table_is_spread_once_for_all_that_read_it():
    def project(x, w, cos, sin):
        return [as_complex(heads_of(each, w, 64), cos, sin) for each in (x, x.relu())]

    _, (graph,) = rewritten(project, *arguments(kernels.random, 64, length=130))
    spread = [each for each in graph.graph.nodes if "clone" in each.name and each.meta["val"].shape[-1] == 2]
    assert outline(graph).count("_fused_gemm") == 2 and len(spread) == 2, "one of cosines and one of sines"


def leading_part(rope, q, cos, sin):
    size = cos.shape[-1]
    return torch.cat((rope(q[..., :size], cos, sin), q[..., size:]), -1)


def trailing_part(rope, q, cos, sin):
    kept, turned = q.split([q.shape[-1] - cos.shape[-1], cos.shape[-1]], -1)
    return torch.cat((kept, rope(turned, cos, sin)), -1)


def part_in_place(rope, q, cos, sin):
    q[..., : cos.shape[-1]] = rope(q[..., : cos.shape[-1]], cos, sin)
    return q


def halves_of_a_part(_, q, cos, sin):
    (cos, _), (sin, _), size = cos.chunk(2, -1), sin.chunk(2, -1), cos.shape[-1]
    one, other = q[..., : size // 2], q[..., size // 2 : size]
    return torch.cat((torch.cat((one * cos - other * sin, other * cos + one * sin), -1), q[..., size:]), -1)


def partial_arguments(random, size, part, length=5, grad=False):
    return *arguments(random, size, 2, length, grad)[:2], random(length, part), random(length, part)


@pytest.mark.parametrize(
    ("place", "rope", "size", "part"),
    [
        (leading_part, rotate_half, 128, 32),
        (leading_part, every_other, 128, 64),
        (trailing_part, as_complex, 192, 64),
        (part_in_place, chunks, 64, 16),
        (halves_of_a_part, None, 64, 32),
    ],
)
def test_rope_on_part_of_a_head_leaves_no_arithmetic(place, rope, size, part, monkeypatch):
    def project(x, w, cos, sin):
        return place(rope, heads_of(x, w, size), cos, sin)

    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    with rewrites_only() as graphs:
        judge.check("bufops", project, *(partial_arguments(kernels.random, size, part, length) for length in (5, 9)))
    for graph in graphs:
        assert "paired" in specs_of(graph) and not {"mm", "neg", "cat", "sub", "where"} & set(outline(graph).split())


def test_a_norm_and_rope_on_part_of_a_head_forward_and_backward(random):
    def project(x, w, cos, sin):
        return leading_part(rotate_half, F.rms_norm(heads_of(x, w, 128), (128,), eps=1e-6), cos, sin)

    names = check_fused(project, partial_arguments(random, 128, 32, 37, grad=True))
    assert any("where" in name for name in names), names  # which chooses the rotated columns


def test_rope_on_part_of_a_head_under_autocast(monkeypatch):
    def project(x, w, cos, sin):
        return leading_part(rotate_half, heads_of(x, w, 64), cos, sin)

    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    args = partial_arguments(partial(kernels.random, dtype=torch.float32), 64, 32)
    with rewrites_only() as graphs:
        judge.check("bufops", project, args, autocast=torch.bfloat16)
    assert "paired_16" in specs_of(graphs[0]) and "cat" not in outline(graphs[0]).split()


def test_an_infinite_table_spares_the_rest_of_the_head(monkeypatch):
    def project(x, w, cos, sin):
        return leading_part(rotate_half, heads_of(x, w, 64), cos, sin)

    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    *rest, sin = partial_arguments(kernels.random, 64, 16)
    with rewrites_only() as graphs:
        judge.check("bufops", project, (*rest, sin.fill_(torch.inf)))
    assert "paired_8" in specs_of(graphs[0])


def test_ropes_tables_are_computed_once_and_not_in_each_head():
    def project(x, w, angles):
        return rotate_half(heads_of(x, w, 64), angles.cos(), angles.sin())

    _, (graph,) = rewritten(project, *arguments(kernels.random, 64)[:3])
    assert "paired_32" in specs_of(graph) and {"cos", "sin"} <= set(outline(graph).split())


def test_rope_at_dynamic_lengths(monkeypatch):
    w = torch.nn.Parameter(kernels.random(128, 32, scale=0.2), requires_grad=False)

    def project(x, cos, sin):
        return rotate_half(heads_of(x, w.to(x.dtype), 64), cos, sin)

    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    calls = [arguments(kernels.random, 64, length=length) for length in (5, 9)]
    with rewrites_only() as graphs:
        judge.check("bufops", project, *((x, cos, sin) for x, _, cos, sin in calls), dynamic=True)
    assert len(graphs) == 1 and "paired_32" in specs_of(graphs[0])


def test_heads_are_stored_as_their_reader_wants_them(random):
    def project(x, w, gain):
        return F.rms_norm(heads_of(x, w, 64), (64,), gain).contiguous(), F.linear(x, w).transpose(0, 1).contiguous()

    args = (*arguments(random, 64)[:2], random(64))
    assert check_fused(project, args)
    assert "clone" not in outline(rewritten(project, *(each.cpu() for each in args))[1][0])


@pytest.mark.parametrize(
    "sizes", [[(2, 5), (2, 9)], [(2, 5), (3, 5)], [(2, 5), (3, 7)]], ids=["length", "batch", "both"]
)
def test_permuted_stores_at_dynamic_sizes(sizes, monkeypatch):
    def project(x, w):
        return heads_of(x, w, 16).contiguous()

    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    w = kernels.random(48, 32)
    with rewrites_only() as graphs:
        judge.check("bufops", project, *((kernels.random(*each, 32), w) for each in sizes))
    assert ("clone" in outline(graphs[1])) == (sizes[1] == (3, 7)), "only one size along the rows can be left open"


def test_head_norm_then_rope_forward_and_backward(random):
    def project(x, w, cos, sin, gain):
        normed = F.rms_norm(F.linear(x, w).unflatten(-1, (-1, 128)), (128,), gain, 1e-6)
        return rotate_half(normed.transpose(1, 2), cos, sin)

    args = (*arguments(random, 128, heads=2, grad=True), random(128))
    names = check_fused(project, args)
    assert any("cat" in name for name in names), names
    _, (forward, _) = rewritten(project, *(each.cpu() for each in args))
    assert " s128" in specs_of(forward) and "row_sum" in specs_of(forward) and "paired_64" in specs_of(forward)
    assert not {"mean", "rsqrt", "cat"} & set(outline(forward).split())


@pytest.mark.parametrize(
    ("tail", "reason"),
    [
        (lambda q: q[..., :32].exp(), "only part of the result"),
        (lambda q: (q[..., :32] * q[..., 32:]).sum(2), "neither whole rows"),
        (lambda q: q.unflatten(-1, (-1, 4))[..., :2].exp(), "only part of the result"),
        (lambda q: q / q.unflatten(-1, (2, 32)).amax(-1).repeat_interleave(32, -1), "nor heads of (64, 128, 256)"),
        (lambda q: torch.cat(q.chunk(2, -1)[::-1], -1).chunk(2, -1)[1].exp(), "only part of the result"),
        (lambda q: torch.cat(torch.cat(q.chunk(2, -1)[::-1], -1).tanh().chunk(2, -1)[::-1], -1), ""),
        (lambda q: torch.cat(torch.cat((q[..., 32:], -q[..., :32]), -1).chunk(2, -1)[::-1], -1), ""),
        (lambda q: q.sum(-1) * torch.arange(4.0)[:, None].bfloat16(), "differs from head to head"),
        (lambda q: (q - q.amax(-1, True)).transpose(1, 2).flatten(2).softmax(-1), "groups the columns otherwise"),
    ],
)
def test_what_a_tile_cannot_do_is_left_and_right(tail, reason, monkeypatch):
    def project(x, w):
        return tail(heads_of(x, w, 64))

    args = arguments(kernels.random, 64, heads=4, length=5)[:2]
    (site,) = rewritten(project, *args)[0].sites
    assert site.fused and reason in site.reason
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    with rewrites_only():
        judge.check("bufops", project, args)


@pytest.mark.parametrize(("heads", "stored"), [(64, True), (2, False)])
def test_cosines_that_many_heads_read_are_stored_once(heads, stored):
    def rotate(q, angles):
        return rotate_half(q, angles.cos().to(q.dtype), angles.sin().to(q.dtype))

    _, (graph,) = rewritten(rotate, kernels.random(heads, 1024, 64), torch.randn(1024, 64))
    assert outline(graph).count("force_stride_order") == 2 * stored


def test_so_are_the_reciprocals_of_scales_that_have_another_use():
    def dequantize(x, maxima):
        scales = maxima.log2().floor().exp2()
        return x * scales.reciprocal().T, scales

    _, (graph,) = rewritten(dequantize, kernels.random(2048, 2048), torch.rand(1, 2048))
    assert "reciprocal inductor_force_stride_order" in outline(graph)


@pytest.mark.parametrize(("size", "heads"), [(128, 3), pytest.param(256, 1, marks=pytest.mark.slow)])
def test_a_layer_norm_and_interleaved_rope_take_two_passes(random, size, heads):
    def project(x, w, cos, sin, gain):
        normed = F.layer_norm(F.linear(x, w).unflatten(-1, (-1, size)), (size,), gain).transpose(1, 2)
        return every_other(normed.float(), cos.float(), sin.float()).to(x.dtype)

    with mock.patch.object(Plan, "run", autospec=True, side_effect=Plan.run) as run:
        (name,) = check_fused(project, (*arguments(random, size, heads, length=70), random(size)))
    assert "stack" in name and run.call_args.args[0].launches[0].config.two_passes
