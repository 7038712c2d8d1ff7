"""How `bufops.precision="fp8"` marks a grouped matmul, so that the passes for experts still see a plain one."""

import torch

from ..runtime.native import operators

Tensor = torch.Tensor

_library = torch.library.Library("bufops", "FRAGMENT")
# The same offsets. Each grouped matmul that takes them is to run in FP8, and so are those that autograd derives.
_library.define("_fp8_offsets(Tensor offsets) -> Tensor")
_library.define("_fp8_grouped_mm(Tensor x, Tensor weights, Tensor offsets) -> Tensor")
fp8_offsets, fp8_grouped_mm = operators._fp8_offsets.default, operators._fp8_grouped_mm.default


def _grouped_mm(x: Tensor, weights: Tensor, offsets: Tensor) -> Tensor:
    return torch.nn.functional.grouped_mm(x, weights, offs=fp8_offsets(offsets))


_library.impl("_fp8_offsets", lambda offsets: offsets.clone(), "CompositeExplicitAutograd")
torch.library.register_fake(fp8_offsets, lambda offsets: torch.empty_like(offsets), lib=_library)
_library.impl("_fp8_grouped_mm", _grouped_mm, "CompositeImplicitAutograd")
