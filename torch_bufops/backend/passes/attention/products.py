"""Matrix products, as sums over named axes."""

from dataclasses import dataclass

import torch

from ...dynamo import Build, Step, Value

_BATCH_LETTERS = "αβγδεζηθ"  # for the axes that an equation leaves unnamed


@dataclass(frozen=True)
class Oriented:
    """A tensor with its axes in the order `axes`. None is a new axis of size 1."""

    value: Value
    axes: tuple[int | None, ...]

    @classmethod
    def plain(cls, value: Value, rank: int) -> "Oriented":
        return cls(value, (*[None] * (rank - value.rank), *range(value.rank)))

    def view(self, build: Build) -> Value:
        value, present = self.value, [axis for axis in self.axes if axis is not None]
        value = value if present == sorted(present) else build(torch.ops.aten.permute.default, value, present)
        for position, axis in enumerate(self.axes):
            value = build(torch.ops.aten.unsqueeze.default, value, position) if axis is None else value
        return value


@dataclass(frozen=True)
class Product:
    """The sum over the letter that `result` lacks."""

    operands: list[Value]
    letters: tuple[str, str]
    result: str

    def oriented(self, index: int, letters: str) -> Oriented | None:
        """One operand with its axes in the order of `letters`. It may lack any of them but the last two."""
        own = self.letters[index]
        if len(set(own)) != len(own) or not set(letters[-2:]) <= set(own) <= set(letters):
            return None
        return Oriented(self.operands[index], tuple(own.index(each) if each in own else None for each in letters))


def as_product(step: Step) -> Product | None:
    if step.name not in ("matmul", "mm", "bmm", "baddbmm", "einsum"):
        return None
    operands = step.operands[1:] if step.name == "baddbmm" else step.operands
    ranks = [each.rank for each in (*operands, step.result)]
    equation = step.arguments.get("equation", "...ik,...kj->...ij")
    if len(operands) != 2 or "->" not in equation or not 2 <= min(ranks) <= max(ranks) <= len(_BATCH_LETTERS):
        return None
    terms = equation.replace(" ", "").replace("->", ",").split(",")
    left, right, result = (
        term.replace("...", _BATCH_LETTERS[len(_BATCH_LETTERS) - (rank - len(term) + 3) :])
        for term, rank in zip(terms, ranks, strict=True)
    )
    return Product(operands, (left, right), result)
