"""A wide or modulated LayerNorm, or a norm with RoPE, runs as one kernel, and so does its backward pass."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import judge
from support.graphs import outline, programs_in, rewrites_only, rewritten
from support.kernels import check_fused, random
from test_heads import adjacent_pairs, as_complex, assigned, assigned_halves, chunks, every_other, rotate_half

from torch_bufops.backend.passes.strips import norms
from torch_bufops.kernels.strips.template import StripTemplate
from torch_bufops.runtime import tuning

ROPES = [rotate_half, chunks, every_other, adjacent_pairs, as_complex, assigned, assigned_halves]
STATISTICS = {"var_mean", "mean", "rsqrt"}
slow = pytest.mark.slow


@pytest.fixture
def narrow_counts_as_wide(monkeypatch):
    monkeypatch.setattr(norms, "HELD_COLUMNS", 16)


def modulated(x, update, conditions):
    """The end of a diffusion transformer's block and the start of the next."""
    gate, scale, shift = (conditions if conditions.dim() == 3 else conditions[:, None]).chunk(3, -1)
    x = x + gate * update
    return x, F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift


def in_float32(x, update, conditions):
    wide = torch.promote_types(x.dtype, torch.float32)
    return tuple(each.to(x.dtype) for each in modulated(x.to(wide), update, conditions.to(wide)))


def twice_modulated(x, update, conditions):
    _, scale, shift = conditions[:, None].chunk(3, -1)
    normed = F.layer_norm(x + update, x.shape[-1:])
    return normed * (1 + scale) + shift, normed * (1 + shift) + scale


def block_arguments(batch=3, length=21, width=72, by_token=False, device="cpu", grad=False):
    shapes = *[(batch, length, width)] * 2, (batch, *[length] * by_token, 3 * width)
    return [random(*shape, device=device, grad=grad) for shape in shapes]


def head_norm(rope, q, gain, cos, sin):
    return rope(F.rms_norm(q, gain.shape, gain, 1e-6).transpose(1, 2), cos, sin)


def across_heads(rope, q, gain, cos, sin):
    gains = gain.repeat(q.shape[2])
    return rope(F.rms_norm(q.flatten(2), gains.shape, gains, 1e-6).view(q.shape), cos[:, None], sin[:, None])


def with_rope(norm, rope):
    return lambda *tensors: norm(rope, *tensors)


def head_arguments(size=64, heads=3, length=37, device="cpu", grad=True):
    leaves = random(2, length, heads, size, device=device, grad=grad), random(size, device=device, grad=grad)
    return *leaves, *(random(length, size, device=device) for _ in "cs")


def interpreted(fn, *calls):
    """Judges `fn`, and returns its graphs."""
    with pytest.MonkeyPatch.context() as patch, rewrites_only() as graphs:
        patch.setenv("BUFOPS_SIMULATE", "1")
        judge.check("bufops", fn, *calls)
    return graphs


def operators(graph):
    return set(outline(graph).split())


@pytest.mark.parametrize("batch", [3, pytest.param(1, marks=slow)])
def test_a_modulated_norm_and_its_gradients(device, batch):
    names = check_fused(modulated, block_arguments(batch, width=1160, device=device, grad=True))
    assert names == ["bufops_finish_column_sums", "bufops_norm"]


@pytest.mark.parametrize(
    ("norm", "rope", "size"),
    [
        (head_norm, rotate_half, 128),
        pytest.param(head_norm, every_other, 48, marks=slow),
        pytest.param(head_norm, chunks, 16, marks=slow),
        pytest.param(across_heads, adjacent_pairs, 24, marks=slow),
        pytest.param(across_heads, rotate_half, 256, marks=slow),
    ],
)
def test_a_norm_with_rope_and_its_gradients(device, norm, rope, size):
    names = check_fused(with_rope(norm, rope), head_arguments(size, device=device))
    assert names == ["bufops_finish_column_sums", "bufops_norm"]


@slow
def test_changing_batches_and_lengths(device):
    calls = [block_arguments(*sizes, width=1160, device=device, grad=True) for sizes in [(3, 21), (2, 40), (5, 2)]]
    assert "bufops_norm" in check_fused(modulated, *calls)


@pytest.mark.usefixtures("narrow_counts_as_wide")
@pytest.mark.parametrize("fn", [modulated, in_float32, twice_modulated])
@pytest.mark.parametrize("batch", [1, 3])
def test_modulation_leaves_no_pass_over_the_rows(fn, batch):
    calls = [block_arguments(batch, length, grad=True) for length in (21, 30)]
    for graph in interpreted(fn, *calls):
        assert len(programs_in(graph)) == 1 and not operators(graph) & {"var_mean", "sum", "sub"}


@pytest.mark.usefixtures("narrow_counts_as_wide")
@pytest.mark.parametrize("fn", [modulated, in_float32])
def test_modulation_for_each_token(fn):
    (graph,) = interpreted(fn, block_arguments(by_token=True))
    assert ("var_mean" in operators(graph)) == (fn is in_float32), "a cast of all three parts is not stored for us"


@pytest.mark.usefixtures("narrow_counts_as_wide")
def test_a_bias_is_summed_over_all_samples():
    def biased(x, update, conditions, bias):
        return modulated(x, update + bias, conditions)

    _, backward = interpreted(biased, [*block_arguments(grad=True), random(72, grad=True)])
    (program,) = programs_in(backward)
    assert [each.port.axes for each in program.sums] == ["bn"] * 4


@pytest.mark.parametrize("norm", [head_norm, across_heads])
@pytest.mark.parametrize("rope", ROPES)
def test_rope_in_every_spelling(norm, rope):
    forward, backward = interpreted(with_rope(norm, rope), head_arguments(32, length=5))
    assert len(programs_in(forward)) == 1 and not operators(forward) & {*STATISTICS, "cat", "neg"}
    (program,) = programs_in(backward)
    assert program.pair_distances and program.sums and not operators(backward) & {"cat", "neg", "slice_scatter"}


def test_rope_with_one_head_a_frozen_gain_and_changing_lengths():
    calls = [head_arguments(heads=1, length=length, grad=False) for length in (5, 9)]
    graphs = interpreted(with_rope(across_heads, rotate_half), *((q.requires_grad_(), *rest) for q, *rest in calls))
    assert [[each.pair_distances for each in programs_in(graph)] for graph in graphs] == [[{32}]] * 4


def test_backward_through_a_concatenation_of_tokens():
    def joint(text, image, gain, cos, sin):
        q = torch.cat([F.rms_norm(each, gain.shape, gain, 1e-6) for each in (text, image)], 1)
        return every_other(q, cos[:, None], sin[:, None])

    image, *others = head_arguments(length=12)
    _, backward = interpreted(joint, (random(2, 5, 3, 64, grad=True), image[:, :7].detach().requires_grad_(), *others))
    assert [each.pair_distances for each in programs_in(backward)] == [{1}] * 2 and "neg" not in operators(backward)


@pytest.mark.usefixtures("narrow_counts_as_wide")
def test_an_input_that_the_graph_overwrites_is_read_first():
    def overwrites(x, update, conditions):
        results = modulated(x, update, conditions)
        update.mul_(2)
        return results

    assert programs_in(interpreted(overwrites, block_arguments())[0])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.layer_norm(x[..., :1024], (1024,)),
        lambda x: F.layer_norm(x.transpose(1, 2), (1100,)),
        lambda x: F.layer_norm(x, (1200,)).amax(1),
    ],
    ids=["narrow", "transposed", "not stored"],
)
def test_what_inductor_does_as_well_stays_with_it(fn):
    _, (graph,) = rewritten(fn, random(1, 1100, 1200))
    assert not programs_in(graph) and "var_mean" in operators(graph)


@pytest.mark.parametrize(
    ("fn", "arguments"),
    [
        (modulated, partial(block_arguments, 5, 7, 1544, grad=True)),
        pytest.param(with_rope(across_heads, rotate_half), partial(head_arguments, 64, 11, 9), marks=slow),
        pytest.param(with_rope(head_norm, rotate_half), partial(head_arguments, 128), marks=slow),
    ],
    ids=["modulated", "rope", "pairs in two tiles"],
)
def test_every_strip(device, fn, arguments, monkeypatch):
    templates = []
    monkeypatch.setattr(tuning, "wins", templates.append)
    rewritten(fn, *arguments())
    assert len(templates) == 2
    for each in templates:
        template = StripTemplate(each.program, each.views, torch.device(device), each.policy)
        assert all(map(template.agrees, template.fallbacks()))
