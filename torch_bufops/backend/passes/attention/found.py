"""One attention in a graph, whether it was a call or written out."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ....epilogue.builder import Unsupported
from ..masks.calls import Arguments
from ..masks.internals import example, fixed
from ..masks.logic import Linear
from ..masks.patterns import ALL_TRUE, CAUSAL, Window
from ..masks.program import Program
from .expressions import Side, Step, shape_of
from .products import Oriented


@dataclass(frozen=True)
class Mask:
    side: Side
    fill: float | None = None  # what replaces a hidden score; None for a mask that is added
    inverted: bool = False  # true means hidden


@dataclass(frozen=True)
class Found:
    first: Node  # reads the queries and keys, and has the batch axes of the scores
    last: Node  # reads the values, and is the result
    operands: tuple[Oriented, Oriented, Oriented]  # q, k and v, each as [..., length, head size]
    scores: Any  # a tree
    result_axes: tuple[int, ...]  # of `last`, among [..., query, head size]
    window: Window = ALL_TRUE
    mask: Mask | None = None
    frame: torch.Tensor | None = None  # has the batch axes against which the sides broadcast, if not those of `first`

    @property
    def is_call(self) -> bool:
        return self.first is self.last

    @property
    def batch(self) -> tuple[Linear, ...]:
        return shape_of(example(self.first) if self.frame is None else self.frame)[:-2]


def from_call(program: Program, call: Node) -> Found:
    """A call of `scaled_dot_product_attention`."""
    arguments = Arguments.of(call)
    tensors = [arguments.query, arguments.key, arguments.value]
    if call not in program.position or not all(
        program.has_stable_example(node) for node in (call, *tensors, arguments.attn_mask) if node is not None
    ):
        raise Unsupported("it is in a subgraph, or an operand is not a plain tensor")
    given, result = arguments.examples(), example(call)
    if fixed(given.dropout_p) != 0:
        raise Unsupported("the kernel has no dropout")
    if program.backends[call] is not None:
        raise Unsupported("sdpa_kernel names the kernels to use")
    if not isinstance(given.is_causal, bool) or (given.is_causal and given.attn_mask is not None):
        raise Unsupported("is_causal is not a constant, or comes with a mask")
    size = fixed(given.query.shape[-1])
    scale = size and size**-0.5 if given.scale is None else fixed(given.scale)
    if scale is None:
        raise Unsupported("the scale depends on a tensor's data")
    q, k, v = (Oriented.plain(node, result.dim()) for node in tensors)
    scores = Step("mul", (Step("products", (), result), scale), result)
    mask = None
    if given.attn_mask is not None:
        mask = Mask(Side(arguments.attn_mask, call), -math.inf if given.attn_mask.dtype == torch.bool else None)
    return Found(
        call, call, (q, k, v), scores, tuple(range(result.dim())), CAUSAL if given.is_causal else ALL_TRUE, mask
    )
