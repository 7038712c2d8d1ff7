"""Try plans out on scratch tensors. The user's tensors and random state are never touched."""

import itertools
import math
import random
import statistics
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import torch

from ..epilogue.evaluate import evaluate
from ..epilogue.spec import SPANS
from ..epilogue.table import GROUP_ROWS, OPERATIONS
from ..kernels.hopper import BAND_ROWS
from ..toolchain.torch_private import stall_stream
from .launch import new_route
from .plan import Plan
from .problem import Problem, Reached
from .views import View

ROUNDS = 5
TURN_US = 3000
HEAVY_US = 60  # a call this long outlasts its own launch
WARM_UP_US = 120_000
MAX_CALLS = 20  # in a turn
_STALL_CYCLES_PER_CALL = 400_000  # longer than the host needs to queue a call

Name = TypeVar("Name", bound=Hashable)


class Trial:
    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.tensors = [view.allocate(problem.device) for view in problem.views]
        self._launched = self.tensors
        self._generator = torch.Generator(problem.device).manual_seed(0)
        self._fill(exact=False)

    @classmethod
    def for_siblings(cls, problems: Sequence[Problem]) -> list["Trial"]:
        """Each runs a plan on the tensors of all, and checks its own."""
        trials = list(map(cls, problems))
        for trial in trials:
            if trial.problem.a == problems[0].a:
                trial.tensors[0] = trials[0].tensors[0]
        for trial in trials:
            trial._launched = [tensor for each in trials for tensor in each.tensors]
        return trials

    def runner(self, plan: Plan, alone: bool = False) -> Callable[[], None]:
        return partial(plan.run, new_route(), self.tensors if alone else self._launched)

    def unfused_runner(self, tail_bytes: int) -> Callable[[], None]:
        """ATen's matmuls, padded as Inductor pads them, then a pass over as many bytes as the unfused tail moves."""
        problem = self.problem
        operands = {view.source: _padded(self.tensors[view.source]) for view in problem.a + problem.b}
        pairs = [
            (operands[a.source], operands[b.source]) for index, a in enumerate(problem.a) for b in problem.b_of(index)
        ]
        tail = torch.empty(2, tail_bytes // 64 * 8, dtype=torch.int32, device=problem.device)

        def run() -> None:
            for a, b in pairs:
                a @ b
            torch.bitwise_not(tail[0], out=tail[1])

        return run

    def agrees(self, plan: Plan) -> bool:
        """Whether `plan` computes the spec, on blocks spread over the whole result."""
        problem, spec = self.problem, self.problem.spec
        self._fill(exact=True)
        self.runner(plan)()
        batches = self._blocks(problem.batches, 1, 4)
        rows, columns = (
            self._blocks(problem.rows, BAND_ROWS, 16 // len(batches)),
            self._blocks(problem.columns, max(SPANS), 16),
        )
        at = {"b": batches[:, None, None], "m": rows[None, :, None], "n": columns[None, None, :]}

        def product(a: View, b: View) -> torch.Tensor:
            left, right = self.tensors[a.source][..., rows, :], self.tensors[b.source][..., columns]
            left, right = (each[batches] if each.dim() == 3 else each[None] for each in (left, right))
            return left.float() @ right.float()

        products = [[product(a, b) for b in problem.b_of(index)] for index, a in enumerate(problem.a)]
        sums = [torch.stack(terms).sum(0) for terms in zip(*products, strict=True)]
        wanted = evaluate(spec, sums, [self._gather(each, at) for each in problem.inputs], list(at.values()))
        # After an approximate function, a value can land on the other side of a step.
        jumps = any(
            not step.dtype.is_floating_point or (step.op in OPERATIONS and OPERATIONS[step.op].jumps)
            for step in spec.program
        )
        got = (self._gather(each, at) for each in problem.outputs)
        return all(_wrong_share(*pair) <= (0.01 if jumps else 0) for pair in zip(got, wanted, strict=True))

    def _fill(self, exact: bool) -> None:
        """Random inputs. Exact ones are small multiples of a power of two: their sums are the same in any order."""
        problem = self.problem
        scale = 2.0 ** -(sum(problem.depths).bit_length() // 4)
        for view, tensor in zip(problem.views, self.tensors, strict=True):
            flat = tensor.as_strided((view.span,), (1,))
            if view.source >= problem.first_output:
                flat.view(torch.uint8).fill_(255)  # NaN, so that a tile that is never stored shows
            elif not view.dtype.is_floating_point:
                flat.random_(0, 2, generator=self._generator).add_(view.dtype != torch.bool)
            elif view.dtype.itemsize == 1:
                flat.view(torch.uint8).random_(40, 64, generator=self._generator)
            elif exact:
                flat.random_(-2, 2, generator=self._generator).add_(0.5).mul_(scale)
            else:
                flat.normal_(std=scale, generator=self._generator)

    def _blocks(self, size: int, block: int, count: int) -> torch.Tensor:
        """The indices of up to `count` aligned blocks, the first and the last among them."""
        last = (size - 1) // block
        starts = sorted({block * (last * position // (count - 1)) for position in range(count)})
        return torch.tensor(
            [index for start in starts for index in range(start, min(start + block, size))], device=self.problem.device
        )

    def _gather(self, reached: Reached, at: dict[str, torch.Tensor]) -> torch.Tensor:
        rest, indices = dict(at), []
        if reached.grouped:
            rest[reached.grouped] = rest[reached.grouped] // (
                GROUP_ROWS if reached.grouped == "m" else self.problem.spec.span
            )
        for axis, size in reversed(list(zip(reached.axes, reached.view.shape, strict=True))):
            indices.append(rest[axis] % size)
            rest[axis] = rest[axis] // size
        return reached.view.tensor(self.tensors)[tuple(reversed(indices))]


def race(contenders: Mapping[Name, Callable[[], None]]) -> dict[Name, float]:
    """Median device microseconds of a call. The GPU throttles under load, so contenders take shuffled turns."""
    for run in contenders.values():
        run()
    slowest = max(_time(run, 3, stall=True)() for run in contenders.values())
    calls = max(1, min(MAX_CALLS, round(TURN_US / slowest)))
    order = random.Random(0)
    if slowest > HEAVY_US:
        # A model keeps the GPU at its power limit, where the clock is lower and other tilings win.
        for run in itertools.islice(itertools.cycle(contenders.values()), math.ceil(WARM_UP_US / slowest)):
            run()
    turns = [name for _ in range(ROUNDS) for name in order.sample(list(contenders), len(contenders))]
    readings = [(name, _time(contenders[name], calls, stall=slowest <= HEAVY_US)) for name in turns]
    return {name: statistics.median(read() for owner, read in readings if owner == name) for name in contenders}


def _time(run: Callable[[], None], calls: int, stall: bool) -> Callable[[], float]:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    if stall:
        stall_stream(_STALL_CYCLES_PER_CALL * calls)
    start.record()
    for _ in range(calls):
        run()
    end.record()

    def read() -> float:
        end.synchronize()
        return start.elapsed_time(end) * 1000 / calls

    return read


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
