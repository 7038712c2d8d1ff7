"""The simulator's arithmetic and tile ops, against PyTorch's."""

import pytest
import torch
import triton
import triton.language as tl
from marked_lines import marked_line
from triton.language.extra import libdevice

from torch_bufops.check import FaultKind, KernelFault, simulate

N = tl.constexpr(64)
INF, NAN = float("inf"), float("nan")
INFINITY = tl.constexpr(INF)


@triton.jit
def apply(x, y, out, FUNCTION: tl.constexpr, SCALAR: tl.constexpr):
    """Row `i` of `out` is the function's `i`th result, computed on a tile or on one element in each block."""
    lanes = tl.program_id(0) if SCALAR else tl.arange(0, N)
    results = FUNCTION(tl.load(x + lanes), tl.load(y + lanes))
    for i in tl.static_range(len(results)):
        tl.store(out + i * N + lanes, results[i])


def check(function, x, y, expected, scalar=False, **tolerance):
    expected = torch.stack([each.to(expected[0].dtype) for each in expected])
    out = torch.zeros_like(expected)
    simulate(apply, (len(x) if scalar else 1,), x, y, out, function, scalar)
    torch.testing.assert_close(out, expected, equal_nan=True, **(tolerance or {"rtol": 0, "atol": 0}))


def floats(seed, *special):
    values = torch.randn(int(N), generator=torch.Generator().manual_seed(seed)) * 3
    values[: len(special)] = torch.tensor(special)
    return values


def integers(seed, dtype, *special):
    limits = torch.iinfo(dtype)
    values = torch.randint(limits.min, limits.max, (int(N),), generator=torch.Generator().manual_seed(seed))
    values[: len(special)] = torch.tensor(special)
    return values.to(dtype)


both_forms = pytest.mark.parametrize("scalar", [False, True], ids=["tile", "scalar"])


@triton.jit
def integer_ops(x, y):
    ux, uy, shift = x.to(tl.uint32), y.to(tl.uint32), y & 31
    signed = (x + y, x - y, x * y, x // y, x % y, x & y, x | y, x ^ y, x << shift, x >> shift, tl.minimum(x, y))
    unsigned = (ux // uy, ux % uy, ux >> shift.to(tl.uint32), tl.maximum(ux, uy), tl.umulhi(ux, uy), ux < uy)
    high_halves = (((x.to(tl.int64) * y) >> 32).to(tl.int32), ((ux.to(tl.uint64) * uy) >> 32).to(tl.uint32))
    rest = (x < y, tl.abs(x), x.to(tl.int8), x.to(tl.uint8))
    return signed + unsigned + rest + high_halves


@both_forms
def test_integers_wrap_and_divide_as_c_does(scalar):
    x = integers(0, torch.int32, -7, 7, -7, 2**31 - 1, -1, 0)
    y = integers(1, torch.int32, 2, -2, -2, 1, 3, 5)
    a, b = x.long(), y.long()
    ua, ub, shift = a % 2**32, b % 2**32, b & 31
    high = torch.tensor([(p * q) >> 32 for p, q in zip(ua.tolist(), ub.tolist(), strict=True)])
    signed = [x + y, x - y, x * y, a.div(b, rounding_mode="trunc"), a.fmod(b), x & y, x | y, x ^ y, a << shift]
    unsigned = [ua // ub, ua % ub, ua >> shift, ua.maximum(ub), high, ua < ub]
    rest = [x < y, x.abs(), x.to(torch.int8), x.to(torch.uint8), (a * b) >> 32, high]
    check(integer_ops, x, y, [*signed, a >> shift, x.minimum(y), *unsigned, *rest], scalar)


@triton.jit
def float_ops(x, y):
    everywhere: tl.constexpr = tl.PropagateNan.ALL
    return (
        x + y,
        x * y,
        tl.div_rn(x, y),
        tl.sqrt_rn(x),
        tl.maximum(x, y),
        tl.minimum(x, y, everywhere),
        tl.clamp(x, -1.0, 1.0, everywhere),
        tl.floor(x),
        tl.where(x < y, x, -INFINITY),
        x != y,
        x >= y,
        (x.to(tl.int32, bitcast=True) & 0x7FFFFFFF).to(tl.float32, bitcast=True),
        x.to(tl.int32),
    )


@both_forms
def test_floats_with_nan_and_infinity(scalar):
    x, y = floats(0, NAN, 1.0, INF, -INF, 0.0, 2.5), floats(1, 1.0, NAN, INF, 2.0, 0.0, 2.5)
    saturated = x.nan_to_num(0.0).double().clamp(-(2**31), 2**31 - 1).trunc()
    expected = [x + y, x * y, x / y, x.double().sqrt(), x.fmax(y), x.minimum(y), x.clamp(-1, 1), x.floor()]
    check(float_ops, x, y, [*expected, torch.where(x < y, x, -INF), x != y, x >= y, x.abs(), saturated], scalar)


@triton.jit
def narrowing(x, y):
    half = x.to(tl.float16)
    return (
        half.to(tl.float32),
        x.to(tl.bfloat16).to(tl.float32),
        (half * y.to(tl.float16)).to(tl.float32),
        (x.to(tl.bfloat16) + y.to(tl.bfloat16)).to(tl.float32),
        x.to(tl.bfloat16, fp_downcast_rounding="rtz").to(tl.float32),
        x.to(tl.float8e4nv).to(tl.float32),
        x.to(tl.float8e5).to(tl.float32),
    )


@both_forms
def test_narrow_floats_round_to_nearest_even(scalar):
    ties = [1 + 2.0**-8, 1 + 3 * 2.0**-8, 1 + 2.0**-11, 1 + 3 * 2.0**-11, 1.0625, 1.1875]
    x, y = floats(0, *ties, 65520.0, 3.4e38, NAN, -INF, 2.0**-25, 3e-3, 1e-40), floats(1)
    expected = [
        x.half().float(),
        x.bfloat16(),
        x.half() * y.half(),
        x.bfloat16() + y.bfloat16(),
        (x.view(torch.int32) & -65536).view(torch.float32),
        x.clamp(-448, 448).to(torch.float8_e4m3fn),
        x.clamp(-57344, 57344).to(torch.float8_e5m2),
    ]
    check(narrowing, x, y, expected, scalar)


@triton.jit
def widen_and_copy(x, wide, copy):
    lanes = tl.arange(0, 256)
    values = tl.load(x + lanes)
    tl.store(wide + lanes, values.to(tl.float32))
    tl.store(copy + lanes, values)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_float8_value(dtype):
    x = torch.arange(256, dtype=torch.uint8).view(dtype)
    wide, copy = torch.zeros(256), torch.zeros(256, dtype=dtype)
    simulate(widen_and_copy, (1,), x, wide, copy)
    for result in (wide, copy.float()):
        torch.testing.assert_close(result, x.float(), rtol=0, atol=0, equal_nan=True)


UNARY = "erf erfc tanh exp exp2 expm1 log log1p log2 log10 sin cos tan asin acos atan sinh cosh asinh acosh atanh"
UNARY += " trunc floor ceil sqrt rsqrt lgamma erfinv isnan isinf signbit"
BINARY = "pow fmod atan2 copysign hypot nextafter"


@triton.jit
def library_functions(x, y):
    d: tl.constexpr = libdevice
    growth = (d.erf(x), d.erfc(x), d.tanh(x), d.exp(x), d.exp2(x), d.expm1(x))
    logarithms = (d.log(x), d.log1p(x), d.log2(x), d.log10(x))
    circular = (d.sin(x), d.cos(x), d.tan(x), d.asin(x), d.acos(x), d.atan(x))
    hyperbolic = (d.sinh(x), d.cosh(x), d.asinh(x), d.acosh(x), d.atanh(x))
    other = (d.trunc(x), d.floor(x), d.ceil(x), d.sqrt(x), d.rsqrt(x), d.lgamma(x), d.erfinv(x))
    tests = (d.isnan(x), d.isinf(x), d.signbit(x) != 0)
    binary = (d.pow(x, y), d.fmod(x, y), d.atan2(x, y), d.copysign(x, y), d.hypot(x, y), d.nextafter(x, y))
    rest = (d.rint(x), tl.erf(x), tl.exp(x), tl.log(x), tl.rsqrt(x), tl.fma(x, y, x))
    return growth + logarithms + circular + hyperbolic + other + tests + binary + rest


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_libdevice_and_math(dtype):
    x, y = floats(0, NAN, INF, -INF, 0.0, 0.5, 1.5, 2.5, -1.0).to(dtype), floats(1).to(dtype)
    expected = [getattr(torch, name)(x) for name in UNARY.split()]
    expected += [getattr(torch, name)(x, y) for name in BINARY.split()]
    expected += [x.round(), x.erf(), x.exp(), x.log(), x.rsqrt(), x * y + x]
    check(library_functions, x, y, expected, rtol=1e-5, atol=1e-6)


@triton.jit
def instruction(x, TEXT: tl.constexpr):
    return tl.inline_asm_elementwise(TEXT, "=f,f", [x], tl.float32, True, 1)  # <- assembly


@triton.jit
def assembly(x, y):
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()
    return (
        instruction(x, "ex2.approx.ftz.f32 $0, $1;"),
        instruction(x, "lg2.approx.ftz.f32 $0, $1;"),
        instruction(x, "rcp.approx.ftz.f32 $0, $1;"),
        instruction(x, "rsqrt.approx.ftz.f32 $0, $1;"),
        instruction(x, "sqrt.approx.ftz.f32 $0, $1;"),
        instruction(x, "tanh.approx.f32 $0, $1;"),
        tl.inline_asm_elementwise("copysign.f32 $0, $2, $1;", "=f,f,f", [x, y], tl.float32, True, 1),
    )


def test_inline_assembly_flushes_subnormals():
    def flush(values):
        return torch.where(values.abs() < torch.finfo().tiny, values * 0, values)

    x, y = floats(0, 1e-40, -1e-40, -130.0, 2e38, NAN, -INF), floats(1)
    flushing = [flush(f(flush(x))) for f in (torch.exp2, torch.log2, torch.reciprocal, torch.rsqrt, torch.sqrt)]
    check(assembly, x, y, [*flushing, x.tanh(), x.copysign(y)], rtol=1e-6, atol=0)


@triton.jit
def unknown_instruction(x, y):
    return (instruction(x, "abs.f32 $0, $1;"),)


@triton.jit
def unknown_op(x, y):
    return (tl.histogram(x.to(tl.int32), N),)  # <- histogram


@pytest.mark.parametrize(
    ("function", "name", "mark"),
    [(unknown_instruction, "abs.f32", "assembly"), (unknown_op, "tt.histogram", "histogram")],
    ids=["instruction", "op"],
)
def test_what_is_unknown_is_an_error(function, name, mark):
    with pytest.raises(KernelFault, match=name) as caught:
        simulate(apply, (1,), floats(0), floats(1), floats(2), function, False)
    assert (caught.value.kind, caught.value.line) == (FaultKind.UNSUPPORTED, marked_line(__file__, mark))


@triton.jit
def rearrangements(x, y):
    square = x.reshape(8, 8)
    even, odd = x.reshape(N // 2, 2).split()
    rows = tl.sum(square, 1)[:, None] + tl.argmax(square, 0)[None, :]
    return (
        square.trans().reshape(N),
        tl.join(odd, even).reshape(N),
        rows.reshape(N),
        x - tl.max(x),
        x + tl.sum((y > 0).to(tl.int32)),
        tl.cumsum(x),
        tl.cumsum(square, 0, reverse=True).reshape(N),
        tl.gather(x, N - 1 - tl.arange(0, N), 0),
        tl.sort(x),
    )


def test_tile_ops():
    x, y = floats(0), floats(1)
    square = x.view(8, 8)
    expected = [square.T, x.view(-1, 2).flip(1), square.sum(1)[:, None] + square.argmax(0), x - x.max()]
    expected += [x + (y > 0).sum(), x.cumsum(0), square.flip(0).cumsum(0).flip(0), x.flip(0), x.sort().values]
    check(rearrangements, x, y, [each.flatten() for each in expected], rtol=1e-5, atol=1e-5)


@triton.jit
def collatz(steps, sums, limit):
    start = tl.program_id(0)
    if start == 0:
        return
    value, count = start, 0
    while value != 1:
        if value % 2 == 0:
            value //= 2
        else:
            value = 3 * value + 1
        count += 1
    tl.store(steps + start, count)
    total = 0
    for i in range(start, limit, -2):
        total += i
    tl.store(sums + start, total)


def test_control_flow():
    steps, sums = torch.full((2, 8), -1, dtype=torch.int32)
    simulate(collatz, (8,), steps, sums, 2)
    assert steps.tolist() == [-1, 0, 1, 7, 2, 5, 8, 16]
    assert sums.tolist() == [-1, *(sum(range(start, 2, -2)) for start in range(1, 8))]


@triton.jit
def random_numbers(out, seed):
    tl.store(out + tl.arange(0, 1), tl.randint(seed, tl.arange(0, 1)))


def test_philox_matches_its_published_test_vector():
    out = torch.zeros(1, dtype=torch.int32)
    simulate(random_numbers, (1,), out, 0)
    assert out.item() == 0x6627E8D5  # Philox4x32-10 with a zero counter and key


@triton.jit
def one_product(a, b, c, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr):
    rows, columns, depth = tl.arange(0, ROWS)[:, None], tl.arange(0, COLUMNS)[None, :], tl.arange(0, DEPTH)
    left, right = tl.load(a + rows * DEPTH + depth[None, :]), tl.load(b + columns * DEPTH + depth[:, None])
    tl.store(c + rows * COLUMNS + columns, tl.dot(left, right))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int8, torch.float32])
def test_matrix_product_of_each_operand_type(dtype):
    a, b = (torch.randn(2, 128, 128, generator=torch.Generator().manual_seed(0)) * 8).to(dtype)
    c = torch.zeros(128, 128)
    simulate(one_product, (1,), a, b, c, 128, 128, 128)
    if dtype == torch.float32:  # the tensor cores read 10 bits of each mantissa
        a, b = ((each.view(torch.int32) & -8192).view(dtype) for each in (a, b))
    torch.testing.assert_close(c.double(), a.double() @ b.double().T, rtol=0, atol=2e-3)


def test_fp8_products_are_exact_while_their_sums_fit_in_14_bits():
    a, b = torch.randint(-8, 9, (2, 128, 128), generator=torch.Generator().manual_seed(0)).to(torch.float8_e4m3fn)
    c = torch.zeros(128, 128)
    simulate(one_product, (1,), a, b, c, 128, 128, 128)
    assert torch.equal(c, a.float() @ b.float().T)


def test_fp8_products_lose_what_lies_13_bits_below_the_largest():
    a, b, c = torch.zeros(128, 128), torch.ones(128, 128), torch.zeros(128, 128)
    a[:5, 0] = b[:, 0] = 256  # beside 2^16, the last bit is worth 8
    a[0, 1:32], a[1, 1], a[2, 1], a[3, 32:] = 7, 12, -12, 7
    a[4, 0], a[4, 1:32], a[4, 32], b[:, 32] = 0, 7, 256, 256  # here the small terms are summed first
    a[3, 32] = 0
    simulate(one_product, (1,), a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), c, 128, 128, 128)
    assert (c[:5, 0] - 2**16).tolist() == [0, 8, -8, 0, 31 * 7 // 8 * 8]
