"""Dropout of attention's weights. Whether one is kept is a hash of its head's seed, its query and its key.

So forward and both kinds of backward launch agree, whatever their tilings, and no mask is stored.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from .schedule import BAND

STEP = gl.constexpr(0x9E3779B9)  # 2**32 over the golden ratio, which spreads neighbouring positions apart
FIRST_FACTOR, SECOND_FACTOR = gl.constexpr(0x85EBCA6B), gl.constexpr(0xC2B2AE35)  # of MurmurHash3's finalizer
_WORD = 2**32 - 1


def draw_seeds(q: torch.Tensor) -> torch.Tensor:
    """From PyTorch's generator, which checkpoints restore and CUDA graphs advance."""
    return torch.randint(2**62, (*q.shape[:2], 1, 1), device=q.device)


def threshold_and_factor(probability: float) -> tuple[int, float]:
    """A weight is kept if 31 bits of its hash reach the threshold, and is then multiplied by the factor."""
    return min(round(probability * 2**31), 2**31 - 1), 1 / (1 - probability) if probability < 1 else 0.0


def reference_factors(seeds: torch.Tensor, queries: int, keys: int, probability: float) -> torch.Tensor:
    """What `survivors` and the factor do to each weight, in PyTorch's operators."""

    def scrambled(word: torch.Tensor) -> torch.Tensor:
        word = word & _WORD
        word = (word ^ word >> 16) * FIRST_FACTOR.value & _WORD
        return (word ^ word >> 13) * SECOND_FACTOR.value & _WORD

    rows, columns = (torch.arange(size, device=seeds.device) * STEP.value for size in (queries, keys))
    threshold, factor = threshold_and_factor(probability)
    return (scrambled(scrambled(seeds + rows[:, None]) + (seeds >> 32) + columns) >> 1 >= threshold) * factor


@gluon.jit
def _scrambled(word: gl.tensor) -> gl.tensor:
    word = (word ^ word >> 16) * FIRST_FACTOR
    return (word ^ word >> 13) * SECOND_FACTOR


@gluon.jit
def survivors(dropout: gl.tuple, origin: gl.tuple, CONFIG: gl.constexpr) -> gl.tensor:
    """Which weights of a band's block are kept. `dropout` is the seeds, their two strides, threshold and factor."""
    seeds, batch_stride, head_stride, threshold, _ = dropout
    batch, head, row, column = origin
    LAYOUT: gl.constexpr = bl.accumulator_layout(CONFIG.tiling.block)
    seed = gl.load(seeds + batch * batch_stride + head * head_stride)
    rows = (row + gl.arange(0, BAND, gl.SliceLayout(1, LAYOUT))).to(gl.uint32)[:, None] * STEP
    columns = (column + gl.arange(0, CONFIG.tiling.block, gl.SliceLayout(0, LAYOUT))).to(gl.uint32)[None, :] * STEP
    if CONFIG.by_keys:
        queries, keys = columns, rows
    else:
        queries, keys = rows, columns
    words = _scrambled(_scrambled(seed.to(gl.uint32) + queries) + (seed >> 32).to(gl.uint32) + keys)
    return words >> 1 >= threshold.to(gl.uint32)
