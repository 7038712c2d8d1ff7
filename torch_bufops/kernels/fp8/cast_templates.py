"""The templates of the quantizing kernels, and the callables that run them."""

from abc import abstractmethod
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from ...runtime import tuning
from ...runtime.dispatch import Dispatcher
from ...runtime.launch import Launch, Pointer, Wide, new_route
from ...runtime.plan import Plan, Tensors
from ...runtime.template import Policy, Scratch, Template
from ...runtime.views import View, ceil_div
from ..grouped.tables import Offsets
from . import casts
from .casts import Matrix, Target
from .recipe import GROUP_UNIT, quantized, quantized_groups, scaled_cast, transposed_and_padded

SOURCE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
TILE = 128  # rows and columns that give one maximum of each
ROW_OF_A_WARPGROUP = 16384  # columns that its registers can hold
MAX_ROW = 2 * ROW_OF_A_WARPGROUP


@dataclass(frozen=True)
class Patches:
    """A block takes `steps` tiles, one below the other. A thread's patch of a tile has 8 columns."""

    rows: int
    columns: int
    thread_rows: int
    lanes_across: int  # the threads of a warp that lie side by side
    steps: int = 1
    launch_warps: int = 4


@dataclass(frozen=True)
class _TileTemplate(Template[Patches]):
    """A block for each tile of the first tensor."""

    views: tuple[View, ...]
    device: torch.device
    policy: Policy

    @property
    def subject(self) -> str:
        return f"{self._kernel.__name__} at {self.views[0].shape}"

    @property
    def key(self) -> object:
        return [view.dtype for view in self.views], self.candidates()

    def restore(self, fields: list[Any]) -> Patches:
        return Patches(*fields)

    def plan(self, choice: Patches) -> Plan:
        source, stages = self.views[0], []
        if not (source.aligned and source.strides[1] == 1 and source.strides[0] % 8 == 0):
            stages.append(lambda tensors: tensors[0].clone(memory_format=torch.contiguous_format))
            source = View.dense(len(self.views), source.dtype, source.shape)
        tiles = self._blocks_down(choice) * ceil_div(source.shape[1], choice.columns)
        return Plan((Launch(self._kernel, (tiles, 1, 1), (_matrix(source), *self._results), choice),), tuple(stages))

    def scratch(self) -> Scratch:
        generator = torch.Generator(self.device).manual_seed(0)
        tensors = [view.allocate(self.device) for view in self.views]
        for view, tensor in zip(self.views, tensors, strict=True):
            if view.dtype in SOURCE_DTYPES:
                view.flat(tensor).normal_(std=8, generator=generator)
        return Scratch(tensors)

    def agrees(self, choice: Patches) -> bool:
        tensors = self.scratch().tensors
        self.plan(choice).run(new_route(), tensors)
        return self._is_right(tensors)

    def _blocks_down(self, choice: Patches) -> int:
        return ceil_div(self.views[0].shape[0], choice.rows * choice.steps)

    @property
    @abstractmethod
    def _kernel(self) -> Any: ...

    @property
    @abstractmethod
    def _results(self) -> tuple[Any, ...]:
        """The kernel's arguments after the source."""

    @abstractmethod
    def _is_right(self, tensors: Tensors) -> bool: ...


class MaximaTemplate(_TileTemplate):
    """Its tensors are the matrix, and the contiguous maxima of its tiles' rows and columns."""

    def candidates(self) -> list[Patches]:
        return [Patches(16, TILE, 1, 8, TILE // 16)]

    @property
    def _kernel(self) -> Any:
        return casts.bufops_fp8_maxima

    @property
    def _results(self) -> tuple[Any, ...]:
        return tuple(Pointer(view, False) for view in self.views[1:])

    def _is_right(self, tensors: Tensors) -> bool:
        magnitudes, of_rows, of_columns = tensors[0].abs(), *tensors[1:]
        return torch.equal(of_rows.amax(0), magnitudes.amax(1)) and torch.equal(of_columns.amax(0), magnitudes.amax(0))


class CastTemplate(_TileTemplate):
    """Its tensors are the matrix; the factors and result of the transposed layout; and those of its own, if wanted."""

    def candidates(self) -> list[Patches]:
        return [Patches(128, 64, 8, 8)]

    @property
    def _kernel(self) -> Any:
        return casts.bufops_fp8_cast

    @property
    def _results(self) -> tuple[Any, ...]:
        pairs = zip(self.views[1::2], self.views[2::2], strict=True)
        targets = [Target(_matrix(result), Pointer(factors, False), factors.strides[0]) for factors, result in pairs]
        return tuple(targets[1:]), targets[0]

    def _is_right(self, tensors: Tensors) -> bool:
        layouts = zip((transposed_and_padded(tensors[0]), tensors[0]), tensors[1::2], tensors[2::2], strict=False)
        return all(
            torch.equal(result.view(torch.uint8), scaled_cast(matrix, factors, result.dtype).view(torch.uint8))
            for matrix, factors, result in layouts
        )


class RowsTemplate(_TileTemplate):
    """Its tensors are the matrix, and its contiguous FP8 form and scales."""

    def candidates(self) -> list[Patches]:
        columns = max(256, 1 << (self.views[0].shape[1] - 1).bit_length())
        rows, warps = max(1, ROW_OF_A_WARPGROUP // 2 // columns), 4 * ceil_div(columns, ROW_OF_A_WARPGROUP)
        return [Patches(rows, columns, 1, 32, launch_warps=warps)]

    @property
    def _kernel(self) -> Any:
        return casts.bufops_fp8_rows

    @property
    def _results(self) -> tuple[Any, ...]:
        return _matrix(self.views[1]), Pointer(self.views[2], False)

    def _is_right(self, tensors: Tensors) -> bool:
        pairs = zip(tensors[1:], quantized(tensors[0]), strict=True)
        return all(torch.equal(got.float(), wanted.float()) for got, wanted in pairs)


class GroupsTemplate(_TileTemplate):
    """Its tensors are the matrix, the offsets, the three results of `quantized_groups`, and the index if any."""

    def candidates(self) -> list[Patches]:
        return [Patches(GROUP_UNIT, 64, 8, 8)]

    def scratch(self) -> Scratch:
        """Uneven groups, with rows past the last."""
        tensors, generator = super().scratch().tensors, torch.Generator(self.device).manual_seed(0)
        offsets = self.views[1].flat(tensors[1])
        offsets.copy_(offsets.random_(0, self._rows + 1, generator=generator).sort().values)
        for view in self.views[5:]:
            view.flat(tensors[5]).random_(-1, len(tensors[0]), generator=generator)
        return Scratch(tensors)

    @property
    def _rows(self) -> int:
        return self.views[5 if len(self.views) > 5 else 0].shape[0]

    def _blocks_down(self, choice: Patches) -> int:
        return self.views[1].shape[0]

    @property
    def _kernel(self) -> Any:
        return casts.bufops_fp8_groups

    @property
    def _results(self) -> tuple[Any, ...]:
        _, offsets, result, scales, ends, *indices = self.views
        index = tuple(part for each in indices for part in (Pointer(each, False), each.strides[0]))
        groups = Offsets(Pointer(offsets, False), Wide(offsets.strides[0]), offsets.shape[0], self._rows)
        return index, groups, _matrix(result), Pointer(scales, False), Pointer(ends, False)

    def _is_right(self, tensors: Tensors) -> bool:
        matrix, offsets, result, scales, ends, *indices = tensors
        values, *wanted = quantized_groups(matrix, indices[0] if indices else None, offsets)
        got = result[:, : values.shape[1]].view(torch.uint8), scales, ends
        return all(map(torch.equal, got, (values.view(torch.uint8), *wanted)))


def _matrix(view: View) -> Matrix:
    return Matrix(Pointer(view, True), view.shape[0], view.shape[1], Wide(view.strides[0]))


def _plan(kind: Any, views: tuple[View, ...], device: torch.device) -> Plan:
    template = kind(views, device, Policy())
    return template.plan(tuning.choose(template))


find_maxima, cast, cast_rows, cast_groups = (
    Dispatcher(partial(_plan, each)) for each in (MaximaTemplate, CastTemplate, RowsTemplate, GroupsTemplate)
)
