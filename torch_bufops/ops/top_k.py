"""`bufops::_top_k`: `torch.topk` along a short last axis, for the backend. It stands where autograd is done."""

import torch

from ..kernels.top_k.template import find_top_k
from ..runtime.native import operators
from .fused import library

top_k = operators._top_k.default


def _run(scores: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (*scores.shape[:-1], k)
    values, indices = scores.new_empty(shape), scores.new_empty(shape, dtype=torch.int64)
    find_top_k(scores.reshape(-1, scores.shape[-1]), values.view(-1, k), indices.view(-1, k))
    return values, indices


library.impl("_top_k", _run, "CompositeExplicitAutograd")
