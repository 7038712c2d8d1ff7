"""The backward pass that adds up the queries' gradients by atomics."""

import itertools

import pytest
import torch
from attention_support import check_op, qkv
from test_flex_attention import backward_on_the_cpu, check_flex, documents  # noqa: F401

from torch_bufops.kernels.attention import call
from torch_bufops.kernels.attention.template import AttentionTemplate

ROUNDING = "bufops_attention_round_queries"
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def five_products_win(monkeypatch):
    candidates, key = AttentionTemplate.candidates, AttentionTemplate.key.func

    def only_five(template):
        choices = candidates(template)
        five = (choice for choice in choices if choice.each[0].adds_queries and template.plan(choice).fits)
        return list(itertools.islice(five, 1)) or choices

    monkeypatch.setattr(AttentionTemplate, "candidates", only_five)
    monkeypatch.setattr(AttentionTemplate, "key", property(lambda template: (key(template), "five")))
    call._dispatcher.cache_clear()
    yield
    call._dispatcher.cache_clear()


@pytest.mark.parametrize(
    ("queries", "keys", "size", "options"),
    [
        (330, 270, 64, {"is_causal": True}),
        pytest.param(330, 330, 128, {"is_causal": True}, marks=slow),
        pytest.param(130, 530, 40, {}, marks=slow),
        pytest.param(530, 130, 96, {"window": (200, 70), "softcap": 5.0}, marks=slow),
    ],
)
def test_gradients(device, queries, keys, size, options):
    assert ROUNDING in check_op(*qkv(device, queries, keys, heads=4, key_heads=2, size=size, grad=True), **options)


@slow
def test_keys_past_the_end_add_nothing(device):
    """They score 0, which is far above every real score."""
    q, k, v = qkv(device, 200, 130, size=128, grad=True)
    q.detach()[..., 0], k.detach()[..., 0] = 40, -40
    gradients = torch.autograd.grad(torch.ops.bufops.attention(q, k, v).sum(), (q, k, v))
    assert all(each.isfinite().all() for each in gradients)


@slow
@pytest.mark.parametrize("size", [64, 128])
def test_under_block_lists(device, size):
    args = qkv(device, 424, heads=2, key_heads=1, size=size, grad=True)
    assert ROUNDING in check_flex(args, mask_mod=documents(device, 424))


@slow
def test_deterministic_mode_takes_seven(device, deterministic):
    assert ROUNDING not in check_op(*qkv(device, 200, grad=True), is_causal=True)
