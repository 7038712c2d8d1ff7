"""The template of one indexed matmul with its epilogue."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ...epilogue.table import PAIRINGS
from ...epilogue.text import to_text
from ...runtime.launch import Launch, Pointer, Wide
from ...runtime.plan import Plan
from ...runtime.template import Policy, Scratch
from ...runtime.views import View, ceil_div
from ..gemm.source import joint_module, kernel_name
from ..gemm.template import ProductTemplate, bucket_of
from ..grouped import trial
from ..grouped.problem import GroupedProblem
from ..pointers import Extent
from .config import RUN, Config
from .kernel import Arguments, Operand, indexed_gemv

_STEP_ELEMENTS = 2**13  # of weights: 16 KB in flight for each block, in 32 registers of each thread
_SHALLOWEST = 32


@dataclass(frozen=True)
class Tile:
    width: int
    depth: int

    def __str__(self) -> str:
        return f"one row, {self.width} columns, depth {self.depth}"


@dataclass(frozen=True)
class Configs:
    each: tuple[Config]


@dataclass(frozen=True)
class IndexedTemplate(ProductTemplate[Tile]):
    """It has no baseline: PyTorch would first copy each row's weight."""

    problem: GroupedProblem
    policy: Policy

    @cached_property
    def key(self) -> object:
        return to_text(self.problem.spec.generic()), bucket_of(self.problem, self.policy), self._configure(Tile(0, 0))

    def candidates(self) -> list[Tile]:
        """Those that leave the least of their last K step empty, and of these the narrowest, which give most blocks."""
        spec, (depth,) = self.problem.spec, self.problem.depths
        widths = [spec.span] if spec.span else [8, 16, 32] if self._is_transposed else [32, 64]
        steps = (_STEP_ELEMENTS, 2 * _STEP_ELEMENTS)
        tiles = [Tile(width, max(_SHALLOWEST, step // width // spec.n_segments)) for step in steps for width in widths]
        ranked = sorted(dict.fromkeys(tiles), key=lambda tile: round(-depth % tile.depth / depth, 1))
        return ranked[:1] if spec.early else ranked[:3]  # timing one kernel cannot show how it overlaps with another

    def fallbacks(self) -> list[Tile]:
        return [Tile(self.problem.spec.span or 32, _SHALLOWEST)]

    def restore(self, fields: list[Any]) -> Tile:
        return Tile(*fields)

    def plan(self, choice: Tile) -> Plan:
        problem, config = self.problem, self._configure(choice)
        arguments = Arguments(
            _operand(problem.a[0], config.a_aligned),
            tuple(_operand(each, config.b_aligned) for each in problem.b),
            _operand(problem.offsets, False),
            tuple(each.by_pointer() for each in problem.inputs),
            tuple(each.by_pointer() for each in problem.outputs),
            problem.groups,
            problem.depths[0],
            Extent(problem.rows, problem.columns),
        )
        module = joint_module((problem.spec,), kernel_name(problem.spec), indexed_gemv)
        grid = (problem.rows * ceil_div(problem.columns, choice.width), 1, 1)
        return Plan((Launch(module.kernel, grid, ((arguments,),), Configs((config,))),))

    def scratch(self) -> Scratch:
        return trial.scratch(self.problem)

    def agrees(self, choice: Tile) -> bool:
        return trial.agrees(self.problem, self.plan(choice))

    @property
    def _is_transposed(self) -> bool:
        _, along_k, along_n = self.problem.b[0].strides
        return along_k <= along_n

    def _configure(self, tile: Tile) -> Config:
        problem, spec = self.problem, self.problem.spec
        tables = [each.transposed() if self._is_transposed else each for each in problem.b]
        return Config(
            tile.width,
            tile.depth,
            spec.n_segments,
            self._is_transposed,
            _lies_in_runs(problem.a[0]),
            all(map(_lies_in_runs, tables)),
            tuple(sorted({PAIRINGS[step.op].distance for step in spec.program if step.op in PAIRINGS})),
            tuple(each.access for each in problem.inputs),
            tuple(each.access for each in problem.outputs),
            spec.early,
        )


def _lies_in_runs(view: View) -> bool:
    return view.aligned and view.strides[-1] == 1 and all(n % RUN == 0 for n in (view.shape[-1], *view.strides[:-1]))


def _operand(view: View, aligned: bool) -> Operand:
    return Operand(Pointer(view, aligned), tuple(map(Wide, view.strides)))
