"""Inputs as models lay them out, and checks that our attention kernels really ran."""

import torch
from support import judge
from support.kernels import kernels_run, random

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
