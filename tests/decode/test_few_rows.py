"""Matmuls of few rows under the backend, with what is folded in around them."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from support import judge
from support.kernels import kernels_run, random

from torch_bufops.backend import lowering
from torch_bufops.backend.passes.epilogues import few_rows
from torch_bufops.check import KernelFault
from torch_bufops.epilogue.builder import Builder
from torch_bufops.epilogue.text import to_text
from torch_bufops.kernels.decode import gemm_choices, gemm_plan
from torch_bufops.kernels.decode.gemm_problem import Folded, Group
from torch_bufops.kernels.decode.gemm_template import FewRowTemplate, kernel
from torch_bufops.kernels.decode.norms import Normalization
from torch_bufops.runtime import tuning
from torch_bufops.runtime.template import Policy
from torch_bufops.runtime.views import View
from torch_bufops.toolchain.cache_hints import with_cache_hints

slow = pytest.mark.slow
RMS = Normalization(1e-5)


@pytest.fixture(autouse=True)
def small_weights_count(monkeypatch):
    """Small weights keep the simulator quick, and more processors than its three make blocks share tiles."""
    monkeypatch.setattr(few_rows, "SMALLEST_WEIGHT", 1)
    for module in (gemm_plan, gemm_choices):
        monkeypatch.setattr(module, "processors", lambda device: 132 if device.type == "cuda" else 11)
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield


@pytest.fixture
def foldings(monkeypatch):
    """What is folded into each launch of the compiled graphs, in their order."""
    found, with_caches = [], lowering.with_caches
    monkeypatch.setattr(
        lowering, "with_caches", lambda *args: found.append(Folded.parse(args[2])) or with_caches(*args)
    )
    return found


def weight(columns, depth, device, **options):
    return random(columns, depth, device=device, scale=depth**-0.5, **options)


def check(fn, *calls):
    """Returns the launches, which must all be of the kernel for few rows."""
    with kernels_run(calls[0][0].device) as names:
        judge.check("bufops", fn, *calls)
    assert names and all(name.endswith("_few_rows") for name in names), names
    return names


def rms_norm(x, gain):
    wide = x.float()
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5)).to(x.dtype)


def rope(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat((-high, low), -1) * sin


def residual(x, w, bias, skip):
    return F.gelu(F.linear(x, w, bias)) + skip


@pytest.mark.parametrize(
    ("rows", "columns", "depth"),
    [
        (1, 200, 1000),
        pytest.param(7, 64, 2816, marks=slow),
        pytest.param(9, 1500, 304, marks=slow),
        pytest.param(32, 256, 512, marks=slow),
        pytest.param(64, 131, 1001, marks=slow),
    ],
)
def test_sizes(device, rows, columns, depth):
    sides = random(columns, device=device), random(rows, columns, device=device)
    assert len(check(residual, (random(rows, depth, device=device), weight(columns, depth, device), *sides))) == 1


def gated_block(x, gain, gate, up, down):
    h = rms_norm(x, gain)
    return x + F.linear(F.silu(F.linear(h, gate)) * F.linear(h, up), down)


def gated_block_arguments(device, rows, **options):
    weights = (
        weight(320, 384, device, **options),
        weight(320, 384, device, **options),
        weight(384, 320, device, **options),
    )
    return random(rows, 1, 384, device=device, scale=3, **options), random(384, device=device, **options), *weights


@pytest.mark.parametrize("rows", [3, pytest.param(1, marks=slow), pytest.param(40, marks=slow)])
def test_a_gated_block_is_two_launches(device, rows, foldings):
    assert len(check(gated_block, gated_block_arguments(device, rows))) == 2
    assert foldings == [Folded(False, RMS), Folded(True)]


def gemma_norm(x, gain, _):
    wide = x.float()
    return (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-5) * (1.0 + gain.float())).to(x.dtype)


NORMS = {
    "layer_norm": (lambda x, gain, bias: F.layer_norm(x, gain.shape, gain, bias), Normalization(1e-5, True, 2)),
    "plain_layer_norm": (lambda x, gain, _: F.layer_norm(x, gain.shape), Normalization(1e-5, True, 0)),
    "rms_norm": (lambda x, gain, _: rms_norm(x, gain), RMS),
    "plain_rms_norm": (lambda x, gain, _: F.rms_norm(x, gain.shape, eps=0.25), Normalization(0.25, False, 0)),
    "gemma": (gemma_norm, Normalization(1e-5, offset=1.0)),
}


@pytest.mark.parametrize(
    ("name", "dtype", "rows", "depth"),
    [
        ("layer_norm", torch.bfloat16, 2, 384),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("layer_norm", torch.float16, 13, 1001),
                ("layer_norm", torch.bfloat16, 64, 520),
                ("plain_layer_norm", torch.bfloat16, 1, 4608),
                ("rms_norm", torch.float16, 3, 384),
                ("plain_rms_norm", torch.bfloat16, 3, 384),
                ("gemma", torch.bfloat16, 3, 520),
                ("gemma", torch.float16, 32, 384),
            ]
        ),
    ],
)
def test_norms_fold_in(device, foldings, name, dtype, rows, depth):
    """The rows have a mean far from zero, and times the gain they would overflow float16."""
    norm, normalization = NORMS[name]
    x, gain, bias = (random(*shape, device=device, dtype=dtype) for shape in ((rows, depth), (depth,), (depth,)))
    arguments = x * 300 + 20_000, gain * 4, bias, weight(200, depth, device, dtype=dtype)
    assert len(check(lambda x, gain, bias, w: F.linear(norm(x, gain, bias), w), arguments)) == 1
    assert foldings == [Folded(False, normalization)]


@slow
def test_a_layer_norm_that_is_also_the_residual_stays_apart(device, foldings):
    def post_norm(x, w):
        x = F.layer_norm(x, (384,))
        return x + F.linear(x, w)

    check(post_norm, (random(3, 384, device=device), weight(384, 384, device)))
    assert foldings == [Folded()]


@slow
def test_one_graph_serves_any_number_of_rows(device, foldings):
    compiled, (_, *weights) = judge.compile_fresh(gated_block, "bufops"), gated_block_arguments(device, 1)
    for rows in (3, 7, 64, 65, 200, 2):
        x = random(rows, 1, 384, device=device)
        with kernels_run(device) as names:
            judge.verdict(f"{rows} rows", judge.execute(compiled, (x, *weights)), gated_block, (x, *weights))
        assert names and (all if rows <= 64 else any)(name.endswith("_few_rows") == (rows <= 64) for name in names)
    assert foldings == [Folded(False, RMS), Folded(True)] * 2  # the first graph is for fixed sizes


@pytest.mark.parametrize(
    ("fn", "rows", "size", "slices"),
    [
        ("projections", 2, 64, 4),
        pytest.param("projections", 1, 128, 8, marks=slow),
        pytest.param("projections", 5, 64, 2, marks=slow),
        pytest.param("gated_block", 3, None, 4, marks=slow),
        pytest.param("gated_block", 16, None, 2, marks=slow),
        pytest.param("interleaved", 3, None, 4, marks=slow),
        ("interleaved", 6, 208, 8),
        pytest.param("layer_norm", 3, None, 4, marks=slow),
    ],
)
@pytest.mark.parametrize("stream_k", [False, pytest.param(True, marks=slow)])
def test_narrow_tiles(device, monkeypatch, fn, rows, size, slices, stream_k):
    choice, plans = gemm_plan.Streaming(64, gemm_plan.HALF_KB, stream_k, slices), []
    monkeypatch.setattr(tuning, "choose", lambda template: plans.append(template.plan(choice)) or choice)
    monkeypatch.setattr(tuning, "time_against_baseline", lambda template: None)
    kernel.cache_clear()
    x, gain, w, *_ = block = gated_block_arguments(device, rows)
    check(
        *{
            "projections": (projections, projection_arguments(device, rows, [7], size or 64)),
            "gated_block": (gated_block, block),
            "interleaved": (lambda x, w: F.silu((y := F.linear(x, w))[..., ::2]) * y[..., 1::2], (x, w[: size or 200])),
            "layer_norm": (lambda x, gain, w: F.linear(F.layer_norm(x + 5, gain.shape, gain, gain), w), (x, gain, w)),
        }[fn]
    )
    kernel.cache_clear()
    assert {config.slices for plan in plans for config in plan.launches[0].config.each} == {slices}


@slow
def test_results_repeat_bit_for_bit(device):
    compiled, args = judge.compile_fresh(gated_block, "bufops"), gated_block_arguments(device, 3)
    first = compiled(*args)
    assert all(torch.equal(first, compiled(*args)) for _ in range(200 if device == "cuda" else 1))


@slow
def test_weights_stored_by_depth_and_misaligned_operands(device):
    x, w, bias = random(5, 513, device=device)[:, 1:], random(512, 200, device=device), random(200, device=device)
    check(lambda x, w, bias: torch.addmm(bias, x, w).tanh(), (x, w * 0.05, bias))


@slow
@pytest.mark.parametrize(
    "epilogue",
    [
        lambda y: y.softmax(-1),
        lambda y: y.float().pow(2).sum(-1),
        lambda y: (y.relu(), y.float().sum(0)),
        lambda y: torch.stack((-y[:, 1::2], y[:, ::2]), -1).flatten(1) + y,
        lambda y: (
            y.masked_fill(torch.arange(128, device=y.device) < torch.arange(6, device=y.device)[:, None], 0) * 0.3
        ),
        lambda y: F.silu(y[:, ::2]) * y[:, 1::2],
    ],
    ids=["softmax", "row_sums", "column_sums", "neighbours", "indices", "interleaved_gate"],
)
def test_epilogues(device, epilogue):
    check(lambda x, w: epilogue(F.linear(x, w)), (random(6, 1024, device=device), weight(128, 1024, device)))


def projections(x, gain, wq, wk, wv, cos, sin, keys, values, positions):
    """The front of an attention layer, as gpt-fast-style code writes it."""
    h, size = rms_norm(x, gain), keys.shape[-1]
    q, k, v = (F.linear(h, w).unflatten(-1, (-1, size)).transpose(1, 2) for w in (wq, wk, wv))
    q, k = rope(q, cos, sin), rope(k, cos, sin)
    keys[:, :, positions], values[:, :, positions] = k, v
    return q.flatten() * 1


def projection_arguments(device, batch, positions, size=64):
    tokens = len(positions)
    weights = (weight(heads * size, 384, device) for heads in (4, 2, 2))
    tables = (random(tokens, size, device=device) for _ in range(2))
    caches = (random(batch, 2, 12, size, device=device) for _ in range(2))
    x, gain = random(batch, tokens, 384, device=device), random(384, device=device)
    return x, gain, *weights, *tables, *caches, torch.tensor(positions, device=device)


@pytest.mark.parametrize(
    ("batch", "positions", "size"),
    [
        (2, [7], 64),
        pytest.param(1, [-1], 128, marks=slow),
        pytest.param(3, [9, 2, 4], 64, marks=slow),
        pytest.param(1, [0, 11], 64, marks=slow),
    ],
)
def test_norm_projections_rope_and_cache_writes_are_one_launch(device, foldings, batch, positions, size):
    assert len(check(projections, projection_arguments(device, batch, positions, size))) == 1
    assert [(each.norm, len(each.writes)) for each in foldings] == [(RMS, 2)]


@slow
@pytest.mark.parametrize("device", ["cpu"], indirect=True)  # on a GPU, an assertion ends the process's use of it
def test_a_position_outside_the_cache_raises(device, foldings):
    with pytest.raises(RuntimeError, match="outside the cache"):
        judge.compile_fresh(projections, "bufops")(*projection_arguments(device, 2, [12]))
    assert foldings[0].writes


@slow
def test_tokens_follow_a_length_that_the_step_advances(device, foldings):
    def step(x, w, cache, length):
        cache.index_copy_(1, torch.arange(3, device=x.device) + length, F.linear(x, w).unflatten(-1, (2, 64)))
        length += 3
        return cache.sum(1)

    x, cache = random(2, 3, 256, device=device), random(2, 9, 2, 64, device=device)
    check(step, *((x, weight(128, 256, device), cache, torch.tensor(at, device=device)) for at in (0, 6)))
    assert foldings[0].writes[0].consecutive
    if device == "cpu":
        with pytest.raises(RuntimeError, match="outside the cache"):
            judge.compile_fresh(step, "bufops")(x, weight(128, 256, device), cache, torch.tensor(7))


@slow
def test_projections_write_caches_of_any_length(device, foldings):
    def step(x, w, bias, keys, values, positions):
        products = [torch.addmm(bias[index], x, w[index]) for index in range(3)]
        q, k, v = (each[:, None].unflatten(-1, (2, 64)).transpose(1, 2) for each in products)
        keys.index_copy_(2, positions, k)
        values.index_copy_(2, positions, v)
        return (q @ keys.mT).float().softmax(-1) @ values.float()

    compiled = judge.compile_fresh(step, "bufops")
    for length in (9, 20, 31):
        caches = [random(2, 2, length, 64, device=device) for _ in "kv"]
        weights = random(3, 256, 128, device=device, scale=0.02), random(3, 128, device=device)
        arguments = random(2, 256, device=device), *weights, *caches, torch.tensor([length - 1], device=device)
        judge.verdict(f"length {length}", judge.execute(compiled, arguments), step, arguments)
    assert sum(len(each.writes) for each in foldings) == 4, "both caches, at a fixed length and at any"


@slow
def test_a_cache_whose_old_contents_are_read_is_left_to_inductor(device, foldings):
    def step(x, w, cache, positions):
        old = cache * 2
        cache[:, positions] = F.linear(x, w)
        return old

    cache, positions = random(2, 9, 128, device=device), torch.tensor([4], device=device)
    check(step, (random(2, 1, 256, device=device), weight(128, 256, device), cache, positions))
    assert foldings == [Folded()]


def two_layers(x, first, second):
    return F.linear(F.linear(x, first).relu(), second).relu()


def _written_in_the_graph(x, first, second):
    return two_layers(x, first, second.mul_(2))


def _written_after_its_use(x, first, second):
    result = two_layers(x, first, second)
    second.mul_(2)
    return result


def _made_by_the_launch_before(x, first, second):
    return F.linear(x, F.linear(second[:64], first).relu()).relu()


@slow
@pytest.mark.parametrize("fn", [_written_in_the_graph, _written_after_its_use, _made_by_the_launch_before])
def test_a_weight_that_the_graph_writes_is_not_read_early(device, foldings, fn):
    check(fn, (random(4, 128, device=device), weight(128, 128, device), weight(128, 128, device)))
    assert [each.early for each in foldings] == [False, False]


@slow
def test_a_weight_written_just_before_the_call(device, foldings):
    make, use = (torch.compile(fn, backend="bufops") for fn in (lambda x, w: F.linear(x, w).relu(), two_layers))
    x, seed = random(4, 64, device=device), weight(64, 64, device)
    for _ in range(100 if device == "cuda" else 1):
        source = random(64, 64, device=device)
        made = make(source, seed)
        got = use(x, made, made)
        torch.testing.assert_close(got, two_layers(x, made, made), rtol=0.02, atol=0.02 * got.max().item())
    assert [each.early for each in foldings] == [False, False, True]


def test_only_the_weights_are_first_to_leave_l2():
    build = Builder()
    spec = build.finish("plain", torch.bfloat16, [(torch.bfloat16, "mn", [build.accumulator()])])
    tensors = random(8, 64), random(64, 64).T, random(8, 64)
    group = Group((spec,), Folded(), tuple(View.of(*pair) for pair in enumerate(tensors)), tensors[0].device)
    (launch,) = gemm_plan.few_row_plan(group, gemm_plan.Streaming(64, gemm_plan.HALF_KB, False)).launches
    ptx = with_cache_hints(launch.binary.text("ptx"))
    loads = [line for line in ptx.splitlines() if "cp.async.bulk.tensor" in line]
    assert sorted("L2::cache_hint" in line for line in loads) == [False, True]


def test_the_simulator_refuses_an_early_read_of_what_is_in_flight():
    build = Builder()
    text = to_text(build.finish("plain", torch.bfloat16, [(torch.bfloat16, "mn", [build.accumulator()])]))
    waiting, early = (kernel(text, str(Folded(flag)), "", False) for flag in (False, True))
    x, settled, made, out = (random(8, 64) for _ in range(4))
    other = random(64, 64)
    waiting(x, other.T, made)
    early(made, settled.T, out[:, :8])
    waiting(x, other.T, made)
    with pytest.raises(KernelFault, match="early-access"):
        early(x, made.T, out[:, :8])


@pytest.mark.parametrize("fault", [False, True])
@slow
def test_the_tuners_check_is_exact_under_a_norm_and_a_gate(device, fault, monkeypatch):
    """A gate magnifies any rounding in the reference, wherever one of its factors is near zero."""
    build = Builder()
    gated = build("mul", build.accumulator(0), build.accumulator(1))
    spec = build.finish("gated", torch.bfloat16, [(torch.bfloat16, "mn", [gated])], 2)
    x, gain, out = (random(*shape, device=device) for shape in ((32, 2048), (2048,), (32, 2048)))
    tensors = x, weight(2048, 2048, device).T, weight(2048, 2048, device).T, out, gain
    group = Group((spec,), Folded(norm=RMS), tuple(View.of(*pair) for pair in enumerate(tensors)), x.device)
    if fault:
        wrong = replace(group, folded=Folded(norm=Normalization(1e-3)))
        monkeypatch.setattr(FewRowTemplate, "plan", lambda _, choice: gemm_plan.few_row_plan(wrong, choice))
    template = FewRowTemplate(group, Policy())
    assert template.agrees(template.candidates()[0]) == (not fault)
