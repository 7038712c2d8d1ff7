"""Run a spec's program with PyTorch's own operators. This defines what a kernel must compute."""

from collections.abc import Sequence

import torch

from .spec import Spec
from .table import GROUP_ROWS, OPERATIONS, PAIRINGS, REDUCTIONS, Pairing, Reduction


def evaluate(
    spec: Spec,
    accumulators: Sequence[torch.Tensor],
    inputs: Sequence[torch.Tensor],
    indices: Sequence[torch.Tensor] = (),
) -> list[torch.Tensor]:
    """A tensor for each of `spec.stored`, in which a reduction's result is repeated over its group.

    `inputs`, and the `indices` of batch, row and column, must broadcast against the fp32 accumulators.
    """
    sources = {"acc": accumulators, "input": inputs, "index": [index.int() for index in indices]}
    values: list[torch.Tensor] = []
    for step in spec.program:
        operands = [values[index] for index in step.operands]
        if step.op in sources:
            values.append(sources[step.op][int(step.literal or 0)])
        elif step.op in ("const", "number"):
            values.append(torch.tensor(step.literal, dtype=step.dtype, device=accumulators[0].device))
        elif step.table is not None:
            table = inputs[step.table].flatten()
            values.append(table[(operands[0].long() % 2**32).clamp(max=len(table) - 1)])
        elif step.op == "cast":
            values.append(operands[0].to(step.dtype))
        elif step.op == "bitcast":
            values.append(operands[0].contiguous().view(step.dtype))
        elif step.op in REDUCTIONS:
            values.append(_reduce(REDUCTIONS[step.op], operands[0], spec.span))
        elif step.op in PAIRINGS:
            values.append(pair_up(PAIRINGS[step.op], operands[0], operands[-1]))
        else:
            values.append(OPERATIONS[step.op].reference(*operands))
    return [values[index] for index in spec.stored]


def pair_up(pairing: Pairing, *tiles: torch.Tensor) -> torch.Tensor:
    pairs = (tile.unflatten(-1, (-1, 2, pairing.distance)) for tile in tiles)
    return torch.stack([each.select(-2, pick) for each, pick in zip(pairs, pairing.picks, strict=True)], -2).flatten(-3)


def _reduce(reduction: Reduction, tile: torch.Tensor, span: int) -> torch.Tensor:
    axis, size = (-1, span) if reduction.along_row else (-2, GROUP_ROWS)
    groups = tile.split(size, axis)
    return torch.cat([reduction.reference(group, axis, keepdim=True).expand_as(group) for group in groups], axis)
