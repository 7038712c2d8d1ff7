"""The forward kernels whose tiles overlap. The tuner times them beside the usual ones where a tile has few steps."""

import pytest
import torch
from attention_support import check_op, qkv, winning
from support.kernels import random
from test_flex_attention import alibi, backward_on_the_cpu, check_flex, documents  # noqa: F401

from torch_bufops.kernels.attention.problem import Problem
from torch_bufops.kernels.attention.template import AttentionTemplate
from torch_bufops.ops.attention import standard_variant
from torch_bufops.ops.attention_fused import forward_operands
from torch_bufops.runtime.tuning import Policy

slow = pytest.mark.slow


@pytest.fixture
def tiling(request):
    with winning(getattr(request, "param", "overlaps")) as winners:
        yield
    assert winners, "no such kernel fits"


def template_for(queries, keys, size=64, window=(None, None)):
    tensors = forward_operands(*qkv("meta", queries, keys, size=size), (), (), heads_inner=True)
    variant, _ = standard_variant(torch.bfloat16, 0.125, None, window, None)
    return AttentionTemplate(Problem.of(variant, tensors), Policy())


def test_they_are_timed_only_where_tiles_are_short():
    def is_offered(*sizes, **options):
        return any(choice.each[0].overlaps for choice in template_for(*sizes, **options).candidates())

    assert is_offered(197, 197) and is_offered(4096, 512, size=128) and is_offered(4096, 4096, window=(256, 0))
    assert not is_offered(4096, 4096) and not is_offered(4096, 4096, window=(None, 0)) and not is_offered(1, 512)


@pytest.mark.parametrize(
    ("tiling", "size"),
    [("overlaps", 64), pytest.param("overlaps", 128, marks=slow), pytest.param("tiles_ahead", 64, marks=slow)],
    indirect=["tiling"],
)
def test_lengths(device, tiling, size):
    """Tiles of one step and of many, a band past the end, and blocks with one tile or with several."""
    for queries, keys, heads in [(197, 197, 6), (300, 100, 4), (130, 700, 4), (70, 300, 2)]:
        for is_causal in (False, True):
            check_op(*qkv(device, queries, keys, heads=heads, key_heads=2, size=size), is_causal=is_causal)


@slow
@pytest.mark.parametrize("size", [64, 128])
def test_tiles_that_see_nothing(device, tiling, size):
    """They come first in a block, and between others."""
    check_op(*qkv(device, 700, 200, heads=3, size=size, dtype=torch.float16), window=(70, 30))


@slow
def test_backward_follows_masks_and_sinks(device, tiling):
    mask = torch.arange(330, device=device) < torch.tensor([330, 0, 140], device=device).view(3, 1, 1, 1)
    check_op(*qkv(device, 300, 330, batch=3, grad=True), mask, random(2, device=device, grad=True))


@slow
def test_dropout_drops_the_same_weights(device):
    args = qkv(device, 300, heads=4)

    def attend():
        torch.manual_seed(0)
        return torch.ops.bufops.attention(*args, dropout_p=0.3)

    with winning("overlaps") as winners:
        overlapping = attend()
    assert winners
    torch.testing.assert_close(overlapping, attend(), rtol=2**-7, atol=0)


def test_nan_stays_in_its_tile(device, tiling):
    """The next tile's first product overwrites what this one leaves."""
    q, k, v = qkv(device, 130, 100, heads=8)
    v[0, ::3, 5] = torch.nan
    check_op(q, k, v)


@slow
@pytest.mark.parametrize("size", [64, 128])
@torch._inductor.config.patch(fx_graph_cache=False)
def test_under_block_lists(device, tiling, size):
    within_documents = documents(device, 600)

    def mask(b, h, i, j):
        return within_documents(b, h, i, j) & (i // 128 != 2)

    check_flex(qkv(device, 600, heads=3, size=size), alibi(device, 3), mask)


@slow
@pytest.mark.parametrize("size", [64, 128])
def test_their_products_are_not_serialized(size):
    template = template_for(197, 197, size)
    for choice in template.candidates():
        (launch,) = template.plan(choice).launches
        assert launch.fits and "serialized" not in launch.binary.assembler_log
