"""Softmaxes that are written out, and grouped queries with an axis of their own."""

from unittest import mock

import pytest
import torch
from attention_support import INF, check_compiled, declined_because, positions, qkv, sdpa
from support.kernels import random

from torch_bufops.ops import attention_fused

slow = pytest.mark.slow


def scores_of(q, k):
    return q @ k.mT * 0.125


def maximum_first(q, k, v):
    scores = scores_of(q, k)
    return (scores - scores.amax(-1, keepdim=True).detach()).softmax(-1) @ v


def exp_and_sum(q, k, v):
    scores = scores_of(q, k).to(torch.promote_types(q.dtype, torch.float32))
    powers = torch.exp(scores - scores.max(-1, keepdim=True)[0])
    return (powers / powers.sum(-1, keepdim=True)).to(v.dtype) @ v


def without_keepdim(q, k, v):
    scores = scores_of(q, k)
    scores -= scores.detach().amax(3)[..., None]
    powers = scores.exp()
    return powers / powers.sum(3).unsqueeze(3) @ v


@pytest.mark.parametrize("fn", [exp_and_sum, maximum_first, pytest.param(without_keepdim, marks=slow)])
def test_softmaxes(device, fn):
    check_compiled(fn, qkv(device, batch=2, grad=True))


def maximum_of_columns(q, k, v):
    scores = scores_of(q, k)
    return (scores - scores.amax(-2, keepdim=True)).softmax(-1) @ v


def maximum_along_the_keys(q, k, v):
    scores = scores_of(q, k)[0, 0]
    return (scores - scores.amax(-1)).softmax(-1) @ v[0, 0]


def sum_detached(q, k, v):
    scores = scores_of(q, k)
    powers = (scores - scores.amax(-1, keepdim=True)).exp()
    return powers / powers.sum(-1, keepdim=True).detach() @ v


def exp_unguarded(q, k, v):
    powers = scores_of(q, k).exp()
    return powers / powers.sum(-1, keepdim=True) @ v


def shared_differently(q, k, v):
    return scores_of(q[:, None].expand(-1, 2, -1, -1, -1), k[:, None]).softmax(-1) @ v[:, :, None]


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (maximum_of_columns, "broadcasts or reduces"),
        (maximum_along_the_keys, ""),
        (sum_detached, ""),
        (exp_unguarded, "can overflow"),
        (shared_differently, "different axes"),
    ],
)
def test_look_alikes_are_left(device, fn, reason):
    assert reason in declined_because(fn, *qkv(device, 16, grad=True))


def broadcast_keys(q, k, v, bias):
    i, j = positions(q, k)
    scores = scores_of(q.unflatten(1, (2, 3)), k[:, :, None]).masked_fill(j > i, -INF)
    return (scores.softmax(-1) @ v[:, :, None]).flatten(1, 2)


def members_first(q, k, v, bias):
    scores = torch.einsum("bghqd,bhkd->bghqk", q.unflatten(1, (3, 2)), k) * 0.125 + bias[:3, None]
    return torch.einsum("bghqk,bhkd->bqghd", scores.softmax(-1), v)


def softmax_over_all_heads(q, k, v, bias):
    scores = scores_of(q.unflatten(1, (2, 3)), k[:, :, None]).flatten(1, 2) + bias
    return scores.softmax(-1).unflatten(1, (2, 3)) @ v[:, :, None]


@pytest.mark.parametrize(
    "fn", [broadcast_keys, *(pytest.param(fn, marks=slow) for fn in (members_first, softmax_over_all_heads))]
)
def test_grouped_queries_as_a_fifth_axis(device, fn):
    args = (*qkv(device, batch=2, heads=6, key_heads=2, grad=True), random(6, 1, 150, device=device))
    with mock.patch.object(attention_fused, "attend", wraps=attention_fused.attend) as attend:
        check_compiled(fn, args)
    assert {call.args[1].k.shape[1] for call in attend.call_args_list} == {2}


@slow
@pytest.mark.parametrize("fn", [maximum_first, lambda q, k, v: sdpa(q, k, v, is_causal=True)], ids=["written", "call"])
def test_keys_wider_than_values(device, fn):
    check_compiled(fn, qkv(device, size=192, value_size=128, grad=True))
