"""`bufops::_token_losses`: a loss's results for each token, and the gradients that some upstream ones give.

Its operands follow the inputs of the loss's program, with hidden states and a weight for each head's logits.
It returns matrices: the results, the tokens' statistics, the gradient of each trained operand, and any kept logits.
"""

import enum
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ...epilogue.rows import Port, RowProgram, parse_rows
from ...runtime.native import operators
from ..batching import register_batching
from ..derivatives import final_derivative
from ..fused import library
from ..products import runs_kernels
from .chunks import STATISTICS, Evaluation, chunk_size, padded
from .programs import TrainedLoss, gradient_of, is_differentiated
from .steps import Kernels

Tensor = torch.Tensor
token_losses = operators._token_losses.default


class Stage(enum.StrEnum):
    WHOLE = "whole"  # the results, and the gradients of whatever is trained
    KEEP = "keep"  # the results, and what KEPT needs
    KEPT = "kept"  # the gradients, with the needed tokens' hidden states first. Operands that go unread have no rows.
    RETURNED = "returned"  # the gradients, from logits in the tokens' order, and perhaps their shift and total


def operand_ports(program: RowProgram) -> list[tuple[str, Port]]:
    """For each operand its name, and the input that it belongs to."""
    return [
        (prefix + port.name, port)
        for port in program.inputs
        for prefix in (("x_", "w_") if port.axes == "mn" else [""])
    ]


def trains_a_weight(program: RowProgram, trained: Sequence[int]) -> bool:
    """Whether a head's weight is among the operands at the places `trained`."""
    return any(operand_ports(program)[place][0].startswith("w_") for place in trained)


def trained_loss(program: RowProgram, operands: Sequence[Tensor], trained: Sequence[int]) -> TrainedLoss:
    ports = operand_ports(program)
    narrow = operands[0].dtype.itemsize
    precise = (
        ports[each][1] for each in trained if ports[each][1].axes == "n" and operands[each].dtype.itemsize > narrow
    )
    return TrainedLoss(program, tuple(dict.fromkeys(ports[each][1] for each in trained)), tuple(precise))


def evaluate(
    program: RowProgram,
    stage: Stage,
    operands: Sequence[Tensor],
    trained: Sequence[int] = (),
    upstream: Sequence[Tensor] = (),
    kept: Sequence[Tensor] = (),
    shapes: Sequence[Any] = (),
    wide: bool = False,
    op: Callable[..., list[Tensor]] = token_losses,
) -> tuple[Tensor, dict[int, Tensor], list[Tensor]]:
    """Calls the operator. Returns the results, the gradients by their operands' places, and what to keep.

    `shapes` are the operands', if some are left out. `wide` gradients are in float32.
    """
    shapes = shapes or [each.shape for each in operands]
    tokens, classes, differentiated = shapes[0][0], shapes[1][0], () if stage is Stage.KEEP else trained
    matrices: list[tuple[Any, bool]] = [((len(program.outputs), tokens), True), ((len(STATISTICS), tokens), True)]
    for each in differentiated:
        is_matrix = len(shapes[each]) == 2
        matrices.append((shapes[each] if is_matrix else (1, *shapes[each]), wide or not is_matrix))
    heads = sum(port.axes == "mn" for port in program.inputs)
    matrices += [((tokens, padded(classes)), False)] * heads * (stage is Stage.KEEP)
    sizes = [size for shape, _ in matrices for size in shape]
    arguments = list(operands), list(upstream), list(kept), program.text, stage.value, list(trained), [classes, *sizes]
    results, statistics, *rest = op(*arguments, [is_wide for _, is_wide in matrices])
    gradients = {place: each.view(shapes[place]) for place, each in zip(differentiated, rest, strict=False)}
    return results, gradients, [statistics, *rest[len(gradients) :]]


def matmuls_of(
    shapes: Sequence[Any], text: str, stage: str, trained: Sequence[int], sizes: Sequence[Any]
) -> list[tuple[bool, tuple[Any, Any, Any]]]:
    """For each matmul of a call, whether it makes logits, and its M, N and K."""
    matmuls, classes, tokens = [], sizes[0], sizes[2]
    for place in (index for index, (name, _) in enumerate(operand_ports(parse_rows(text))) if name.startswith("x_")):
        width, differentiates = shapes[place][1], stage != Stage.KEEP
        matmuls += [(True, (tokens, classes, width))] * (stage in (Stage.WHOLE, Stage.KEEP))
        matmuls += [(False, (tokens, width, classes))] * (differentiates and place in trained)
        matmuls += [(False, (classes, width, tokens))] * (differentiates and place + 1 in trained)
    return matmuls


def _run(operands: list[Tensor], *arguments: Any, simulate: bool = False, **settings: Any) -> list[Tensor]:
    has_kernels = runs_kernels("linear_cross_entropy", operands[0], simulate) and operands[0].shape[1] > 0
    with torch.autocast(operands[0].device.type, enabled=False):
        return run_on(Kernels.usual() if has_kernels else None, operands, *arguments, **settings)


def run_on(
    kernels: Kernels | None,
    operands: list[Tensor],
    upstream: list[Tensor],
    kept: list[Tensor],
    text: str,
    stage: str,
    trained: list[int],
    sizes: list[int],
    wide: list[bool],
    *,
    chunk_tokens: int | None = None,
) -> list[Tensor]:
    program, classes, tokens = parse_rows(text), sizes[0], sizes[2]
    (x, weight), ports = operands[:2], operand_ports(program)
    dtypes = (torch.promote_types(x.dtype, torch.float32) if each else x.dtype for each in wide)
    outputs = [x.new_empty(shape, dtype=dtype) for *shape, dtype in zip(sizes[1::2], sizes[2::2], dtypes, strict=True)]
    results, statistics, *rest = outputs
    tensors = {name: each for (name, _), each in zip(ports, operands, strict=True)}
    tensors |= {each.port.name: row for each, row in zip(program.outputs, results.zero_(), strict=True)}
    differentiated = (each.port for each in program.outputs if is_differentiated(each.port))
    tensors |= dict(zip(map(gradient_of, differentiated), upstream or (), strict=False))
    tensors |= dict(zip(STATISTICS, kept[0] if stage == Stage.KEPT else statistics.zero_(), strict=True))
    for name, port in (ports[each] for each in trained if stage != Stage.KEEP):
        gradient = rest.pop(0)
        is_overwritten = name.startswith("w_") or (name.startswith("x_") and stage == Stage.KEPT)
        if not (is_overwritten and tokens):
            gradient.zero_()  # skipped tokens are never written
        tensors[f"{'summed' if port.axes == 'n' else 'of'}_{name}"] = gradient if port.axes == "mn" else gradient[0]
    if not tokens:
        return outputs
    run = Evaluation(trained_loss(program, operands, trained), tensors, classes, kernels)
    if stage != Stage.KEPT:
        run.screen()
    if stage == Stage.WHOLE:
        sums_weights = any(name.startswith("of_w_") for name in tensors)
        size = chunk_size(tokens, weight.shape[1], max(classes, 1), len(run.loss.heads), sums_weights, chunk_tokens)
        logits = [run.new_logits(min(size, tokens)) for _ in run.loss.heads]
        for steps in run.chunks(size):
            run.forward(steps, logits, differentiates=bool(trained))
        del logits
    elif stage == Stage.KEEP:
        run.forward(run.chunks(tokens)[0], rest, differentiates=False)
        return outputs
    elif stage == Stage.KEPT:
        # It may fill in each label's slope, which nothing reads before that, so autograd need not know.
        run.backward(run.chunks(tokens)[0], [each.data for each in kept[1:]])
    else:
        tensors |= dict(zip(("shift", "total"), kept[1:], strict=False))
        run.backward_from_returned(run.chunks(tokens)[0], kept[0], has_statistics=len(kept) > 1)
    run.finish()
    return outputs


library.impl("_token_losses", _run, "CompositeExplicitAutograd")
library.impl("_token_losses", partial(final_derivative, "linear_cross_entropy", token_losses), "Autograd")
# Each sample has its own gradient of the weight.
register_batching(token_losses, lambda op, batch, **options: batch.one_by_one(op, **options))
