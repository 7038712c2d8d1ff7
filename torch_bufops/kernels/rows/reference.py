"""Run a row program with PyTorch's own operators. This defines what its kernel must compute."""

import math
from collections.abc import Sequence

import torch

from ...epilogue.evaluate import pair_up
from ...epilogue.fp8 import as_movable
from ...epilogue.rows import Port, RowProgram
from ...epilogue.table import OPERATIONS, PAIRINGS, REDUCTIONS
from .source import swept_ports

Tensor = torch.Tensor


def run_reference(program: RowProgram, tokens: Tensor, *tensors: Tensor) -> None:
    """Writes all the rows. It computes in float64 if a tensor has that type."""
    floats = torch.float64 if any(each.dtype == torch.float64 for each in tensors) else torch.float32
    width = next((_width_of(program.ports[each], tensors[each]) for each in swept_ports(program)), 0)
    last_uses = {operand: index for index, step in enumerate(program.program) for operand in step.operands}
    stored = {index for each in program.outputs for index in each[1:]}
    values: dict[int, Tensor] = {}
    for index, step in enumerate(program.program):
        operands, dtype = [values[each] for each in step.operands], step.dtype
        dtype = floats if dtype == torch.float32 else dtype
        if step.op == "input":
            position = int(step.literal or 0)
            value = _rows_of(program.inputs[position], tensors[position], tokens)
        elif step.op in ("const", "number", "width"):
            value = tokens.new_full((), width if step.op == "width" else step.literal or 0, dtype=dtype)
        elif step.op == "index":
            value = torch.arange(width, device=tokens.device)[None]
        elif step.op == "column_sum":
            value = operands[0].expand(len(tokens), width).reshape(tensors[-1].numel() // width, -1, width).sum(1)
        elif step.op in PAIRINGS:
            tiles = (each.expand(len(tokens), width) for each in (operands[0], operands[-1]))
            value = pair_up(PAIRINGS[step.op], *tiles)
        else:
            value = _apply(step.op, operands, dtype, len(tokens))
        values[index] = value.to(dtype)
        for each in set(step.operands) - stored:
            if last_uses[each] == index:
                del values[each]
    written = [(values[value].clone(), column) for _, value, column in program.outputs]  # an input may be an output
    for port, tensor, (value, column) in zip(
        *(each[len(program.inputs) :] for each in (program.ports, tensors)), written, strict=True
    ):
        if port.axes in ("n", "bn"):
            tensor.copy_(value if "b" in port.axes else value[0])
            continue
        matrix = tensor if tensor.dim() == 2 else tensor[:, None]
        rows = tokens if port.axes[0] == "t" else torch.arange(len(tokens), device=tokens.device)
        if matrix.stride(0) == 0:  # all rows write to one
            matrix, rows = matrix[:1], rows * 0
        if column is None:
            as_movable(matrix)[rows] = as_movable(value.to(matrix.dtype))
        else:
            columns, value = (each.expand(len(rows), 1)[:, 0] for each in (values[column].long(), value))
            exists = (columns >= 0) & (columns < matrix.shape[1])
            matrix[rows[exists], columns[exists]] = value[exists].to(matrix.dtype)


def _rows_of(port: Port, tensor: Tensor, tokens: Tensor) -> Tensor:
    rows = tensor[tokens] if port.axes[0] == "t" else tensor
    return rows.reshape(math.prod(rows.shape[: len(port.axes.rstrip("n"))]), _width_of(port, rows))[: len(tokens)]


def _width_of(port: Port, tensor: Tensor) -> int:
    return math.prod(tensor.shape[len(port.axes.rstrip("n")) :])


def _apply(op: str, operands: Sequence[Tensor], dtype: torch.dtype, rows: int) -> Tensor:
    first = operands[0]
    match op:
        case "cast":
            return first
        case "bitcast":
            return first.contiguous().view(dtype)
        case "shift":
            return first.amax(-1, keepdim=True)
        case "exp_sum":
            return (first - operands[1]).exp().sum(-1, keepdim=True)
        case "pick":
            column = operands[1].long().clamp(0, first.shape[1] - 1)
            return first.expand(rows, -1).gather(1, column.expand(rows, 1)).masked_fill(column != operands[1], 0)
    if op in REDUCTIONS:
        return REDUCTIONS[op].reference(first, -1, keepdim=True)
    return OPERATIONS[op].reference(*operands)
