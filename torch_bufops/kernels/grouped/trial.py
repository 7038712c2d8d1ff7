"""Scratch tensors for a grouped GEMM, the check against its spec, and the unfused form."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from ...epilogue.fp8 import as_movable
from ...runtime.launch import new_route
from ...runtime.plan import Plan, Tensors
from ...runtime.template import Scratch
from ...runtime.timing import Call
from ...runtime.views import View
from ...toolchain.descriptors import TMA_ALIGNMENT
from ..fp8 import trial as fp8
from ..gemm import trial as dense
from .operands import gathered
from .problem import GroupedProblem


def scratch(problem: GroupedProblem) -> Scratch:
    """Groups of about one size, as a trained router gives. Weights and side inputs come from memory."""
    shares = 1 + 0.1 * torch.randn(problem.groups, generator=_generator(), device="cpu")
    # PyTorch's own kernel asserts this alignment where the ragged axis is an operand's innermost.
    ends = _aligned(_ends(shares, problem.total), problem)
    cold = [source for source in range(len(problem.a), problem.spec.offsets_position) if source not in problem.tables]
    return Scratch(_tensors(problem, ends, least_index=0, exact=False), cold)


def agrees(problem: GroupedProblem, plan: Plan) -> bool:
    """Whether `plan` computes the spec, with uneven and empty groups, and with rows past the last."""
    shares = torch.rand(problem.groups + 1, generator=_generator(), device="cpu")
    shares[1:-1:3] = 0
    ends = _ends(shares, problem.total)[:-1]
    ends = _aligned(ends, problem) if problem.spec.fp8 and problem.spec.ragged == "k" else ends
    tensors = _tensors(problem, ends, least_index=-1, exact=True)
    plan.run(new_route(), tensors)
    return _is_right(problem, tensors)


def unfused_calls(problem: GroupedProblem, unfused_bytes: int, sets: Sequence[Tensors]) -> list[Call]:
    """ATen's gathers and grouped matmuls. A plain pass over `unfused_bytes` stands in for the epilogue."""
    epilogue = dense.plain_pass(unfused_bytes, problem.device)
    scaled = problem.spec.fp8 and fp8.grouped_library_matmul(problem.spec.fp8)

    def operand(tensors: Tensors, position: int) -> torch.Tensor:
        if table := problem.tables.get(position):
            index = problem.index_of(position).tensor(tensors)
            return as_movable(table.tensor(tensors)).index_select(0, index).view(table.dtype)
        return tensors[position] if position >= len(problem.a) else problem.ragged_first(position).tensor(tensors)

    def accepted(position: int, tensor: torch.Tensor) -> torch.Tensor:
        """ATen refuses half of a weight that starts or ends off 16 bytes, though it takes the whole."""
        view = View.of(0, tensor)
        tensor = tensor if view.aligned else replace(view, misalignment=0).clone([tensor])
        return fp8.with_padded_columns(tensor) if scaled and 0 < position < problem.spec.first_input else tensor

    def multiply(a: torch.Tensor, b: torch.Tensor, offsets: torch.Tensor) -> torch.Tensor:
        """One group stands for a dense matmul."""
        if scaled:
            return scaled(a, b, offsets)
        return a @ b.squeeze(0) if problem.groups == 1 else torch.nn.functional.grouped_mm(a, b, offs=offsets)

    def run(tensors: Tensors) -> None:
        for index in range(len(problem.a)):
            a = operand(tensors, index) if problem.spec.ragged == "m" else operand(tensors, index).mT
            for b in problem.b_of(index):
                multiply(a, operand(tensors, b.source), tensors[problem.offsets.source])
        epilogue()

    return [partial(run, list(itertools.starmap(accepted, enumerate(tensors)))) for tensors in sets]


def _generator() -> torch.Generator:
    return torch.Generator().manual_seed(0)


def _ends(shares: torch.Tensor, total: int) -> torch.Tensor:
    running = shares.double().cumsum(0)
    return (running / running[-1] * total).int()


def _aligned(ends: torch.Tensor, problem: GroupedProblem) -> torch.Tensor:
    unit = TMA_ALIGNMENT // problem.spec.dtype.itemsize
    return ends // unit * unit


def _tensors(problem: GroupedProblem, ends: torch.Tensor, least_index: int, exact: bool) -> list[torch.Tensor]:
    tensors = dense.random_tensors([problem], exact)
    offsets = problem.offsets
    if problem.spec.ragged == "i":  # each row's group, in the place of offsets
        ends = torch.randperm(max(problem.rows, problem.groups), generator=_generator(), device="cpu")
        ends = ends[: problem.rows] % problem.groups
    if offsets.strides[0]:
        tensors[offsets.source].copy_(ends)
    else:
        offsets.flat(tensors[offsets.source]).fill_(int(ends[0]))
    for position, table in problem.tables.items():
        index = problem.index_of(position).tensor(tensors)
        rows = torch.randint(least_index, max(table.shape[0], 1), index.shape, generator=_generator(), device="cpu")
        index.copy_(rows.clamp(max=table.shape[0] - 1))
    return tensors


def _is_right(problem: GroupedProblem, tensors: Tensors) -> bool:
    at = dense.sample(problem)
    batches, rows, columns = (each.flatten() for each in at.values())
    ends = tensors[problem.offsets.source].contiguous()

    def ragged(position: int) -> torch.Tensor:
        is_gathered = position in problem.tables
        return gathered(problem, position, tensors) if is_gathered else problem.ragged_first(position).tensor(tensors)

    def by_rows(a: torch.Tensor, b: int) -> torch.Tensor:
        left, product = a[rows].float(), a.new_zeros(1, len(rows), len(columns), dtype=torch.float32)
        for group in groups[groups < problem.groups].unique().tolist():
            product[0, groups == group] = left[groups == group] @ tensors[b][group][:, columns].float()
        return product

    def by_depth(a: torch.Tensor, b: int) -> torch.Tensor:
        right, spans = ragged(b), [slice(*span) for span in itertools.pairwise([0, *ends.tolist()])]
        chosen = (spans[group] for group in batches.tolist())
        return torch.stack([a[span][:, rows].float().T @ right[span][:, columns].float() for span in chosen])

    if problem.spec.ragged != "k":
        groups = ends[rows] if problem.spec.ragged == "i" else torch.searchsorted(ends, rows.int(), right=True)
        at["b"] = groups.clamp(max=problem.groups - 1)[None, :, None]
    product = by_depth if problem.spec.ragged == "k" else by_rows
    products = [[product(ragged(a), b.source) for b in problem.b_of(a)] for a in range(len(problem.a))]
    inputs = [
        gathered(problem, side.index.source, tensors)[at["m"], at["n"]]
        if side.index
        else dense.elements_at(tensors, at, problem.spec.span, side)
        for side in problem.input_tensors
    ]
    return dense.outputs_agree(problem, tensors, at, products, inputs)
