"""Matrix products in Dynamo's graph, however they are spelled, as sums over named axes."""

import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ..masks.internals import example, is_plain

_FUNCTIONS: dict[Any, str] = {
    operator.matmul: "matmul",
    torch.matmul: "matmul",
    torch.bmm: "bmm",
    torch.mm: "mm",
    torch.baddbmm: "baddbmm",
    torch.einsum: "einsum",
}
_OPERAND_NAMES = ("input", "other", "mat2", "batch1", "batch2")
_BATCH_LETTERS = "αβγδεζηθ"  # for the axes that an equation leaves unnamed


@dataclass(frozen=True)
class Oriented:
    """A tensor with its axes in the order `axes`. None is a new axis of size 1."""

    node: Node
    axes: tuple[int | None, ...]

    @classmethod
    def plain(cls, node: Node, rank: int) -> "Oriented":
        own = example(node).dim()
        return cls(node, (*[None] * (rank - own), *range(own)))

    def view(self, build: Any, tensor: Any) -> Any:
        present = [axis for axis in self.axes if axis is not None]
        tensor = tensor if present == sorted(present) else build("permute", tensor, present)
        for position, axis in enumerate(self.axes):
            tensor = build("unsqueeze", tensor, position) if axis is None else tensor
        return tensor


@dataclass(frozen=True)
class Product:
    """alpha * (the sum over the letter that `result` lacks) + beta * addend."""

    operands: tuple[Node, Node]
    letters: tuple[str, str]
    result: str
    addend: Node | None = None
    alpha: Any = 1
    beta: Any = 1

    def oriented(self, index: int, letters: str) -> Oriented | None:
        """One operand with its axes in the order of `letters`. It may lack any of them but the last two."""
        own = self.letters[index]
        if len(set(own)) != len(own) or not set(letters[-2:]) <= set(own) <= set(letters):
            return None
        return Oriented(self.operands[index], tuple(own.index(each) if each in own else None for each in letters))


def as_product(node: Node) -> Product | None:
    name = (
        node.target if node.op == "call_method" else _FUNCTIONS.get(node.target) if node.op == "call_function" else None
    )
    if name not in _FUNCTIONS.values() or not is_plain(example(node)):
        return None
    keywords: dict[str, Any] = dict(node.kwargs)
    arguments: list[Any] = [*node.args, *(keywords.pop(key) for key in _OPERAND_NAMES if key in keywords)]
    first = arguments.pop(0) if name in ("einsum", "baddbmm") and arguments else None
    operands = arguments[0] if len(arguments) == 1 and isinstance(arguments[0], list | tuple) else arguments
    if len(operands) != 2 or not all(isinstance(each, Node) and is_plain(example(each)) for each in operands):
        return None
    ranks = [example(each).dim() for each in (*operands, node)]
    equation = first if name == "einsum" else "...ik,...kj->...ij"
    if not isinstance(equation, str) or "->" not in equation or not 2 <= min(ranks) <= max(ranks) <= 8:
        return None
    if keywords.keys() - {"alpha", "beta"}:
        return None
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    left, right, result = (
        term.replace("...", _BATCH_LETTERS[len(_BATCH_LETTERS) - (rank - len(term) + 3) :])
        for term, rank in zip(terms, ranks, strict=True)
    )
    return Product(tuple(operands), (left, right), result, first if name == "baddbmm" else None, **keywords)
