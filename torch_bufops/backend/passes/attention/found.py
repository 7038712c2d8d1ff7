"""One attention in a graph, whether it was a call or written out."""

import math
from dataclasses import dataclass, replace
from typing import Any

import torch

from ....epilogue.builder import Unsupported
from ....toolchain.sizes import fixed
from ...dynamo import Editor, Rewrite, Step, Value
from ..masks.patterns import ALL_TRUE, CAUSAL, Window
from .products import Oriented

SAME_DTYPES = "kernels need both products in bfloat16, or both in float16"


@dataclass(frozen=True)
class Side:
    """A tensor that meets the scores and does not come from them."""

    value: Value
    folded: bool = False  # it meets them where they have one batch axis


@dataclass(frozen=True)
class Mask:
    side: Side
    fill: float | None = None  # what replaces a hidden score; None for a mask that is added
    inverted: bool = False  # true means hidden


@dataclass(frozen=True)
class Found:
    """softmax(mask(steps(scale * q @ k.mT + addend_scale * addend))) @ v"""

    rewrite: Rewrite
    products: Value  # has the batch axes of the scores. For a call, it is the result.
    operands: tuple[Oriented, Oriented, Oriented]  # q, k and v, each as [..., length, head size]
    result_axes: tuple[int, ...]  # among [..., query, head size]
    frame: Value  # has the batch axes against which the sides broadcast
    scale: float = 1
    addend: Side | None = None
    addend_scale: float = 1
    steps: tuple[Step, ...] = ()  # each has an operand that comes from `products`, and the last gives the scores
    window: Window = ALL_TRUE
    mask: Mask | None = None
    sinks: Side | None = None  # one more score in each row's softmax
    zero_empty_rows: bool = False  # or else a row whose keys all score -inf gives NaN
    dropout: float = 0.0  # the probability that a weight is dropped

    @property
    def dtype(self) -> torch.dtype:
        return self.products.dtype

    @property
    def result(self) -> Value:
        return self.rewrite.results[0]

    @property
    def is_call(self) -> bool:
        return self.products is self.result

    @property
    def batch(self) -> tuple[Any, ...]:
        return self.frame.shape[:-2]

    @property
    def scores(self) -> set[Value]:
        return {self.products, *(step.result for step in self.steps)}

    @property
    def sides(self) -> list[Side]:
        scores = self.scores
        sides = (Side(each, step.result.rank == 3) for step in self.steps for each in step.inputs if each not in scores)
        return [*filter(None, [self.addend]), *sides]


def number(argument: Any) -> Any:
    if argument is not None and fixed(argument) is None:
        raise Unsupported("a number in it depends on a tensor's data")
    return fixed(argument)


def from_call(editor: Editor, call: Step) -> Found:
    """A call of `scaled_dot_product_attention`."""
    rewrite, given = editor.join([call], call.result), call["attn_mask"]
    if call.context.modes.names_sdpa_kernels:
        raise Unsupported("sdpa_kernel names the kernels to use")
    if call["is_causal"] and given:
        raise Unsupported("is_causal comes with a mask")
    scale = max(number(call["query"].example.shape[-1]), 1) ** -0.5 if call["scale"] is None else call["scale"]
    q, k, v = (Oriented.plain(each, call.result.rank) for each in call.operands[:3])
    mask = given and Mask(Side(given), -math.inf if given.dtype == torch.bool else None)
    window, axes = CAUSAL if call["is_causal"] else ALL_TRUE, tuple(range(call.result.rank))
    found = Found(rewrite, call.result, (q, k, v), axes, call.result, scale, window=window, mask=mask)
    return replace(found, zero_empty_rows=True, dropout=number(call["dropout_p"]))
