"""Scratch tensors for GEMMs, the check against the spec, and the unfused form.

Each function takes the problems of one launch. The user's tensors and random state are never touched.
"""

from collections.abc import Sequence
from functools import cache, partial

import torch

from ...epilogue.evaluate import evaluate
from ...epilogue.fp8 import FP8_DTYPES
from ...epilogue.spec import SPANS
from ...epilogue.table import GROUP_ROWS, OPERATIONS
from ...runtime.launch import new_route
from ...runtime.plan import Plan, Tensors
from ...runtime.template import Scratch
from ...runtime.timing import Call
from ...runtime.views import View
from ..access import Reached
from ..fp8 import trial as fp8
from ..hopper import BAND_ROWS
from .problem import Problem, tensor_ranges


def scratch(problems: Sequence[Problem], stays_cached: bool) -> Scratch:
    """The left operand was written just before, so it is in L2 if it fits. The other inputs come from memory."""
    pairs = zip(problems, tensor_ranges(problems), strict=True)
    cold = [own.start + source for each, own in pairs for source in range(len(each.a), each.first_output)]
    return Scratch(random_tensors(problems, exact=False), () if stays_cached else cold)


def agrees(problems: Sequence[Problem], plan: Plan) -> bool:
    """Whether `plan` computes each spec, on blocks spread over the whole result."""
    tensors = random_tensors(problems, exact=True)
    plan.run(new_route(), tensors)
    return all(is_right(each, tensors[own]) for each, own in zip(problems, tensor_ranges(problems), strict=True))


def unfused_calls(problems: Sequence[Problem], unfused_bytes: Sequence[int], sets: Sequence[Tensors]) -> list[Call]:
    """ATen's matmuls, padded as Inductor pads them. A plain pass over `unfused_bytes` stands in for each epilogue."""
    epilogues = [plain_pass(size, problems[0].device) for size in unfused_bytes]
    distinct = {id(tensor): tensor for tensors in sets for tensor in tensors}
    padded = cache(lambda identity: _padded(distinct[identity]))

    def steps_on(tensors: Tensors) -> list[Call]:
        steps: list[Call] = []
        for problem, own, epilogue in zip(problems, tensor_ranges(problems), epilogues, strict=True):
            pairs = [(a, b) for index, a in enumerate(problem.a) for b in problem.b_of(index)]
            for pair in ([tensors[own][each.source] for each in views] for views in pairs):
                if problem.spec.fp8:
                    steps.append(fp8.library_call(problem.spec.fp8, *pair))
                else:
                    steps.append(partial(torch.matmul, *(padded(id(each)) for each in pair)))
            steps.append(epilogue)
        return steps

    return [partial(_run_all, steps_on(tensors)) for tensors in sets]


def plain_pass(moved_bytes: int, device: torch.device) -> Call:
    source, target = torch.empty(2, moved_bytes // 64 * 8, dtype=torch.int32, device=device)
    return partial(torch.bitwise_not, source, out=target)


def _run_all(steps: Sequence[Call]) -> None:
    for step in steps:
        step()


def random_tensors(problems: Sequence[Problem], exact: bool) -> list[torch.Tensor]:
    """Exact inputs are small multiples of a power of two: their sums are the same in any order."""
    generator = torch.Generator(problems[0].device).manual_seed(0)
    tensors: list[torch.Tensor] = []
    for problem in problems:
        scale = 2.0 ** -(sum(problem.depths).bit_length() // 4)
        for view in problem.views:
            if tensors and view.source == 0 and problem.a == problems[0].a:
                tensors.append(tensors[0])
                continue
            tensors.append(view.allocate(problem.device))
            flat = view.flat(tensors[-1])
            if view.source >= problem.first_output:
                flat.view(torch.uint8).fill_(255)  # NaN, so that a tile that is never stored shows
            elif not view.dtype.is_floating_point:
                flat.random_(0, 2, generator=generator).add_(view.dtype != torch.bool)
            elif problem.spec.fp8 and view.dtype.itemsize != 2:
                fp8.fill(flat, scale, exact, generator)
            elif view.dtype.itemsize == 1:
                flat.view(torch.uint8).random_(40, 64, generator=generator)
            elif exact:
                flat.random_(-2, 2, generator=generator).add_(0.5).mul_(scale)
            else:
                flat.normal_(std=scale, generator=generator)
    return tensors


def sample(problem: Problem) -> dict[str, torch.Tensor]:
    """The batches, rows and columns that are checked, ready to broadcast against one another."""
    blocks = partial(_spread_blocks, problem.device)
    batches = blocks(problem.batches, 1, 4)
    rows, columns = blocks(problem.rows, BAND_ROWS, 16 // len(batches)), blocks(problem.columns, max(SPANS), 16)
    return {"b": batches[:, None, None], "m": rows[None, :, None], "n": columns[None, None, :]}


def is_right(problem: Problem, tensors: Tensors, row_scales: torch.Tensor | None = None) -> bool:
    """`row_scales` is a column that multiplies the products."""
    at = sample(problem)
    batches, rows, columns = (each.flatten() for each in at.values())

    def product(a: View, b: View) -> torch.Tensor:
        left, right = tensors[a.source][..., rows, :], tensors[b.source][..., columns]
        if problem.block_scales:
            left, right = fp8.with_block_scales(problem, tensors, b, left, right, rows, columns)
        left, right = (each[batches] if each.dim() == 3 else each[None] for each in (left, right))
        return left.float() @ right.float() * (1 if row_scales is None else row_scales[rows])

    products = [[product(a, b) for b in problem.b_of(index)] for index, a in enumerate(problem.a)]
    inputs = [elements_at(tensors, at, problem.spec.span, side) for side in problem.input_tensors]
    return outputs_agree(problem, tensors, at, products, inputs)


def outputs_agree(
    problem: Problem, tensors: Tensors, at: dict[str, torch.Tensor], products: Sequence[Tensors], inputs: Tensors
) -> bool:
    """`products`, by K segment and N segment, and `inputs` hold the elements that are sampled `at`."""
    spec = problem.spec
    sums = [torch.stack(terms).sum(0) for terms in zip(*products, strict=True)]
    wanted = evaluate(spec, sums, inputs, list(at.values()))
    # After an approximate function, a value can land on the other side of a step.
    jumps = any(
        not step.dtype.is_floating_point
        or (step.op in OPERATIONS and OPERATIONS[step.op].jumps)
        or (step.op == "cast" and step.dtype in FP8_DTYPES)
        for step in spec.program
    )
    got = (elements_at(tensors, at, spec.span, side) for side in problem.outputs)
    return all(_wrong_share(*pair) <= (0.01 if jumps else 0) for pair in zip(got, wanted, strict=True))


def _spread_blocks(device: torch.device, size: int, block: int, count: int) -> torch.Tensor:
    """The indices of up to `count` aligned blocks, the first and the last among them."""
    last = (size - 1) // block
    starts = sorted({block * (last * position // (count - 1)) for position in range(count)})
    return torch.tensor([index for start in starts for index in range(start, min(start + block, size))], device=device)


def elements_at(tensors: Tensors, at: dict[str, torch.Tensor], span: int, side: Reached) -> torch.Tensor:
    rest, indices = dict(at), []
    if side.grouped:
        rest[side.grouped] = rest[side.grouped] // (GROUP_ROWS if side.grouped == "m" else span)
    if side.halved:
        rest["n"] = rest["n"] // 2
    for axis, size in reversed(list(zip(side.axes, side.view.shape, strict=True))):
        indices.append(rest[axis] % size)
        rest[axis] = rest[axis] // size
    return side.view.tensor(tensors)[tuple(reversed(indices))]


def _padded(matrix: torch.Tensor) -> torch.Tensor:
    """`matrix` in the same layout, with sizes that are multiples of 8."""
    if matrix.stride(-1) != 1 and matrix.stride(-2) == 1:
        return _padded(matrix.mT).mT
    extra = [-size % 8 for size in matrix.shape[-2:]]
    return torch.nn.functional.pad(matrix, (0, extra[1], 0, extra[0])) if any(extra) else matrix


def _wrong_share(got: torch.Tensor, wanted: torch.Tensor) -> float:
    if not got.is_floating_point():
        return float((got != wanted).float().mean())
    got, wanted = got.float(), wanted.float().expand_as(got)
    typical = float(wanted.nan_to_num(0, 0, 0).abs().mean())
    return float((~torch.isclose(got, wanted, rtol=0.02, atol=0.02 * typical, equal_nan=True)).float().mean())
