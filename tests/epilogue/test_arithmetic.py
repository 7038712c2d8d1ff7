"""The epilogue's arithmetic, from ATen through a compiled kernel, with eager as the judge."""

import math
import operator
import random

import pytest
import torch
import torch.nn.functional as F
from torch._inductor.decomposition import select_decomp_table
from torch.fx.experimental.proxy_tensor import make_fx

from torch_bufops.backend.passes.epilogues.regions.elementwise import translate_node
from torch_bufops.epilogue.builder import Builder, Unsupported
from torch_bufops.epilogue.spec import SpecError
from torch_bufops.epilogue.table import OPERATIONS
from torch_bufops.epilogue.text import parse, to_text
from torch_bufops.ops.fused import run_epilogue
from torch_bufops.runtime.tuning import Policy

FLOATS = [0.0, -0.0, math.inf, -math.inf, math.nan, 1, -1, 0.5, -2.5, 3, 7, -0.1, 1e-3, 20, -30, 1.5]
INTEGERS = [0, 1, -1, 2, -3, 5, 7, -8, 31, 32, 64, 100, -100, 127, -127, 9]


def grid(values, dtype):
    """Two tensors that hold every pair of `values`."""
    line = torch.tensor(values).to(dtype)
    return line[:, None].expand(-1, len(line)).contiguous(), line.expand(len(line), -1).contiguous()


def spec_of(fn, args):
    graph, build, values = make_fx(fn, select_decomp_table(), tracing_mode="fake")(*args).graph, Builder(), {}
    for node in graph.nodes:
        if node.op == "placeholder":
            values[node] = build.input(node.meta["val"].dtype, "mn")
        elif node.target is torch.ops.aten.alias.default:
            values[node] = values[node.args[0]]
        elif node.op != "output":
            values[node] = translate_node(build, node, values.__getitem__)
    results = graph.output_node().args[0]
    return build.finish("test", torch.bfloat16, [(each.meta["val"].dtype, "mn", [values[each]]) for each in results])


def check(functions, args, device, rtol=3e-5, atol=1e-6):
    """All of `functions` run as one kernel."""

    def together(x, y):
        return [fn(x, y) for fn in functions]

    wanted, spec = together(*args), spec_of(together, args)
    assert parse(to_text(spec)) == spec
    got = [torch.empty_like(each, device=device) for each in wanted]
    run_epilogue(spec, Policy(), *(each.to(device) for each in args), *got)
    for index, (ours, eager) in enumerate(zip(got, wanted, strict=True)):
        ours, tolerance = ours.cpu(), {"rtol": 0, "atol": 0}
        if eager.is_floating_point():
            tolerance = {"rtol": max(rtol, torch.finfo(eager.dtype).eps * (eager.itemsize == 2)), "atol": atol}
            ours, eager = ours.float(), eager.float()
        torch.testing.assert_close(ours, eager, equal_nan=True, **tolerance, msg=lambda text, i=index: f"#{i}: {text}")
    return spec


def unary(names, module=torch):
    return [lambda x, y, name=name: getattr(module, name)(x) for name in names.split()]


def binary(names):
    return [getattr(torch, name) for name in names.split()]


COMPARISONS = binary("eq ne lt le gt ge logical_and logical_or logical_xor")
DIVISIONS = [
    *binary("div floor_divide remainder fmod"),
    lambda x, y: torch.div(x, y, rounding_mode="trunc"),
    lambda x, y: x // 3,
    lambda x, y: x % -3,
]
GROUPS = {
    "functions": unary("exp exp2 expm1 log log2 log10 log1p sqrt rsqrt reciprocal tanh sigmoid erf erfc square"),
    "trigonometry": unary("sin cos tan asin acos atan sinh cosh asinh acosh atanh") + binary("atan2 hypot"),
    "steps": unary("abs neg floor ceil trunc round sign relu isnan isinf isfinite logical_not") + COMPARISONS,
    "activations": unary("silu mish elu selu softplus hardswish hardtanh leaky_relu softsign logsigmoid", F),
    "divisions": DIVISIONS,
    "pairs": [
        *binary("add sub mul maximum minimum copysign pow"),
        *(lambda x, y, power=power: x**power for power in (0, 3, -1, -2, 1.7)),
        lambda x, y: 2**x,
        lambda x, y: 1 - x,
        lambda x, y: torch.add(x, y, alpha=-2),
        lambda x, y: x.clamp(-1, 2),
        lambda x, y: x.clamp(min=y),
        lambda x, y: torch.where(x > y, x, -math.inf),
        lambda x, y: x == -0.1,
        lambda x, y: 1 / (x * -0.0),
        lambda x, y: torch.addcmul(x, x, y, value=2),
        lambda x, y: x.nan_to_num(),
    ],
}


@pytest.mark.parametrize("group", GROUPS)
def test_fp32(device, group):
    assert check(GROUPS[group], grid(FLOATS, torch.float32), device).outputs


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_steps_fall_where_eagers_do(device, dtype):
    steps = [lambda x, y: x * y > 0.3, lambda x, y: x == -0.1, lambda x, y: (x * y).floor(), torch.remainder]
    assert check([*steps, lambda x, y: x + y.float()], grid(FLOATS, dtype), device).outputs


@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.int32, torch.int64])
def test_integers(device, dtype):
    x, y = grid(INTEGERS, dtype)
    bits = binary("add sub mul maximum minimum bitwise_and bitwise_or bitwise_xor") + unary("abs neg sign bitwise_not")
    others = [operator.lshift, operator.rshift, lambda x, y: x**2, lambda x, y: x * 0.5, lambda x, y: x + y.short()]
    check(bits + others + COMPARISONS, (x, y), device)
    assert check(DIVISIONS[:-1], (x, y.masked_fill(y == 0, 4)), device).outputs


def test_bools(device):
    functions = binary("add mul maximum minimum bitwise_and bitwise_or bitwise_xor") + unary("bitwise_not exp")
    assert check([*functions, *COMPARISONS, lambda x, y: x * 3], grid(INTEGERS, torch.bool), device).outputs


def test_casts_and_bitcasts(device):
    floats = [*FLOATS[:10], 448, 464, 465, -57344, 61440, 7e4]
    narrow = (torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2, torch.bool)
    casts = [lambda x, y, dtype=dtype: x.to(dtype) for dtype in narrow]
    check([*casts, lambda x, y: x.view(torch.int32) & 0x7F800000], grid(floats, torch.float32), device)
    casts = [lambda x, y, dtype=dtype: x.to(dtype) for dtype in (torch.int8, torch.int64, torch.float16)]
    check([*casts, lambda x, y: (x.view(torch.int16) ^ 1).view(x.dtype)], grid(FLOATS[5:], torch.bfloat16), device)
    assert check([lambda x, y: x.float() * y.bfloat16()], grid(FLOATS[4:], torch.float8_e4m3fn), device).outputs


def test_casts_to_fp8_after_a_clamp(device):
    """Only a clamp on both sides, and within the format's range, rules out an overflow."""
    limits = [(-448, 448), (-57344, 57344), (None, 448), (-448, 6e4), (-7e4, 1)]
    casts = [
        lambda x, y, dtype=dtype, limit=limit: x.clamp(*limit).to(dtype)
        for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)
        for limit in limits
    ]
    for some in (casts[:5], casts[5:]):
        check(some, grid([*FLOATS[:10], 448, 465, -465, -57344, 61440, -7e4], torch.float32), device)


def random_function(generator, depth):
    """Its leaves are exact and its operations correctly rounded, so that even the steps must agree."""
    if depth == 0:
        return generator.choice([lambda x, y: x, lambda x, y: y, lambda x, y: x * 0.5, lambda x, y: y - 2])
    a, b, c = (random_function(generator, generator.randrange(depth)) for _ in range(3))
    join = generator.choice(binary("add sub maximum minimum fmod remainder") + [lambda p, q: p.clamp(max=q)] * 2)
    test, step = generator.choice(COMPARISONS), generator.choice(unary("abs neg floor round relu sign"))
    cast = generator.choice([torch.bfloat16, torch.float16, torch.bool])
    return generator.choice(
        [
            lambda x, y: join(a(x, y), b(x, y)),
            lambda x, y: step(a(x, y), None),
            lambda x, y: torch.where(test(a(x, y), b(x, y)), c(x, y), x),
            lambda x, y: a(x, y).to(cast) + b(x, y),
        ]
    )


@pytest.mark.parametrize("seed", range(6))
def test_random_programs(device, seed):
    generator = random.Random(seed)
    functions = [random_function(generator, 5) for _ in range(8)]
    text = to_text(check(functions, grid(FLOATS, torch.float32), device))
    statements = text.split("; ")
    for index in generator.sample(range(len(statements) - 8), 5):
        with pytest.raises(SpecError):
            parse("; ".join(statements[:index] + statements[index + 1 :]))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("add v0 v2", "add v0 v1"),
        ("add v0 v2", "add v0 v9"),
        ("add v0 v2", "add v0"),
        ("add", "explode"),
        ("input 0", "input 1"),
        ("acc 0", "acc one"),
        ("f32 acc", "bf16 acc"),
        ("bf16[n]", "bf16[nm]"),
        ("f32[mn] v3", "f32[mn] v2"),
        ("f32[mn] v3", "bf16[mn] v3"),
        ("n1", "n1 s64"),
        ("f32[mn] v3", "f32[mn] v3 m0:0 n0:0"),
        ("f32[mn] v3", "f32[mn] v3 m0:1 m0:0 n0:2"),
        ("add v0 v2", "paired_8 v0 v2"),
        ("name", "na'me"),
        ("; out f32[mn] v3", ""),
    ],
)
def test_damaged_spec(old, new):
    text = (
        "name bf16 k1 n1; in bf16[n]; v0 f32 acc 0; v1 bf16 input 0; v2 f32 cast v1; v3 f32 add v0 v2; out f32[mn] v3"
    )
    assert to_text(parse(text)) == text
    with pytest.raises(SpecError):
        parse(text.replace(old, new))


def test_literals_are_checked_against_their_type():
    with pytest.raises(Unsupported, match=r"the constant 300 does not fit torch\.uint8"):
        spec_of(lambda x, y: [x + 300], grid(INTEGERS, torch.uint8))


def test_every_operation_has_a_reference_of_its_arity():
    for name, operation in OPERATIONS.items():
        dtype = torch.float32 if torch.float32 in operation.dtypes else torch.int32
        operands = [
            torch.ones(2, dtype=torch.bool if (name, i) == ("where", 0) else dtype) for i in range(operation.arity)
        ]
        assert operation.reference(*operands).dtype == (torch.bool if operation.compares else dtype)
