"""Products whose left operand stays in registers, as when one product's result feeds the next."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ..toolchain.frontend import builtin, emit
from .pipelines import Ring
from .products import accumulator_layout
from .views import buffer, tile_of


@gluon.constexpr_function
def operand_layout(columns: int) -> Any:
    """How a 16-bit left operand lies in registers, for a product of this width."""
    return gl.DotOperandLayout(0, accumulator_layout(columns), 2)


@builtin
def chained_mma(
    a: Any, b: buffer, total: Any, add: Any = True, transpose_b: bool = False, transpose_a: bool = False
) -> Any:
    """`mma`, with `a` in a buffer or in `operand_layout`. Pass registers to `mma_finish` too, to keep them intact."""
    right = emit(tile_of(b).permute, (1, 0)) if transpose_b else tile_of(b)
    left = tile_of(a) if isinstance(a, buffer) else a
    return emit(
        warpgroup_mma, emit(left.permute, (1, 0)) if transpose_a else left, right, total, use_acc=add, is_async=True
    )


@builtin
def mma_finish(values: tuple[Any, ...], pending: int = 0) -> tuple[gl.tensor, ...]:
    """Wait until at most `pending` MMAs are in flight. `values` are the older ones' results and register operands."""
    results = emit(warpgroup_mma_wait, pending, values)
    return (results,) if len(values) == 1 else tuple(results)


@builtin
def filled(ring: Ring, step: Any) -> tuple[buffer, ...]:
    """The buffers of a step that this role has already waited for."""
    index = emit(_slot_of, step, ring.stages)
    return tuple(stack[index] for stack in ring.buffers)


@gluon.jit
def _slot_of(step: gl.tensor, STAGES: gl.constexpr) -> gl.tensor:
    return (gl.cast(step, gl.uint32) % STAGES).to(gl.int32)
