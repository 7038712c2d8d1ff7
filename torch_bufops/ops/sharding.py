"""Run a public operator on DTensors: choose a split for each axis of the mesh, and call it on this rank's shards.

PyTorch's `register_sharding` would need a rule for each private operator that backward calls, and its cache does not
tell calls apart by `reduction` or `out_dtype`.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

Tensor = torch.Tensor


@dataclass(frozen=True)
class Split:
    """One way to share a call among ranks."""

    axes: tuple[int | None, ...]  # along which each tensor is cut; None if every rank needs it whole
    result: Placement

    def placement(self, index: int) -> Placement:
        return Replicate() if (axis := self.axes[index]) is None else Shard(axis)

    def gradient_placement(self, index: int) -> Placement:
        return Partial() if self.axes[index] is None and not self.result.is_replicate() else self.placement(index)


def broadcast_axis(tensor: Tensor | None, axis: int, rank: int) -> int | None:
    """The axis of `tensor` that runs along `axis` when it is broadcast to `rank` dimensions."""
    if tensor is None or (own := axis - rank + tensor.dim()) < 0 or tensor.shape[own] == 1:
        return None
    return own


def product_splits(a: Tensor, b: Tensor, *addends: Tensor | None) -> list[Split]:
    """Along each axis of the product; the columns come last."""
    rank = a.dim()
    operands: list[tuple[int | None, ...]] = [(axis, axis if b.dim() > 2 else None) for axis in range(rank - 2)]
    operands += [(rank - 2, None), (None, b.dim() - 1)]
    return [
        Split((*axes, *(broadcast_axis(each, axis, rank) for each in addends)), Shard(axis))
        for axis, axes in enumerate(operands)
    ]


def choose(name: str, tensors: Sequence[Any], splits: Sequence[Split]) -> list[Split]:
    """For each axis of the mesh, the even split that moves the fewest bytes. Every rank chooses alike."""
    given = {index: each for index, each in enumerate(tensors) if each is not None}
    meshes = {each.device_mesh if isinstance(each, DTensor) else None for each in given.values()}
    if len(meshes) > 1:
        raise RuntimeError(
            f"bufops.{name}: its tensors are not all DTensors on one mesh; wrap the others with DTensor.from_local"
        )
    mesh, whole = given[0].device_mesh, Split((None,) * len(tensors), Replicate())
    chosen: list[Split] = []

    def is_even(split: Split) -> bool:
        ranks = math.prod(mesh.size(axis) for axis, each in enumerate([*chosen, split]) if each == split)
        return all(
            axis is None or each.shape[axis] % ranks == 0 for each, axis in zip(tensors, split.axes, strict=True)
        )

    def moved_bytes(split: Split) -> int:
        return sum(
            each.numel() * each.element_size()
            for index, each in given.items()
            if each.placements[len(chosen)] not in (Replicate(), split.placement(index))
        )

    for _ in range(mesh.ndim):
        chosen.append(min(filter(is_even, (whole, *splits)), key=moved_bytes))
    return chosen


def on_shards(op: Callable[..., Tensor], tensors: Sequence[Any], chosen: Sequence[Split], **options: Any) -> DTensor:
    def shard(index: int, tensor: DTensor) -> Tensor:
        wanted = tuple(split.placement(index) for split in chosen)
        # Redistributing to the same place would still settle a partial gradient, which its next user may not need.
        placed = tensor if tensor.placements == wanted else tensor.redistribute(placements=wanted)
        return placed.to_local(grad_placements=[split.gradient_placement(index) for split in chosen])

    result = op(*(None if each is None else shard(index, each) for index, each in enumerate(tensors)), **options)
    return DTensor.from_local(result, tensors[0].device_mesh, [split.result for split in chosen])


def summed(tensor: DTensor) -> DTensor:
    """Add up the ranks' partial sums."""
    return tensor.redistribute(placements=[Replicate() if each.is_partial() else each for each in tensor.placements])
