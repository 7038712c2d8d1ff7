"""`bufops::_row_results`: a loss's results for each token, under autograd. Its operands are `_token_losses`'s."""

import enum
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from ...epilogue.rows import RowProgram, parse_rows
from ...runtime.native import operators
from ...toolchain.autograd import Derivative, needs_derivative, redispatch
from ...toolchain.sizes import hint_of
from ...toolchain.torch_private import below_autograd
from ..derivatives import no_second_derivative
from ..fused import library
from .programs import is_differentiated
from .token_losses import Stage, evaluate, operand_ports

Tensor = torch.Tensor
row_results = operators._row_results.default

PEAK_WEIGHT = 2.0**14  # lifts small probabilities out of fp16's subnormals while a gradient is in 16 bits


class Way(enum.StrEnum):
    """How backward comes by the gradients."""

    EXPECTED = "expected"  # forward forms them, from upstream gradients that it knows up to one factor
    BY_TOKEN = "by_token"  # the same with a factor for each token, for one result and nothing trained that tokens share
    KEPT = "kept"  # from logits that forward has kept
    RECOMPUTED = "recomputed"  # from the operands, with one more matmul


def logits_are_smaller(x: Tensor, weight: Tensor, trains_weight: bool) -> bool:
    """Whether keeping the logits takes less memory than keeping the gradients. Sizes that vary add no guard."""
    tokens, width, classes = (hint_of(size, unknown=2**20) for size in (*x.shape, weight.shape[0]))
    width *= 2 if x.dtype == torch.float16 else 1  # its gradients wait in fp32
    return tokens * classes < width * (classes if trains_weight else tokens)


def in_eagers_layout(gradient: Tensor, is_column_major: bool) -> Tensor:
    return gradient.T.contiguous().T if is_column_major else gradient


def is_column_major(weight: Tensor) -> bool:
    return weight.dim() == 2 and weight.stride(0) == 1 and weight.stride(1) != 1


class _Rows(Derivative):
    """It takes the program, one more argument that depends on the way, and the operands."""

    @staticmethod
    def start(ctx: Any, program: RowProgram, operands: Sequence[Tensor]) -> None:
        ctx.program, ctx.trained = program, [place for place, wants in enumerate(ctx.needs_input_grad[2:]) if wants]
        ctx.ports, ctx.dtypes = operand_ports(program), [each.dtype for each in operands]
        ctx.by_columns = [
            name.startswith("w_") and is_column_major(each) for (name, _), each in zip(ctx.ports, operands, strict=True)
        ]

    @staticmethod
    def results(ctx: Any, matrix: Tensor) -> tuple[Tensor, ...]:
        rows = [each.clone() for each in matrix.unbind()]  # a view could not be changed in place
        pairs = zip(ctx.program.outputs, rows, strict=True)
        ctx.mark_non_differentiable(*(row for each, row in pairs if not is_differentiated(each.port)))
        return tuple(rows)

    @staticmethod
    def upstream(ctx: Any, gradients: Sequence[Tensor]) -> list[Tensor]:
        return [
            gradient
            for each, gradient in zip(ctx.program.outputs, gradients, strict=False)
            if is_differentiated(each.port)
        ]

    @staticmethod
    def gradients(ctx: Any, known: dict[int, Tensor]) -> tuple[Tensor | None, ...]:
        own = {
            place: in_eagers_layout(each.to(ctx.dtypes[place]), ctx.by_columns[place]) for place, each in known.items()
        }
        return None, None, *map(own.get, range(len(ctx.dtypes)))


class _FormedEarly(_Rows):
    """With no expected gradients, each token has a factor of its own."""

    @staticmethod
    def forward(ctx: Any, program: RowProgram, expected: list[Tensor], *operands: Tensor) -> tuple[Tensor, ...]:
        _Rows.start(ctx, program, operands)
        x = operands[0]
        ctx.by_token, lacks_range = not expected, x.dtype == torch.float16
        with below_autograd():
            floats = torch.promote_types(x.dtype, torch.float32)
            weights = torch.stack(expected) if expected else x.new_ones(1, x.shape[0], dtype=floats)
            if lacks_range and x.shape[0] != 0:
                weights = weights * (PEAK_WEIGHT / weights.abs().nan_to_num(0, 0).amax().clamp(min=2.0**-100))
            results, gradients, _ = evaluate(
                program, Stage.WHOLE, operands, ctx.trained, weights.unbind(), wide=lacks_range
            )
            ctx.save_for_backward(weights, *gradients.values())
            return _Rows.results(ctx, results)

    @staticmethod
    def backward(ctx: Any, *of_results: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise no_second_derivative("linear_cross_entropy")
        (weights, *gradients), upstream = ctx.saved_tensors, torch.stack(_Rows.upstream(ctx, of_results))
        counts = (weights != 0) & weights.isfinite()  # any other has made its gradients zero or NaN already
        if ctx.by_token:
            scale = upstream[0] / weights[0]
        else:  # the one factor, by least squares in float64, so that it is exact if the tokens agree on it
            known = torch.where(counts, weights, 0).double()
            scale = torch.where(counts, upstream * known, 0).sum() / known.square().sum()
            scale = torch.where(counts.any(), scale, 0).to(weights.dtype)
        scale = scale + scale * 0  # as in eager, an infinite upstream gradient gives NaN
        scaled = {}
        for place, gradient in zip(ctx.trained, gradients, strict=True):
            name, port = ctx.ports[place]
            is_of_tokens = name.startswith("x_") or port.axes == "t"
            factor = torch.where(counts.any(0), scale, 0) if is_of_tokens else scale.view(1)
            factor = factor[:, None] if gradient.dim() == 2 else factor
            if ctx.by_token:  # except through tokens that are ignored
                factor = torch.where(gradient == 0, 0, factor)
            # Nothing that was saved is changed, so backward can run again.
            scaled[place] = torch.mul(gradient, factor, out=torch.empty_like(gradient, dtype=ctx.dtypes[place]))
        return _Rows.gradients(ctx, scaled)


class _Kept(_Rows):
    """It saves only those of the heads' operands that eager saves.

    The statistics are a further result so that, once saved, they lead a second derivative to its error.
    """

    @staticmethod
    def forward(ctx: Any, program: RowProgram, unused: None, *operands: Tensor) -> tuple[Tensor, ...]:
        _Rows.start(ctx, program, operands)
        ctx.shapes, saved = [each.shape for each in operands], list(operands)
        with below_autograd():
            results, _, kept = evaluate(program, Stage.KEEP, operands, ctx.trained)
            for place, (name, port) in enumerate(ctx.ports):
                if port.axes == "mn" and place + (1 if name.startswith("x_") else -1) not in ctx.trained:
                    saved[place] = operands[place].new_empty(0, operands[place].shape[1])
            ctx.save_for_backward(*saved, *kept)
            return *_Rows.results(ctx, results), kept[0]

    @staticmethod
    def backward(ctx: Any, *of_results: Tensor) -> tuple[Tensor | None, ...]:
        saved, count = ctx.saved_tensors, len(ctx.shapes)
        arguments = saved[:count], ctx.trained, _Rows.upstream(ctx, of_results), saved[count:], ctx.shapes
        gradients, needed = evaluate(ctx.program, Stage.KEPT, *arguments)[1], saved[count][0] != 0
        for place in (each for each in gradients if ctx.ports[each][0].startswith("x_")):
            # A compiled graph has freed the logits by now, and gathers in the kernel that reads this.
            gradients[place] = gradients[place][needed.cumsum(0) - 1].masked_fill_(~needed[:, None], 0)
        return _Rows.gradients(ctx, gradients)


class _Recomputed(_Rows):
    @staticmethod
    def forward(ctx: Any, program: RowProgram, call: Callable[[], Tensor], *operands: Tensor) -> tuple[Tensor, ...]:
        _Rows.start(ctx, program, operands)
        ctx.save_for_backward(*operands)
        return redispatch(_Rows.results, ctx, call())

    @staticmethod
    def backward(ctx: Any, *of_results: Tensor) -> tuple[Tensor | None, ...]:
        upstream = _Rows.upstream(ctx, of_results)
        return _Rows.gradients(ctx, evaluate(ctx.program, Stage.WHOLE, ctx.saved_tensors, ctx.trained, upstream)[1])


def only_results(program: RowProgram, operands: Sequence[Tensor]) -> Tensor:
    with below_autograd():
        return evaluate(program, Stage.WHOLE, operands)[0]


def differentiable_results(
    program: RowProgram, operands: Sequence[Tensor], way: Way, expected: Sequence[Tensor] = (), call: Any = None
) -> list[Tensor]:
    """`call` computes the results for the way that recomputes, where `torch.func` must see that through an operator."""
    if way is Way.RECOMPUTED:
        return list(_Recomputed.apply(program, call or partial(only_results, program, operands), *operands))
    if way is Way.KEPT:
        return list(_Kept.apply(program, None, *operands)[:-1])
    return list(_FormedEarly.apply(program, list(expected), *operands))


def _run(operands: list[Tensor], expected: list[Tensor], text: str, way: str) -> list[Tensor]:
    if needs_derivative(*operands):
        return differentiable_results(parse_rows(text), operands, Way(way), expected)
    return [each.clone() for each in only_results(parse_rows(text), operands).unbind()]


library.impl("_row_results", _run, "CompositeImplicitAutograd")
