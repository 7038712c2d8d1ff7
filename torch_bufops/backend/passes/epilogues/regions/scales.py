"""Read the scales of `_scaled_mm`, `_scaled_grouped_mm` and their v2 forms."""

from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from .....epilogue.builder import Unsupported
from .....epilogue.fp8 import (
    BLOCK,
    FP8_DTYPES,
    LINE,
    RECIPES,
    SCALE_BLOCK,
    STRIP,
    TENSOR,
    Fp8,
    full_interval,
    lines_per_scale,
)
from .....epilogue.spec import MATMUL_DTYPES
from .....runtime.views import ceil_div, round_up
from .....toolchain.sizes import hint_of
from .layout import Layout, Piece, layout_of, reshaped
from .nodes import (
    FP8_MMS,
    SCALED_GROUPED_MMS,
    example,
    matmul_operands,
    matmul_sizes,
    named_arguments,
    ragged_axis,
    shape_of,
)

_KINDS = {recipe.value: kind for kind, recipe in RECIPES.items()}
_UNKNOWN_SCALES = "an FP8 matmul with such scales stays with PyTorch"


class Scaling(NamedTuple):
    fp8: Fp8
    scales: tuple[Node, Node]  # of `a` and of `b`
    transposed: tuple[bool, bool] = (False, False)  # which block scales lie otherwise than their operands


def scaling_of(matmul: Node) -> Scaling | None:
    """None for a matmul that has no scales. Raises Unsupported for a form that our kernels do not compute."""
    if matmul.target not in FP8_MMS:
        return None
    given, (a, b, _), result = named_arguments(matmul), matmul_operands(matmul), example(matmul).dtype
    if {example(a).dtype, example(b).dtype} - set(FP8_DTYPES):
        raise Unsupported(f"an FP8 matmul of {example(a).dtype} by {example(b).dtype} stays with PyTorch")
    if result not in (*MATMUL_DTYPES, torch.float32) or given.get("scale_result"):
        raise Unsupported("an FP8 matmul that quantizes its own result stays with PyTorch")
    is_v2 = "recipe_a" in given
    scales, kinds = _read_v2(given) if is_v2 else _read_v1(given, matmul)
    fp8 = Fp8(example(b).dtype, 0 if given.get("use_fast_accum") else full_interval(result), *kinds)
    fp8 = fp8._replace(interval=SCALE_BLOCK) if fp8.has_blocks else fp8
    scaling = Scaling(fp8, scales, (is_v2 and kinds[0] == BLOCK, is_v2 and kinds[1] == STRIP))
    if not fp8.is_valid or not all(_suits(scaling, side, matmul) for side in range(2)):
        raise Unsupported(_UNKNOWN_SCALES)
    if matmul.target in SCALED_GROUPED_MMS and given.get("bias"):
        raise Unsupported("a grouped FP8 matmul with a bias stays with PyTorch")
    return scaling


def scales_of(matmul: Node, in_blocks: bool | None = None) -> tuple[Node, ...]:
    """All its scales; or only those that are, or are not, for blocks."""
    scaling = scaling_of(matmul)
    return scaling.scales if scaling and in_blocks in (None, scaling.fp8.has_blocks) else ()


def scale_layouts(matmul: Node, layout: Layout) -> list[tuple[Node, Layout]]:
    """The scales that the epilogue applies, each with a layout to broadcast it to. `layout` is the matmul's.

    Those of a grouped matmul do not broadcast against its result. They run along its groups, which are the b axis.
    """
    scales = scales_of(matmul, in_blocks=False)
    if matmul.target not in SCALED_GROUPED_MMS:
        return [(scale, layout) for scale in scales]
    groups = [Piece("b", groups_of(matmul))]
    lines = layout_of(groups * (ragged_axis(matmul) != "m"), layout[-2]), layout_of(groups, layout[-1])
    return [(scale, reshaped(each, shape_of(scale))) for scale, each in zip(scales, lines, strict=True)]


def groups_of(matmul: Node) -> sympy.Expr:
    """Of a grouped matmul."""
    return next(shape_of(each)[0] for each in (matmul, *matmul.all_input_nodes) if example(each).dim() == 3)


def are_scaled_alike(first: Node, second: Node) -> bool:
    """Whether one main loop can serve both, if they have the same `a` and the same block scales of it."""
    try:
        one, other = scaling_of(first), scaling_of(second)
    except Unsupported:
        return False
    return (one and (one.fp8, one.transposed)) == (other and (other.fp8, other.transposed))


def _read_v1(given: dict[str, Any], matmul: Node) -> tuple[tuple[Node, Node], tuple[str, ...]]:
    """The shapes say what the scales are for."""
    scales = given["scale_a"], given["scale_b"]
    if matmul.target in SCALED_GROUPED_MMS:
        return scales, (LINE, LINE)
    (rows, columns, _), (of_a, of_b) = map(hint_of, matmul_sizes(matmul)), map(_shape, scales)
    if set(of_a + of_b) <= {1}:
        return scales, (TENSOR, TENSOR)
    if (of_a, of_b) == ((rows, 1), (1, columns)):
        return scales, (LINE, LINE)
    return scales, (STRIP if of_a[:1] == (rows,) else BLOCK, STRIP if of_b[1:] == (columns,) else BLOCK)


def _read_v2(given: dict[str, Any]) -> tuple[tuple[Node, Node], tuple[str, ...]]:
    recipes = [*given["recipe_a"], *given["recipe_b"]]
    is_plain = not any([*given["swizzle_a"], *given["swizzle_b"]]) and not given.get("contraction_dim")
    if not is_plain or len(recipes) != 2 or not set(recipes) <= _KINDS.keys():
        raise Unsupported(_UNKNOWN_SCALES)
    return (given["scale_a"][0], given["scale_b"][0]), tuple(_KINDS[each] for each in recipes)


def _suits(scaling: Scaling, side: int, matmul: Node) -> bool:
    """Whether the scale of `a`, which is side 0, or of `b` has the shape of its kind."""
    scale, kind = scaling.scales[side], (scaling.fp8.a_scales, scaling.fp8.b_scales)[side]
    shape, (*extents, depth) = _shape(scale), map(hint_of, matmul_sizes(matmul))
    if example(scale).dtype != torch.float32 or example(scale).device != example(matmul).device or len(shape) > 2:
        return False
    if matmul.target in SCALED_GROUPED_MMS:
        groups, lines, ragged = groups_of(matmul), shape_of(matmul)[side - 2], ragged_axis(matmul)
        wanted = [lines] if ragged == "mn"[side] else [groups * lines] if ragged == "k" else [groups, lines]
        return kind == LINE and list(map(sympy.expand, shape_of(scale))) == list(map(sympy.expand, wanted))
    if kind == TENSOR:
        return set(shape) <= {1}
    if kind == LINE:
        return (1, *shape)[-2:] == ((1, extents[1]) if side else (extents[0], 1))
    if len(shape) != 2:
        return False
    lines, intervals = shape[::-1] if side != scaling.transposed[side] else shape
    needed = ceil_div(depth, SCALE_BLOCK)  # v2 pads those of blocks to a multiple of 4
    return lines == ceil_div(extents[side], lines_per_scale(kind)) and intervals in (needed, round_up(needed, 4))


def _shape(scale: Node) -> tuple[int, ...]:
    """At the sizes of this call. PyTorch's meta kernel has guarded how they relate to the matmul's."""
    return tuple(map(hint_of, shape_of(scale)))
