"""Softmax statistics of rows too wide for a tile: gathered for each group of columns, then joined."""

import torch

from ..epilogue.builder import Builder, Value

Tensor = torch.Tensor


def statistics_outputs(
    build: Builder, scores: Value, dtype: torch.dtype, batch: str = ""
) -> list[tuple[torch.dtype, str, list[Value]]]:
    """The scores, and what `join_exponential_sums` takes: of the rounded scores, which are all that a reader has."""
    statistics = build.exponential_sum(build.rounded(scores, dtype))
    return [(dtype, batch + "mn", [scores]), *((torch.float32, batch + "gm", [each]) for each in statistics)]


def join_exponential_sums(tops: Tensor, sums: Tensor, scale: float = 1) -> tuple[Tensor, Tensor]:
    """From [..., groups, rows] to [..., rows]: the maximum, and the sum of `exp(scale * (x - maximum))`."""
    top = tops.amax(-2, keepdim=True)
    exponents = tops - top.masked_fill(top.isinf(), 0)
    return top.squeeze(-2), (sums * (exponents if scale == 1 else exponents * scale).exp()).sum(-2)
