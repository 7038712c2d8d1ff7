"""What the operators' rules for `torch.vmap` share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

Tensor = torch.Tensor


def stand_in(tensor: Tensor | None, first_axis: int = 0) -> Tensor | None:
    """A plain tensor of one element that passes for `tensor` in a check."""
    if tensor is None:
        return None
    return torch.empty((), dtype=tensor.dtype, device=tensor.device).expand(tensor.shape[first_axis:])


class Batch:
    """The arguments of a call under vmap. A tensor that has the batch has it first."""

    def __init__(self, size: int, axes: Sequence[Any], arguments: Sequence[Any]) -> None:
        self.size = size
        self._batched = [isinstance(axis, int) for axis in axes]
        self._given = arguments, axes
        pairs = zip(arguments, axes, strict=True)
        self.arguments = [each.movedim(axis, 0) if isinstance(axis, int) else each for each, axis in pairs]

    def varies(self, index: int) -> bool:
        return index < len(self.arguments) and self._batched[index]

    def examples(self) -> list[Any]:
        """One sample's tensors, so that a bad call fails as it does without vmap."""
        return [stand_in(each, batched) for each, batched in zip(self.arguments, self._batched, strict=True)]

    def expanded(self, index: int) -> Tensor:
        tensor = self.arguments[index]
        return tensor if self.varies(index) else tensor.expand(self.size, *tensor.shape)

    def broadcasting(self, index: int, rank: int) -> Any:
        """An optional argument, ready to broadcast against a tensor of `rank` dimensions with the batch first."""
        tensor = self.arguments[index] if index < len(self.arguments) else None
        return tensor[(slice(None), *[None] * (rank - tensor.dim()))] if self.varies(index) else tensor  # type: ignore[index, union-attr]

    def one_by_one(self, op: Callable[..., Any], **options: Any) -> Any:
        if self.size == 0:
            raise RuntimeError(f"{op} runs once for each sample under this vmap, and the batch is empty")
        results = [op(*_sample(*self._given, index), **options) for index in range(self.size)]
        if isinstance(results[0], Tensor):
            return torch.stack(results)
        return type(results[0])(map(torch.stack, zip(*results, strict=True)))


def _sample(argument: Any, axis: Any, index: int) -> Any:
    if isinstance(axis, list | tuple):
        return [_sample(*pair, index) for pair in zip(argument, axis, strict=True)]
    return argument if axis is None else argument.select(axis, index)


def register_batching(op: Any, rule: Callable[..., Any]) -> None:
    """`rule` takes the operator, a Batch and the keywords. Its results have the batch first."""

    def batched(info: Any, axes: Sequence[Any], *arguments: Any, **options: Any) -> tuple[Any, int]:
        return rule(op, Batch(info.batch_size, axes, arguments), **options), 0

    torch.library.register_vmap(op, batched)


def batched_product(op: Callable[..., Any], batch: Batch, **options: Any) -> Any:
    """For a, b and addends, in one launch: the batch joins the rows, or the batch axes if `b` has any."""
    a, b = batch.expanded(0), batch.arguments[1]
    addends = [batch.broadcasting(index, a.dim()) for index in range(2, len(batch.arguments))]
    if not batch.varies(1) and b.dim() == 2:
        return op(a, b, *addends, **options)
    b, rows = batch.expanded(1), a.shape[:-1]
    if b.dim() == a.dim():
        return op(a, b, *addends, **options)
    # Each sample has one matrix for all its rows.
    addends = [
        each if each is None or each.dim() < 2 else each.expand(*rows, each.shape[-1]).flatten(1, -2)
        for each in addends
    ]
    return _each(lambda result: result.unflatten(1, rows[1:]), op(a.flatten(1, -2), b, *addends, **options))


def batched_attention(op: Callable[..., Any], batch: Batch, **options: Any) -> Any:
    """For tensors that broadcast against [batch, heads, ..., ...], in one launch: the two batches become one."""
    sizes = batch.expanded(0).shape[:2]

    def folded(index: int) -> Tensor:
        tensor = batch.broadcasting(index, 5)
        return tensor.expand(*sizes, *(1, 1, 1, *tensor.shape)[-3:]).flatten(0, 1)

    arguments = (folded(index) if isinstance(each, Tensor) else each for index, each in enumerate(batch.arguments))
    return _each(lambda result: result.unflatten(0, sizes), op(*arguments, **options))


def _each(function: Callable[[Tensor], Tensor], results: Any) -> Any:
    return function(results) if isinstance(results, Tensor) else tuple(map(function, results))
