"""`bufops::_indexed_mm`: row `i` of `a` times `table[index[i]]`. It stands in a graph only while regions grow."""

import torch

from ..runtime.native import operators

_library = torch.library.Library("bufops", "FRAGMENT")
_library.define("_indexed_mm(Tensor a, Tensor table, Tensor index) -> Tensor")
indexed_mm = operators._indexed_mm.default


def by_copying(a: torch.Tensor, table: torch.Tensor, index: torch.Tensor) -> torch.Tensor:
    return torch.bmm(a.unsqueeze(1), table[index]).squeeze(1)


_library.impl("_indexed_mm", by_copying, "CompositeExplicitAutograd")
