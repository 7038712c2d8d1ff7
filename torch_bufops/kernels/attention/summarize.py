"""Summarize a mask by blocks, for any number of attention calls to share."""

import math
from dataclasses import replace
from functools import lru_cache, partial

import torch

from ...runtime.dispatch import Dispatcher
from ...runtime.launch import Launch, Pointer
from ...runtime.plan import Plan
from ...runtime.views import View, ceil_div
from ..hopper import BAND_ROWS
from ..pointers import Extent
from . import summary
from .config import SummaryConfig
from .problem import along_axes, broadcast_strides
from .recipe import HIDING_BIAS

_FLAT_TILES = ((1, 2048), (16, 512))  # one block walks all keys of a few queries, so its steps are long


def summarize(mask: torch.Tensor, queries: int, keys: int, finite_hides: bool, keep_empty_rows: bool) -> torch.Tensor:
    """`mask` has four dimensions. See summary.py for the result."""
    for axis in (0, 1):
        if mask.stride(axis) == 0 and mask.shape[axis] > 1:
            once = summarize(mask.narrow(axis, 0, 1), queries, keys, finite_hides, keep_empty_rows)
            return once.expand(*mask.shape[:2], -1, -1).contiguous()
    entries = allocate_summary(mask, queries, keys)
    if not (entries.numel() and queries and keys):
        return entries.zero_()
    _dispatcher(Extent(queries, keys), finite_hides, keep_empty_rows)(mask, entries)
    return entries


def allocate_summary(mask: torch.Tensor, queries: int, keys: int) -> torch.Tensor:
    bands = ceil_div(queries, BAND_ROWS) + ceil_div(keys, BAND_ROWS)
    return mask.new_empty((*mask.shape[:2], bands, summary.SUMMARY_FIELDS.value), dtype=torch.int32)


@lru_cache(maxsize=1024)
def _dispatcher(extent: Extent, finite_hides: bool, keep_empty_rows: bool) -> Dispatcher:
    return Dispatcher(partial(_plan, extent, finite_hides, keep_empty_rows))


def _plan(extent: Extent, finite_hides: bool, keep_empty_rows: bool, views: tuple[View, ...], _: torch.device) -> Plan:
    mask, entries = views
    side = along_axes(replace(mask, shape=(*mask.shape[:2], *extent), strides=broadcast_strides(mask)))
    boolean = mask.dtype == torch.bool
    hidden = HIDING_BIAS if finite_hides and not boolean else -math.inf
    tile = next((each for each in _FLAT_TILES if extent.rows <= each[0]), (BAND_ROWS, summary.STRIDE.value))
    config = SummaryConfig(side.access, boolean, hidden, keep_empty_rows, tile)
    by_queries, by_keys = ((math.prod(mask.shape[:2]) * ceil_div(size, BAND_ROWS), 1, 1) for size in extent)
    arguments = (Pointer(entries, False), extent)
    return Plan(
        (
            Launch(summary.bufops_attention_summarize_queries, by_queries, (side.by_pointer(), *arguments), config),
            Launch(summary.bufops_attention_summarize_keys, by_keys, arguments, None),
        )
    )
