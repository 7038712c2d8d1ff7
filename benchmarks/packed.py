"""Four small blocks on packed documents, as pretraining code writes them."""

import itertools
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.attention.varlen import varlen_attn

WIDTH, HEAD_SIZE = 1024, 128


def document_lengths(total, mean=1500):
    cuts = (torch.rand(total, generator=torch.Generator().manual_seed(0)) < 1 / mean).nonzero().flatten().tolist()
    return [stop - start for start, stop in itertools.pairwise([0, *cuts, total])]


def through_flex(length, device):
    """Causal attention within each document, on [length, heads, size]."""
    document = torch.repeat_interleave(torch.tensor(document_lengths(length), device=device))
    blocks = torch.compile(create_block_mask)(
        lambda b, h, i, j: (j <= i) & (document[i] == document[j]), None, None, length, length, device
    )
    fused = torch.compile(flex_attention)  # in eager, its scores would not fit

    def attend(*qkv):
        return fused(*(each.transpose(0, 1)[None] for each in qkv), block_mask=blocks).squeeze(0).transpose(0, 1)

    return attend


def through_varlen(length, device):
    lengths = document_lengths(length)
    ends = torch.tensor([0, *itertools.accumulate(lengths)], device=device, dtype=torch.int32)
    longest = max(lengths)
    return partial(varlen_attn, cu_seq_q=ends, cu_seq_k=ends, max_q=longest, max_k=longest, window_size=(-1, 0))


class Block(torch.nn.Module):
    def __init__(self, attend):
        super().__init__()
        self.attend = attend
        self.qkv, self.out, self.up, self.down = (
            torch.nn.Linear(a * WIDTH, b * WIDTH, bias=False) for a, b in ((1, 3), (1, 1), (1, 4), (4, 1))
        )

    def forward(self, x):
        qkv = self.qkv(F.rms_norm(x, (WIDTH,))).unflatten(1, (3, -1, HEAD_SIZE)).unbind(1)
        x = x + self.out(self.attend(*qkv).flatten(1))
        return x + self.down(self.up(F.rms_norm(x, (WIDTH,))).relu().square())


class Model(torch.nn.Module):
    def __init__(self, attention, length, device, layers=4):
        super().__init__()
        attend = {"flex": through_flex, "varlen": through_varlen}[attention](length, device)
        self.blocks = torch.nn.Sequential(*(Block(attend) for _ in range(layers))).to(device, torch.bfloat16)

    def forward(self, x):
        return (self.blocks(x),)
