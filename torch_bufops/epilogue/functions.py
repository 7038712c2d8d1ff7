"""Device functions behind the operations that Triton lacks, or has only in a slow form."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def _instruction(PTX: gl.constexpr, x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise(PTX, "=f,f", [x], gl.float32, True, 1)


@gluon.jit
def tanh(x: gl.tensor) -> gl.tensor:
    return _instruction("tanh.approx.f32 $0, $1;", x)


@gluon.jit
def exp_flushed(x: gl.tensor) -> gl.tensor:
    """Results below 2**-126 become zero, which saves three instructions."""
    return _instruction("ex2.approx.ftz.f32 $0, $1;", x * 1.44269504)


@gluon.jit
def sub_exact(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    """Never contracted with a multiplication before it, so that a row's maximum minus itself is zero."""
    return gl.inline_asm_elementwise("sub.rn.f32 $0, $1, $2;", "=f,f,f", [x, y], gl.float32, True, 1)


@gluon.jit
def round_to_bfloat16(x: gl.tensor) -> gl.tensor:
    """Packed above a zero, a bfloat16 is its own float32. A plain cast would queue up with the exponentials."""
    bits = gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $1, $2;", "=r,f,f", [x, 0.0], gl.int32, True, 1)
    return bits.to(gl.float32, bitcast=True)


@gluon.jit
def upper_half(x: gl.tensor) -> gl.tensor:
    """A float32 that is already a bfloat16, as one."""
    return (x.to(gl.int32, bitcast=True) >> 16).to(gl.int16).to(gl.bfloat16, bitcast=True)


@gluon.constexpr_function
def _halves_in_one_thread(rows: int, columns: int) -> gl.DistributedLinearLayout:
    """For [warp, half, row, column], where lanes that once told rows apart tell columns apart."""
    in_thread = [1, *(8 << bit for bit in range(columns.bit_length() - 4))]
    kept_rows = [[0, 0, 1 << bit, 0] for bit in range(rows.bit_length() - 1)]
    traded = [in_thread.pop() for _ in range(3 - len(kept_rows))][::-1]
    lanes = [[0, 0, 0, 2], [0, 0, 0, 4], *kept_rows, *([0, 0, 0, column] for column in traded)]
    registers = [*([0, 0, 0, column] for column in in_thread), [0, 1, 0, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[1, 0, 0, 0], [2, 0, 0, 0]], [], [4, 2, rows, columns])


@gluon.jit
def reduce_groups(x: gl.tensor, COMBINE: gl.constexpr) -> gl.tensor:
    """Combine the 16 rows that each warp has of an accumulator.

    At each step two threads trade halves of their columns. Combining all columns in all threads would take three times
    the shuffles.
    """
    COLUMNS: gl.constexpr = x.shape[1]
    for step in gl.static_range(4):
        x = gl.convert_layout(x.reshape(4, 2, 8 >> step, COLUMNS), _halves_in_one_thread(8 >> step, COLUMNS))
        x = COMBINE(*x.permute(0, 2, 3, 1).split())
    return x.reshape(4, COLUMNS)


@gluon.jit
def combine_sum(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return x + y


@gluon.jit
def combine_max(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return gl.maximum(x, y, tl.PropagateNan.ALL)


@gluon.jit
def combine_min(x: gl.tensor, y: gl.tensor) -> gl.tensor:
    return gl.minimum(x, y, tl.PropagateNan.ALL)


@gluon.jit
def _pairs(x: gl.tensor, DISTANCE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    return x.reshape(x.shape[0], x.shape[1] // (2 * DISTANCE), 2, DISTANCE).permute(0, 1, 3, 2).split()


@gluon.jit
def pair_up(x: gl.tensor, y: gl.tensor, DISTANCE: gl.constexpr, PICKS: gl.constexpr) -> gl.tensor:
    joined = gl.join(_pairs(x, DISTANCE)[PICKS[0]], _pairs(y, DISTANCE)[PICKS[1]])
    return gl.convert_layout(joined.permute(0, 1, 3, 2).reshape(x.shape), x.type.layout, assert_trivial=True)


@gluon.jit
def sigmoid(x: gl.tensor) -> gl.tensor:
    # Not by tanh, which is one instruction shorter but loses the small values that a later log needs.
    return _instruction("rcp.approx.ftz.f32 $0, $1;", 1.0 + _instruction("ex2.approx.ftz.f32 $0, $1;", x * -1.44269504))


@gluon.jit
def _normal_tail(x: gl.tensor) -> gl.tensor:
    """The normal distribution's mass beyond |x|, within 4e-7.

    The exponent is a minimax fit that falls monotonically, so large inputs need no clamp.
    """
    t = gl.abs(x)
    slope = (((-0.0005204583848 * t + 0.007397510111) * t - 0.05256123468) * t - 0.4592546821) * t - 1.151091377
    return _instruction("ex2.approx.ftz.f32 $0, $1;", slope * t - 1.0)


@gluon.jit
def normal_cdf(x: gl.tensor) -> gl.tensor:
    tail = _normal_tail(x)
    return gl.where(x < 0, tail, 1.0 - tail)


@gluon.jit
def normal_pdf(x: gl.tensor) -> gl.tensor:
    return _instruction("ex2.approx.ftz.f32 $0, $1;", x * x * -0.72134752 - 1.32574806)


@gluon.jit
def erf(x: gl.tensor) -> gl.tensor:
    # Near zero the subtraction cancels, and the first term of the series is better.
    return gl.where(gl.abs(x) < 0.0078125, x * 1.1283791671, 2.0 * normal_cdf(x * 1.41421356237) - 1.0)


@gluon.jit
def look_up(table: gl.tuple, offsets: gl.tensor) -> gl.tensor:
    """`table` is a pointer and its last offset, which stands in for any that is out of range."""
    return gl.load(table[0] + gl.minimum(offsets.to(gl.uint32), table[1].to(gl.uint32)))
