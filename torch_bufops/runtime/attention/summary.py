"""Summarize a mask by blocks, for any number of attention calls to share."""

from functools import cache

import torch

from ...kernels.attention.summary import SUMMARY_FIELDS, Extent
from ...kernels.hopper import BAND_ROWS
from ..launch import new_route
from ..native import operators
from ..views import View, ceil_div
from .plan import summary_plan


def summarize(mask: torch.Tensor, queries: int, keys: int, finite_hides: bool, keep_empty_rows: bool) -> torch.Tensor:
    """`mask` has four dimensions. See kernels/attention/summary.py for the result."""
    for axis in (0, 1):
        if mask.stride(axis) == 0 and mask.shape[axis] > 1:
            once = summarize(mask.narrow(axis, 0, 1), queries, keys, finite_hides, keep_empty_rows)
            return once.expand(*mask.shape[:2], -1, -1).contiguous()
    bands = ceil_div(queries, BAND_ROWS) + ceil_div(keys, BAND_ROWS)
    summary = mask.new_empty((*mask.shape[:2], bands, SUMMARY_FIELDS.value), dtype=torch.int32)
    if not (summary.numel() and queries and keys):
        return summary.zero_()
    route = _route(queries, keys, finite_hides, keep_empty_rows)
    if not operators._launch_known.default(route, (mask, summary)):
        plan = summary_plan(View.of(0, mask), View.of(1, summary), Extent(queries, keys), finite_hides, keep_empty_rows)
        plan.run(route, (mask, summary))
    return summary


@cache
def _route(*arguments: int) -> int:
    return new_route()
