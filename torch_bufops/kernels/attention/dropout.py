"""Dropout of attention's weights. Whether one is kept is a function of its head's seed, its query and its key.

So forward and both kinds of backward launch agree, whatever their tilings, and no mask is stored.

A hash for each weight would cost more than the softmax. So 16 queries by 16 keys form a group, chosen so that a thread
holds a single group of each 64 columns whether its rows are queries or keys. The group's hash seeds a multiplicative
congruential generator, and each weight takes another of its outputs, for one multiplication by a constant.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ... import language as bl
from .schedule import BAND

STEP = gl.constexpr(0x9E3779B9)  # 2**32 over the golden ratio, which spreads neighbouring positions apart
FIRST_FACTOR, SECOND_FACTOR = gl.constexpr(0x85EBCA6B), gl.constexpr(0xC2B2AE35)  # of MurmurHash3's finalizer
MEMBER_BITS = gl.constexpr(0b111001)  # of a position: those that differ within a group
KEY_MULTIPLIER = gl.constexpr(0x93D765DD)
QUERY_MULTIPLIER = gl.constexpr(pow(KEY_MULTIPLIER.value, 67, 2**32))  # skips the outputs that the keys take
_WORD = 2**32 - 1


def draw_seeds(q: torch.Tensor, build: Callable[..., Any] = operator.call) -> Any:
    """From PyTorch's generator, which checkpoints restore and CUDA graphs advance.

    `build` may add the call to a graph. A Python function in its place would turn AOTAutograd's cache off.
    """
    return build(torch.ops.aten.randint.default, 2**62, [*q.shape[:2], 1, 1], device=q.device)


def threshold_and_factor(probability: float) -> tuple[int, float]:
    """A weight is kept if its random word reaches twice the threshold, and is then multiplied by the factor."""
    return min(round(probability * 2**31), 2**31 - 1), 1 / (1 - probability) if probability < 1 else 0.0


def reference_factors(seeds: torch.Tensor, queries: int, keys: int, probability: float) -> torch.Tensor:
    """What `survivors` and the factor do to each weight, in PyTorch's operators."""

    def scrambled(word: torch.Tensor) -> torch.Tensor:
        word = word & _WORD
        word = (word ^ word >> 16) * FIRST_FACTOR.value & _WORD
        word = (word ^ word >> 13) * SECOND_FACTOR.value & _WORD
        return word ^ word >> 16

    def groups(count: int) -> torch.Tensor:
        return (torch.arange(count, device=seeds.device) & ~MEMBER_BITS.value) * STEP.value

    def powers(count: int, multiplier: int) -> torch.Tensor:
        return seeds.new_tensor([pow(multiplier, position & MEMBER_BITS.value, 2**32) for position in range(count)])

    words = scrambled(scrambled(seeds + groups(queries)[:, None]) + (seeds >> 32) + groups(keys)) | 1
    words = words * powers(queries, QUERY_MULTIPLIER.value)[:, None] * powers(keys, KEY_MULTIPLIER.value) & _WORD
    threshold, factor = threshold_and_factor(probability)
    return (words >= 2 * threshold) * factor


@gluon.jit
def _scrambled(word: gl.tensor) -> gl.tensor:
    word = (word ^ word >> 16) * FIRST_FACTOR
    word = (word ^ word >> 13) * SECOND_FACTOR
    return word ^ word >> 16


@gluon.constexpr_function
def _power(multiplier: int, exponent: int) -> int:
    return pow(multiplier, exponent, 2**32)


@gluon.jit
def _group_and_power(start: gl.tensor, offsets: gl.tensor, MULTIPLIER: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Of the positions `start + offsets`, where `start` is a multiple of their count.

    The two stay apart, so that the compiler finds a thread's offsets in few groups, and their powers constant.
    """
    start, offsets = start.to(gl.uint32), offsets.to(gl.uint32)
    power = gl.full_like(offsets, 1)
    for bit in gl.static_range(6):
        if MEMBER_BITS >> bit & 1:
            holder = offsets if 1 << bit < offsets.numel else start
            power *= gl.where(holder & 1 << bit != 0, gl.cast(_power(MULTIPLIER, 1 << bit), gl.uint32), 1)
    return ((start ^ start & MEMBER_BITS) + (offsets ^ offsets & MEMBER_BITS)) * STEP, power


@gluon.jit
def survivors(dropout: gl.tuple, origin: gl.tuple, CONFIG: gl.constexpr) -> gl.tensor:
    """Which weights of a band's block are kept. `dropout` is the seeds, their two strides, threshold and factor."""
    seeds, batch_stride, head_stride, threshold, _ = dropout
    batch, head, row, column = origin
    LAYOUT: gl.constexpr = bl.accumulator_layout(CONFIG.tiling.block)
    seed = gl.load(seeds + batch * batch_stride + head * head_stride)
    rows = gl.arange(0, BAND, gl.SliceLayout(1, LAYOUT))[:, None]
    columns = gl.arange(0, CONFIG.tiling.block, gl.SliceLayout(0, LAYOUT))[None, :]
    rows, row_powers = _group_and_power(row, rows, KEY_MULTIPLIER if CONFIG.by_keys else QUERY_MULTIPLIER)
    columns, powers = _group_and_power(column, columns, QUERY_MULTIPLIER if CONFIG.by_keys else KEY_MULTIPLIER)
    queries, keys = (columns, rows) if CONFIG.by_keys else (rows, columns)
    words = _scrambled(_scrambled(seed.to(gl.uint32) + queries) + (seed >> 32).to(gl.uint32) + keys) | 1
    return words * row_powers * powers >= threshold.to(gl.uint32) * 2


@gluon.jit
def dropped(weights: gl.tensor, survives: gl.tensor, dropout: gl.tuple) -> gl.tensor:
    """With a literal zero, the compiler would round the weights singly, choose, and then pack them in pairs."""
    return gl.where(survives, weights, dropout[4] * 0.0)
