"""Run a packed projection of Q, K and V as one matmul for each, so that their norms and RoPE become epilogues.

The parts then share a launch, as separate projections do. This comes before autograd's split, so that backward is
handed the parts. Its own matmuls stay packed.
"""

import math
from collections.abc import Iterator

import sympy
from torch.fx import Graph, Node

from ...epilogue.builder import Unsupported
from ...epilogue.spec import MATMUL_DTYPES
from ...runtime.views import ALIGNED_COLUMNS
from ...toolchain.inductor import accept_any_strides, is_in_backward
from ...toolchain.sizes import depends_on_data, hint_of
from ..options import Options
from .epilogues.candidates import BARE_MATMUL_FLOPS
from .epilogues.few_rows import has_few_rows
from .epilogues.horizontal import MAX_SIBLINGS
from .epilogues.regions.cuts import CUTS, cut_of
from .epilogues.regions.elementwise import is_elementwise
from .epilogues.regions.layout import Piece, layout_of, permuted, reshaped, size_of
from .epilogues.regions.nodes import (
    RESHAPES,
    SPLITS,
    argument,
    aten,
    consumers,
    example,
    first_input,
    is_view,
    matmul_operands,
    matmul_sizes,
    reachable,
    reduces_last_axis,
    shape_of,
    update_example,
)
from .epilogues.regions.sizes import Sizes
from .writer import Writer


def split_projections(graph: Graph, options: Options) -> None:
    sizes = Sizes(graph)
    for matmul in [node for node in graph.nodes if node.target in (aten.mm.default, aten.addmm.default)]:
        parts = _parts_of(matmul) if _is_worth_splitting(matmul, options) else {}
        if parts and sizes.can_compute(list(map(shape_of, parts))):
            for node in (matmul, *reachable(matmul, _is_rearrangement)):
                sizes.detach(node)
            for cut, columns in parts.items():
                _replace(cut, _part(matmul, columns, cut, sizes))


def _is_worth_splitting(matmul: Node, options: Options) -> bool:
    """Where the joint launch loses to cuBLAS the parts run one by one, and small ones are slower than the whole."""
    result, (rows, columns, depth) = example(matmul), matmul_sizes(matmul)
    if result.dtype not in MATMUL_DTYPES or not options.runs_kernels_on(result.device) or is_in_backward(matmul):
        return False
    if any(map(depends_on_data, (rows, depth))) or not columns.is_Integer or 0 in (rows, columns, depth):
        return False
    flops = 2 * math.prod(map(hint_of, (rows, columns, depth)))
    return options.force or has_few_rows(matmul, options) or flops >= MAX_SIBLINGS * BARE_MATMUL_FLOPS


def _parts_of(matmul: Node) -> dict[Node, tuple[int, int]]:
    """The columns of each cut, if cuts are all that use `matmul` and one of them leads to a norm or RoPE."""
    try:
        parts = dict(_cuts(matmul))
    except Unsupported:
        return {}
    bounds = [bound for part in sorted(parts.values()) for bound in part]
    # Two parts are a gate's halves, which one tile holds together.
    tiles = 2 < len(parts) <= MAX_SIBLINGS and bounds == sorted(bounds) and not any(b % ALIGNED_COLUMNS for b in bounds)
    readers = (user for cut in parts for user in reachable(cut, is_view))
    shows_strides = any(user.op == "output" or user.target is aten.as_strided.default for user in readers)
    return parts if tiles and not shows_strides and any(map(_works_on_heads, parts)) else {}


def _works_on_heads(cut: Node) -> bool:
    def is_mapped(node: Node) -> bool:
        return is_view(node) or is_elementwise(node) or node.target is aten.clone.default

    for user in reachable(cut, is_mapped):
        is_norm = user.target in (aten.mean.dim, aten.var_mean.correction) and reduces_last_axis(user)
        is_rope = user.target in CUTS and is_view(user) and cut_of(user).axis >= example(user).dim() - 1
        if is_norm or is_rope or user.target is aten.view_as_complex.default:
            return True
    return False


def _is_rearrangement(node: Node) -> bool:
    return node.target in (*RESHAPES, *SPLITS, aten.permute.default)


def _cuts(matmul: Node) -> Iterator[tuple[Node, tuple[int, int]]]:
    rows, columns = shape_of(matmul)
    layouts = {matmul: layout_of([Piece("m", rows)], [Piece("n", columns)])}
    for user in reachable(matmul, _is_rearrangement):
        layout = layouts.get(first_input(user), ())
        if user.target is aten.permute.default:
            layouts[user] = permuted(layout, argument(user, 1, "dims"))
        elif _is_rearrangement(user):
            layouts[user] = layout if user.target in SPLITS else reshaped(layout, shape_of(user))
        elif user.target in CUTS:
            cut = cut_of(user)
            piece, *inner = layout[cut.axis] or (Piece("", sympy.Integer(1)),)
            is_outermost = piece.axis == "n" and not inner and size_of([piece]) * piece.step == columns
            is_fixed = cut.start.is_Integer and cut.length.is_Integer and cut.length > 0
            if not (is_outermost and is_fixed and cut.step == 1):
                raise Unsupported
            yield user, (int(cut.start * piece.step), int((cut.start + cut.length) * piece.step))
        else:
            raise Unsupported


def _part(matmul: Node, columns: tuple[int, int], cut: Node, sizes: Sizes) -> Node:
    """Has the shape of `cut`, and its axes in the same order in memory."""
    a, b, addend = matmul_operands(matmul)
    order = sorted(range(example(cut).dim()), key=lambda axis: -hint_of(example(cut).stride(axis)))
    with matmul.graph.inserting_before(matmul):
        if addend and shape_of(addend)[-1:] == shape_of(matmul)[-1:]:
            addend = Writer(addend)(aten.slice.Tensor, addend, -1, *columns)
        operands = filter(None, (addend, a, Writer(b)(aten.slice.Tensor, b, -1, *columns)))
        product = Writer(matmul)(matmul.target, *operands, **matmul.kwargs)
        stored = Writer(cut)(aten.view.default, product, sizes.argument([shape_of(cut)[axis] for axis in order], cut))
        return Writer(cut)(aten.permute.default, stored, [order.index(axis) for axis in range(len(order))])


def _replace(cut: Node, part: Node) -> None:
    """The part is dense, where the cut had gaps."""
    cut.replace_all_uses_with(part)
    for view in sorted(filter(is_view, reachable(part, is_view))):
        update_example(view)
    for reader in consumers(part):
        if getattr(reader.target, "namespace", None) == "bufops":
            accept_any_strides(reader)
