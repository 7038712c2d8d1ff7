"""Weights stored in FP8 or int8, and widened for a 16-bit matmul of few rows. The kernel widens them itself."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from ....epilogue.fp8 import FP8_DTYPES
from ....toolchain.sizes import hint_of
from ..epilogues.regions.nodes import CONVERT, add_call, base_of, example, first_input

STORED_DTYPES = (*FP8_DTYPES, torch.int8)  # both 16-bit floats hold all their values


def before_widening(node: Node) -> Node | None:
    """The 8-bit tensor of which `node` is a float copy."""
    while node.target is CONVERT and example(node).is_floating_point() and example(node).dtype.itemsize > 1:
        node = first_input(node)
        if example(node).dtype in STORED_DTYPES:
            return node
    return None


def stored_dtype(weights: Sequence[Node]) -> torch.dtype | None:
    """The type from which a kernel can widen all these right operands, if there is one."""
    dtypes = set()
    for weight in weights:
        stored = before_widening(base_of(weight))
        lies_alike = stored and str(example(stored).stride()) == str(example(base_of(weight)).stride())
        dtypes.add(example(stored).dtype if stored and lies_alike and hint_of(example(weight).stride(0)) == 1 else None)
    return dtypes.pop() if len(dtypes) == 1 else None


def as_stored(weight: Node) -> Any:
    """The same views of the 8-bit tensor, at the graph's insertion point."""
    if weight.target is CONVERT:
        return before_widening(weight)
    return add_call(weight, weight.target, as_stored(first_input(weight)), *weight.args[1:], **weight.kwargs)
