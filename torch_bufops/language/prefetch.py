"""Work ahead of a load: bring its data into L2, or guess a value that it depends on."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from ..toolchain.frontend import Record, builtin, emit, parameter_symbol, side_effect


class TilePrefetcher(Record):
    """Knows some of the kernel's descriptors by their parameter names, so any role can use it."""

    @builtin
    def fetch(self, coordinates: tuple[Any, ...]) -> None:
        """Start fetching each descriptor's tile at `coordinates`. What lies outside a tensor is ignored."""
        for symbol, block, box_columns in self.descriptors:
            *outer, column = (emit(gl.to_tensor, each) for each in coordinates[-len(block) :])
            operands = ", ".join(f"${index + 1}" for index in range(len(block)))
            for offset in range(0, block[-1], box_columns):
                side_effect(
                    f"{{ .reg .pred one; .reg .b64 map; mov.b64 map, {symbol}; cvta.param.u64 map, map; "
                    "elect.sync _|one, -1; "
                    f"@one cp.async.bulk.prefetch.tensor.{len(block)}d.L2.global [map, {{{operands}}}]; }}",
                    (emit(gl.add, column, offset, sanitize_overflow=False), *reversed(outer)),
                )


@builtin
def tile_prefetcher(descriptors: tuple[Any, ...]) -> TilePrefetcher:
    """Only in the kernel's own function, for descriptors among its arguments."""
    return TilePrefetcher(descriptors=tuple(map(_describe, descriptors)))


@builtin
def prefetch_to_l2(pointers: gl.tensor) -> None:
    """Start fetching what these point at. Unlike an early load, that takes no register."""
    emit(gl.inline_asm_elementwise, "prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], gl.int32, False, 1)


@builtin
def guess(pointers: tuple[gl.tensor, ...]) -> gl.tuple:
    """Read int32s that the previous kernel may still be writing. Any values can come back, so they suit only hints.

    Each warp reads at a moment of its own. They agree on the values, or they could branch apart and hang at a barrier.
    """
    warps = int(emit(gl.num_warps))
    return emit(_guess, pointers, emit(gl.full, [32 * warps], 0, gl.int32, gl.BlockedLayout([1], [32], [warps], [0])))


@gluon.jit
def _guess(pointers: gl.tuple, zeros: gl.tensor) -> gl.tuple:
    LOAD: gl.constexpr = "ld.relaxed.gpu.global.b32 $0, [$1];"
    own = [gl.inline_asm_elementwise(LOAD, "=r,l", [each + zeros], gl.int32, False, 1) for each in pointers]
    return [gl.max(each, 0) for each in own]


def _describe(descriptor: Any) -> tuple[str, tuple[int, ...], int]:
    block, swizzle_bytes = tuple(map(int, descriptor.block_shape)), descriptor.layout.swizzle_byte_width
    # Triton copies a tile that is wider than its swizzle as several boxes.
    box_columns = 8 * swizzle_bytes // descriptor.dtype.primitive_bitwidth
    return parameter_symbol(descriptor), block, box_columns or block[-1]
