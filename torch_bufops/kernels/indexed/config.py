"""The compile-time side of an indexed matmul."""

from dataclasses import dataclass
from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..access import Access

RUN = 8  # elements of one load
_LANES, _WARPS = 32, 4


@dataclass(frozen=True)
class Config:
    width: int  # columns of a block, in each N segment
    depth: int  # of one K step
    n_segments: int
    b_transposed: bool  # stored as [N, K]
    a_aligned: bool  # each run of 8 elements along the innermost axis is one load
    b_aligned: bool
    pair_distances: tuple[int, ...]  # between the columns that the epilogue pairs
    inputs: tuple[Access, ...]
    outputs: tuple[Access, ...]
    early: bool  # the first step's weights are loaded while the previous kernel runs

    whole_spans = False


@gluon.constexpr_function
def weight_layout(constants: Any) -> gl.BlockedLayout:
    """Of [columns, K]. Neighbouring threads read neighbouring runs."""
    config = constants.source
    if config.b_transposed:
        lanes = min(_LANES, config.depth // RUN)
        return gl.BlockedLayout([1, RUN], [_LANES // lanes, lanes], [_WARPS, 1], [1, 0])
    lanes = config.width // RUN
    return gl.BlockedLayout([RUN, 1], [lanes, _LANES // lanes], [1, _WARPS], [0, 1])


@gluon.constexpr_function
def epilogue_layout(constants: Any) -> gl.DistributedLinearLayout:
    """Of [1, columns]. A thread holds both columns of each pair."""
    config = constants.source
    bits = [[0, 1 << bit] for bit in range(config.width.bit_length() - 1)]
    registers = [basis for basis in bits if basis[1] in config.pair_distances or basis[1] >= _LANES * _WARPS]
    threads = [basis for basis in bits if basis not in registers] + [[0, 0]] * 7
    return gl.DistributedLinearLayout(registers, threads[:5], threads[5:7], [], [1, config.width])
