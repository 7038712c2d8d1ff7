"""A grouped spec together with the geometry of one call."""

from dataclasses import dataclass, replace
from functools import cached_property

from ...runtime.views import View, ceil_div
from ..access import Reached
from ..gemm.config import Tiling
from ..gemm.problem import Problem


@dataclass(frozen=True)
class GroupedProblem(Problem):
    @property
    def offsets(self) -> View:
        return self.views[self.spec.offsets_position]

    @property
    def groups(self) -> int:
        return (self.b[0] if self.spec.ragged == "i" else self.offsets).shape[0]

    @property
    def total(self) -> int:
        """The size of the ragged axis."""
        return self.depths[0] if self.spec.ragged == "k" else self.rows

    @property
    def sizes(self) -> dict[str, int]:
        return super().sizes | {"b": self.groups}

    @property
    def flops(self) -> int:
        return 2 * self.rows * self.columns * sum(self.depths)

    @cached_property
    def tables(self) -> dict[int, View]:
        """By the position of the tensor that is gathered from each."""
        return dict(zip(self.spec.gathered, self.views[self.spec.offsets_position + 1 :], strict=False))

    @cached_property
    def input_tensors(self) -> tuple[Reached, ...]:
        views = self.views[self.spec.first_input : self.spec.offsets_position]
        return tuple(
            Reached(self.tables[view.source], kind.axes, index=self.index_of(view.source))
            if view.source in self.tables
            else Reached(view, kind.axes)
            for view, kind in zip(views, self.spec.inputs, strict=True)
        )

    def ragged_first(self, position: int) -> View:
        """A matrix among the operands and inputs, with its ragged axis outermost."""
        view = self.views[position]
        if len(view.shape) == 2:
            return view
        return replace(view, shape=view.shape[1:], strides=view.strides[1:]).transposed()  # `a`, with a ragged K

    def index_of(self, position: int) -> View:
        matrix = self.ragged_first(position)
        return replace(matrix, shape=matrix.shape[:1], strides=matrix.strides[:1])

    def as_dense(self, ragged_size: int) -> Problem:
        """A GEMM with this many rows, or this K for each group."""
        axis = -2 if self.spec.ragged == "m" else -1
        resized = (replace(a, shape=(*a.shape[:axis], ragged_size, *a.shape[axis:][1:])) for a in self.a)
        return Problem(self.spec, (*resized, *self.views[len(self.a) :]), self.device)

    def typical(self, tiling: Tiling) -> Problem:
        """A GEMM that takes about as long, if each group leaves half of a tile or of a K step empty."""
        if self.spec.ragged == "m":
            return self.as_dense(self.total + min(self.groups * tiling.rows // 2, self.total * tiling.rows))
        return self.as_dense(max(1, ceil_div(self.total, self.groups)))
