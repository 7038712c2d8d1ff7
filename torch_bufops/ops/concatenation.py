"""`bufops::_concatenate`: a `cat` into which our kernels store their parts.

It and the matmuls stay functional. Only their lowerings know of the shared memory, from the `Window`s in a node's meta.
"""

from typing import NamedTuple

import sympy
import torch

from ..runtime.native import operators

WINDOWS = "bufops_windows"  # the key in the meta of a `_fused_gemm` node, which holds a window for some of its results


class Window(NamedTuple):
    """Where one part lies in the whole. Its dimensions cover the product's batch, rows and columns in turn."""

    name: str  # of the concatenation
    whole_shape: tuple[sympy.Expr, ...]
    position: int  # among the parts
    shape: tuple[sympy.Expr, ...]
    strides: tuple[sympy.Expr, ...]
    offset: sympy.Expr


def _concatenate(parts: list[torch.Tensor], dim: int, name: str) -> torch.Tensor:
    return torch.cat(parts, dim).contiguous()


_library = torch.library.Library("bufops", "FRAGMENT")
_library.define("_concatenate(Tensor[] parts, int dim, str name) -> Tensor")
_library.impl("_concatenate", _concatenate, "CompositeExplicitAutograd")
concatenate = operators._concatenate.default
