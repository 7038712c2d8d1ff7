"""Inputs as models lay them out, and checks that our attention kernels really ran."""

import contextlib
import itertools
from functools import partial
from unittest import mock

import torch
from support import judge
from support.graphs import run_dynamo_passes
from support.kernels import check_values, kernels_run, random

from torch_bufops.backend.options import split_options
from torch_bufops.backend.report.sites import recording
from torch_bufops.kernels.attention import call
from torch_bufops.kernels.attention.template import AttentionTemplate
from torch_bufops.kernels.decode.attention_plan import DECODING_KERNEL

sdpa = torch.nn.functional.scaled_dot_product_attention
FORWARD, BACKWARD = "bufops_attention", "bufops_attention_backward"
SUMMARY = "bufops_attention_summarize_queries"
INF = float("inf")


def qkv(device, queries=150, keys=None, *, batch=1, heads=2, key_heads=None, size=64, value_size=None, **options):
    """[batch, length, heads, size] in memory."""
    keys, key_heads = queries if keys is None else keys, key_heads or heads
    shapes = (queries, heads, size), (keys, key_heads, size), (keys, key_heads, value_size or size)
    return tuple(
        random(batch, *shape, device=device, **options)
        .transpose(1, 2)
        .detach()
        .requires_grad_(options.get("grad", False))
        for shape in shapes
    )


def positions(q, k):
    return torch.arange(q.shape[-2], device=q.device)[:, None], torch.arange(k.shape[-2], device=k.device)


@contextlib.contextmanager
def winning(field):
    """Inside, the first candidate that fits and whose tiling has this field set is the only one. Yields those."""
    candidates, key, winners = AttentionTemplate.candidates, AttentionTemplate.key.func, set()

    def only_that(template):
        choices = candidates(template)
        suiting = (choice for choice in choices if getattr(choice.each[0], field) and template.plan(choice).fits)
        winners.update(winner := list(itertools.islice(suiting, 1)))
        return winner or choices

    call._dispatcher.cache_clear()
    with (
        mock.patch.object(AttentionTemplate, "candidates", only_that),
        mock.patch.object(AttentionTemplate, "key", property(lambda template: (key(template), field))),
    ):
        yield winners
    call._dispatcher.cache_clear()


def expect_kernels(names, args):
    assert {FORWARD, DECODING_KERNEL}.intersection(names)
    assert (BACKWARD in names) == any(torch.is_tensor(each) and each.requires_grad for each in args)


def check_compiled(fn, *calls, **options):
    """Judge `fn` under the backend. Returns every launch of ours."""
    if calls[0][0].is_cuda:
        judge.check("bufops", fn, *calls, **options)  # tuning launches kernels too
    with kernels_run(calls[0][0].device) as names:
        judge.check("bufops", fn, *calls, **options)
    expect_kernels(names, calls[0])
    return names


def written_out(
    q, k, v, attn_mask=None, sinks=None, *, is_causal=False, scale=None, softcap=None, window=(-1, -1), factors=1
):
    k, v = (each.repeat_interleave(q.shape[1] // k.shape[1], 1) for each in (k, v))
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = (scores / softcap).tanh() * softcap
    if attn_mask is not None:
        scores = scores.masked_fill(~attn_mask, -INF) if attn_mask.dtype == torch.bool else scores + attn_mask
    i, j = positions(q, k)
    left, right = (2**30 if side < 0 else side for side in window)
    scores = scores.masked_fill((j < i - left) | (j > i + (0 if is_causal else right)), -INF)
    if sinks is not None:
        scores = torch.cat([scores, sinks[..., None, None].expand(*scores.shape[:-1], 1)], -1)
    empty = (scores == -INF).all(-1, keepdim=True)
    weights = scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)[..., : k.shape[2]]
    return (weights * factors).to(v.dtype) @ v


def check_op(*args, fused=True, **options):
    names = check_values(partial(torch.ops.bufops.attention, **options), partial(written_out, **options), args)
    if fused:
        expect_kernels(names, args)
    else:
        assert not names
    return names


def declined_because(fn, *args):
    """Check that the rewrites leave `fn` alone. Returns the reason, if they took it for attention."""

    def only_rewrites(module, inputs):
        run_dynamo_passes(module, split_options({})[0])
        assert "bufops" not in module.code
        return module.forward

    with recording() as record:
        judge.compile_fresh(fn, only_rewrites)(*args)
    (note,) = {*record.unfused_attention, *(site.reason for site in record.sites)} or {""}
    return note
