"""A router's steps as operators, for the backend. They stand where autograd is done.

`bufops::_top_k` is `torch.topk` along a short last axis. `bufops::_counting_sort` sorts integers below `bins`, and
gives the `Results` of its kernel.
"""

import torch

from ..kernels.counting_sort.template import sort_by_counting
from ..kernels.top_k.template import find_top_k
from ..runtime.native import operators

Tensor = torch.Tensor

_library = torch.library.Library("bufops", "FRAGMENT")
_library.define("_counting_sort(Tensor keys, int bins) -> (Tensor, Tensor, Tensor, Tensor)")
top_k, counting_sort = operators._top_k.default, operators._counting_sort.default


def _top_k(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = (*scores.shape[:-1], k)
    values, indices = scores.new_empty(shape), scores.new_empty(shape, dtype=torch.int64)
    find_top_k(scores.reshape(-1, scores.shape[-1]), values.view(-1, k), indices.view(-1, k))
    return values, indices


def _new_sort_results(keys: Tensor, bins: int) -> tuple[Tensor, ...]:
    kinds = [(keys.shape[0], torch.int64)] * 2 + [(bins, torch.int32)] * 2
    return tuple(keys.new_empty(size, dtype=dtype) for size, dtype in kinds)


def _counting_sort(keys: Tensor, bins: int) -> tuple[Tensor, ...]:
    results = _new_sort_results(keys, bins)
    sort_by_counting(keys.contiguous(), *results)
    return results


_library.impl("_top_k", _top_k, "CompositeExplicitAutograd")
_library.impl("_counting_sort", _counting_sort, "CompositeExplicitAutograd")
torch.library.register_fake(counting_sort, _new_sort_results, lib=_library)
