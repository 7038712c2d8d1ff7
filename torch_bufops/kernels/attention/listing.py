"""The host's side of block lists: the launch that prepares them, and their meaning in PyTorch's operators."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...runtime.launch import Launch, Pointer, Wide
from ...runtime.views import View, ceil_div
from .config import LIST_BLOCK, Config, Tiling
from .lists import HEADER, Geometry, Lists, bufops_attention_list_blocks

Tensor = torch.Tensor
LIST_TENSORS = 4  # for each direction: the counts and indices of the partial blocks, and then of the full ones


@dataclass(frozen=True)
class Listing:
    """The lists of one launch. Counts are [batch, head, row, 1], and indices [batch, head, row, entry]."""

    given: Sequence[View]
    block_size: Sequence[int]  # rows and columns, which are multiples of LIST_BLOCK
    rows: int
    columns: int
    workspace: int
    start: int  # of its part of the workspace, in words

    @property
    def geometry(self) -> Geometry:
        down, across = (ceil_div(size, LIST_BLOCK) for size in map(min, self.block_size, (self.rows, self.columns)))
        return Geometry(min(view.shape[2] for view in self.given), down, across, self.columns)

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the records."""
        entries = (self.given[1].shape[3] + self.given[3].shape[3]) * self.geometry.blocks_in_entry
        return *self.given[0].shape[:2], ceil_div(self.rows, LIST_BLOCK), HEADER.value + entries

    @property
    def end(self) -> int:
        return self.start + 1 + math.prod(self.shape[:3]) * (1 + self.shape[3])

    @property
    def lists(self) -> Lists:
        offsets = self.start + 1 + math.prod(self.shape[:3]), self.start + 1, self.start
        pointers = (Pointer(View(self.workspace, torch.int32, (1,), (1,), offset=each), False) for each in offsets)
        return Lists._make((*pointers, *self.shape))

    def launch(self, config: Config) -> Launch:
        given = [(Pointer(view, False), *map(Wide, view.strides), view.shape[3]) for view in self.given]
        arguments = (tuple(given[:2]), tuple(given[2:])), self.geometry, self.lists
        direction = Config(Tiling(2, LIST_BLOCK, 1), 0, gradients="kv" if config.by_keys else "")
        return Launch(bufops_attention_list_blocks, (math.prod(self.shape[:3]), 1, 1), arguments, direction)


def listed_positions(counts: Tensor, indices: Tensor, block_size: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Which of the scores, of this shape, lie in a listed block."""
    row, column = (torch.arange(size, device=counts.device) for size in shape[2:])
    is_entry = torch.arange(indices.shape[3], device=counts.device) < counts
    blocks = torch.arange(ceil_div(shape[3], block_size[1]), device=counts.device)
    listed = ((indices[..., None] == blocks) & is_entry[..., None]).any(3)
    by_head = listed.expand(*shape[:2], -1, -1)
    return by_head[:, :, row // block_size[0]][..., column // block_size[1]]


def lists_of(partial: Tensor, full: Tensor) -> list[Tensor]:
    """The lists by queries, and then by keys, of two boolean [batch, head, query block, key block] tensors."""
    return [
        tensor.int()
        for blocks in (partial, full, partial.mT, full.mT)
        for tensor in (blocks.sum(3, keepdim=True), blocks.int().argsort(dim=3, descending=True, stable=True))
    ]
