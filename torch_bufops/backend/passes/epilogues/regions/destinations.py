"""A result that is only concatenated is stored straight into its part of the larger tensor."""

from typing import Any

import sympy
from torch.fx import Node

from .....kernels.decode.gemm_problem import MAX_ROWS
from .....ops.concatenation import Window
from .....toolchain.sizes import depends_on_data, expression_of, hint_of
from .layout import Layout, memory_order, pieces_of, quotient, size_of, strides_of_pieces
from .nodes import argument, aten, base_of, consumers, example, inductor_fuses, is_view, offsets_of, shape_of
from .region import Destination, Region
from .stores import STORED_RUN


def destinations_of(region: Region) -> dict[Node, Destination]:
    if offsets_of(region.matmuls[0]) or hint_of(region.extents["m"]) <= MAX_ROWS:
        return {}  # the kernels for groups and for few rows have stores of their own
    if 1 in shape_of(region.matmuls[0]):
        return {}  # a window has no dimension for such an axis, so the kernel would mistake the others
    found = ((node, _destination_of(node, region)) for node in region.members if not is_view(node))
    return {node: destination for node, destination in found if destination}


def _destination_of(node: Node, region: Region) -> Destination | None:
    readers = list(consumers(node))
    if len(readers) != 1 or (cat := readers[0]).target is not aten.cat.default or cat in region.members:
        return None
    if [inductor_fuses(each) for each in consumers(cat)] == [True]:
        return None  # that one kernel of Inductor's reads the parts where they lie
    parts: Any = cat.args[0]
    positions = [index for index, part in enumerate(parts) if base_of(part) is node]
    if len(positions) != 1 or parts[positions[0]] not in region.members or not _is_plain(cat):
        return None
    axis, strides = argument(cat, 1, "dim", 0), list(map(expression_of, example(cat).stride()))
    offset = sympy.Add(*(shape_of(part)[axis] for part in parts[: positions[0]])) * strides[axis]
    dimensions = _dimensions(region.members[parts[positions[0]]].layout, strides, region.extents)
    if not dimensions:
        return None
    sizes, steps = zip(*dimensions, strict=True)
    unit = STORED_RUN * max(1, 2 // example(cat).dtype.itemsize)
    if steps[-1] != 1 or any(quotient(each, unit) is None for each in (offset, sizes[-1], *steps[:-1])):
        return None
    return Destination(cat, Window(cat.name, shape_of(cat), positions[0], sizes, steps, offset))


def _is_plain(cat: Node) -> bool:
    """It neither casts, nor skips an empty tensor of another rank, and its result is row-major."""
    whole, parts = example(cat), map(example, cat.all_input_nodes)
    if any(map(depends_on_data, shape_of(cat))) or not whole.is_contiguous():
        return False
    return all((part.dtype, part.dim(), part.device) == (whole.dtype, whole.dim(), whole.device) for part in parts)


def _dimensions(layout: Layout, strides: list[sympy.Expr], extents: dict[str, sympy.Expr]) -> list[tuple[Any, Any]]:
    """The sizes and strides that cover the product's batch, rows and columns in turn. Empty for part of a product."""
    pieces, steps = pieces_of(layout), strides_of_pieces(layout, strides)
    if any(piece.axis == "s" for piece in pieces):
        return []
    dimensions: list[tuple[Any, Any]] = []
    for axis, extent in extents.items():
        along = [index for index in memory_order(pieces) if pieces[index].axis == axis]
        if size_of([pieces[index] for index in along]) != sympy.expand(extent):
            return []
        for index in along:
            size, step = pieces[index].size, steps[index]
            if index != along[0] and dimensions[-1][1] == sympy.expand(size * step):
                size *= dimensions.pop()[0]
            dimensions.append((size, step))
    return dimensions
