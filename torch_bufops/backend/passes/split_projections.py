"""Run a packed projection, such as one weight for Q, K and V, as siblings, so that each part has its own epilogue."""

import math
from collections.abc import Iterator

import sympy
from torch.fx import Graph, Node

from ...epilogue.builder import Unsupported
from ...epilogue.spec import MATMUL_DTYPES
from ...ops.attention_fused import fused_attention
from ...runtime.views import ALIGNED_COLUMNS
from ...toolchain.inductor import accept_any_strides
from ...toolchain.sizes import hint_of
from ..options import Options
from .epilogues.candidates import BARE_MATMUL_FLOPS
from .epilogues.few_rows import has_few_rows
from .epilogues.regions.cuts import CUTS, cut_of
from .epilogues.regions.elementwise import is_elementwise
from .epilogues.regions.layout import Layout, Piece, layout_of, reshaped, size_of
from .epilogues.regions.nodes import (
    RESHAPES,
    SPLITS,
    add_call,
    aten,
    consumers,
    example,
    first_input,
    matmul_operands,
    matmul_sizes,
    reachable,
    shape_of,
)
from .epilogues.siblings import MAX_SIBLINGS


def split_projections(graph: Graph, options: Options) -> None:
    for matmul in [node for node in graph.nodes if node.target in (aten.mm.default, aten.addmm.default)]:
        result, sizes = example(matmul), matmul_sizes(matmul)
        if result.dtype not in MATMUL_DTYPES or not options.runs_kernels_on(result.device):
            continue
        # Apart, as they would run if their launch lost its race, small parts would be slower than the whole.
        pays = options.force or 2 * math.prod(map(hint_of, sizes)) >= MAX_SIBLINGS * BARE_MATMUL_FLOPS
        few_rows = has_few_rows(matmul, options)
        is_fixed = all(size.is_Integer for size in sizes) and 0 not in sizes
        if (pays or few_rows) and is_fixed and (parts := _parts_of(matmul, few_rows)):
            for cut, columns in parts.items():
                for reader in consumers(cut):
                    if few_rows and reader.target is fused_attention:
                        accept_any_strides(reader)
                cut.replace_all_uses_with(_part(matmul, columns, cut))


def _parts_of(matmul: Node, few_rows: bool) -> dict[Node, tuple[int, int]]:
    """The columns of each cut, if cuts are all that use `matmul` and one of them has something to fuse."""
    rows, columns = shape_of(matmul)
    try:
        parts = dict(_cuts(matmul, layout_of([Piece("m", rows)], [Piece("n", columns)]), columns))
    except Unsupported:
        return {}
    bounds = [bound for part in sorted(parts.values()) for bound in part]
    readers = [user for cut in parts for user in consumers(cut)]
    # Two parts are a gate's halves, which one tile holds together.
    tiles = 2 < len(parts) <= MAX_SIBLINGS and bounds == sorted(bounds) and not any(b % ALIGNED_COLUMNS for b in bounds)
    sees_strides = any(user.op == "output" for user in readers)
    fuses = any(is_elementwise(user) or (few_rows and user.target is aten.index_put.default) for user in readers)
    return parts if tiles and not sees_strides and fuses else {}


def _cuts(node: Node, layout: Layout, columns: sympy.Expr) -> Iterator[tuple[Node, tuple[int, int]]]:
    layouts = {node: layout}
    for user in reachable(node, lambda user: user.target in (*RESHAPES, *SPLITS)):
        layout = layouts.get(first_input(user), ())
        if user.target in (*RESHAPES, *SPLITS):
            layouts[user] = layout if user.target in SPLITS else reshaped(layout, shape_of(user))
        elif user.target in CUTS:
            cut = cut_of(user)
            piece, *inner = layout[cut.axis] or (Piece("", sympy.Integer(1)),)
            if (
                piece.axis != "n"
                or inner
                or cut.step != 1
                or size_of([piece]) * piece.step != columns
                or not cut.length
            ):
                raise Unsupported
            yield user, (int(cut.start * piece.step), int((cut.start + cut.length) * piece.step))
        else:
            raise Unsupported


def _part(matmul: Node, columns: tuple[int, int], cut: Node) -> Node:
    a, b, addend = matmul_operands(matmul)
    with matmul.graph.inserting_before(matmul):
        if addend and shape_of(addend)[-1:] == shape_of(matmul)[-1:]:
            addend = add_call(matmul, aten.slice.Tensor, addend, -1, *columns)
        operands = filter(None, (addend, a, add_call(matmul, aten.slice.Tensor, b, -1, *columns)))
        product = add_call(matmul, matmul.target, *operands, **matmul.kwargs)
        return add_call(matmul, aten.reshape.default, product, list(example(cut).shape))
