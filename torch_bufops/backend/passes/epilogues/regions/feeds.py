"""Views that bring a graph's tensors into the shape that the kernel takes, and its results back."""

from dataclasses import dataclass
from typing import Any

import sympy
import torch
from torch.fx import Node

from .....toolchain.sizes import expression_of, hint_of
from .branches import Side
from .layout import Layout, memory_order, pieces_of, size_of, strides_of_pieces, with_gaps
from .nodes import aten, example

MIN_SPREAD_ROWS = 256  # that repay the launch of a copy

Step = tuple[Any, ...]  # a view operator and its arguments after the tensor; sizes are SymPy expressions


@dataclass(frozen=True)
class Feed:
    """One operand of the fused operator."""

    node: Node
    steps: tuple[Step, ...] = ()

    @property
    def is_spread(self) -> bool:
        """Whether it is a copy of a table, with each value in both columns of a pair."""
        return (aten.clone.default,) in self.steps

    def at_hinted_sizes(self) -> torch.Tensor:
        """A meta tensor with the geometry that the call being compiled would have."""
        fake = example(self.node)
        sizes, strides = [hint_of(size) for size in fake.shape], [hint_of(step) for step in fake.stride()]
        storage = torch.empty(2**60 // fake.dtype.itemsize, dtype=fake.dtype, device="meta")
        tensor = storage.as_strided(sizes, strides, hint_of(fake.storage_offset()))
        for view, *arguments in self.steps:
            tensor = view(
                tensor, *(list(map(hint_of, each)) if isinstance(each, list) else hint_of(each) for each in arguments)
            )
        return tensor


def feed_for(side: Side, part: int, extents: dict[str, sympy.Expr]) -> tuple[Feed, str]:
    """The view of a side input for one index along s, and its axes."""
    pieces = pieces_of(side.layout)
    strides = strides_of_pieces(side.layout, list(map(expression_of, example(side.node).stride())))
    order = memory_order(pieces)
    steps: list[Step] = [(aten.reshape.default, [piece.size for piece in pieces]), (aten.permute.default, order)]
    ordered = [pieces[index] for index in order]
    steps += [(aten.select.int, position, part) for position, piece in enumerate(ordered) if piece.axis == "s"]
    next_stride = iter(strides[index] for index in order if pieces[index].axis != "s").__next__
    axes = ""
    sizes: list[Any] = []
    held: list[Any] = []  # the sizes before broadcasting
    for axis, extent in extents.items():
        outer_stride = None
        for size, covered in with_gaps(ordered, axis, extent):
            stride = next_stride() if covered else None
            if stride is not None and outer_stride == sympy.expand(stride * size):
                sizes[-1] = held[-1] = sizes[-1] * size  # one dimension, where that takes no copy
            else:
                axes, sizes, held = axes + axis, [*sizes, size], [*held, size if covered else 1]
            outer_stride = stride
    steps.append((aten.reshape.default, held))
    if _is_table_of_pairs(axes, sizes, held) and hint_of(extents["m"]) >= MIN_SPREAD_ROWS:
        # Spread over both columns, it is read in vectors. Single loads make a kernel outgrow the instruction cache.
        steps += [(aten.expand.default, [*held[:-1], 2]), (aten.clone.default,)]
        axes, sizes, held = axes[:-1], [*sizes[:-2], 2 * sizes[-2]], [*held[:-2], 2 * held[-2]]
        steps.append((aten.reshape.default, held))
    return Feed(side.node, (*steps, (aten.expand.default, sizes))), axes


def _is_table_of_pairs(axes: str, sizes: list[Any], held: list[Any]) -> bool:
    """Whether it has a value for each pair of neighbouring columns, the same in each head, as RoPE's angles may."""
    is_by_pairs = "m" in axes and axes.endswith("nn") and held[-2:] == [sizes[-2], 1] and sizes[-1] == 2
    return is_by_pairs and held[:-2] != sizes[:-2]


def steps_from_result(layout: Layout, order: list[int] | None = None) -> list[Step]:
    """From a contiguous output of the kernel, which holds the pieces in `order`, to a tensor with `layout`."""
    pieces = pieces_of(layout)
    order = order or memory_order(pieces)
    return [
        (aten.reshape.default, [pieces[index].size for index in order]),
        (aten.permute.default, [order.index(index) for index in range(len(order))]),
        (aten.reshape.default, [size_of(dimension) for dimension in layout]),
    ]
