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
from torch_bufops.kernels.decode import gemm_plan
from torch_bufops.kernels.decode.gemm_problem import Folded, Group
from torch_bufops.kernels.decode.gemm_template import FewRowTemplate, kernel
from torch_bufops.runtime.template import Policy
from torch_bufops.runtime.views import View

slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def small_weights_count(monkeypatch):
    """Small weights keep the simulator quick, and more processors than its three make blocks share tiles."""
    monkeypatch.setattr(few_rows, "SMALLEST_WEIGHT", 1)
    monkeypatch.setattr(gemm_plan, "processors", lambda device: 132 if device.type == "cuda" else 11)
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
    assert foldings == [Folded(False, 1e-5), Folded(True)]


@slow
def test_a_float16_norm_stays_apart(device, foldings):
    check(gated_block, gated_block_arguments(device, 3, dtype=torch.float16))
    assert [each.epsilon for each in foldings] == [None, None]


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
    assert [(each.epsilon, len(each.writes)) for each in foldings] == [(1e-5, 2)]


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


def test_the_simulator_refuses_an_early_read_of_what_is_in_flight():
    build = Builder()
    text = to_text(build.finish("plain", torch.bfloat16, [(torch.bfloat16, "mn", [build.accumulator()])]))
    waiting, early = (kernel(text, str(Folded(flag)), False) for flag in (False, True))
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
    group = Group((spec,), Folded(epsilon=1e-5), tuple(View.of(*pair) for pair in enumerate(tensors)), x.device)
    if fault:
        wrong = replace(group, folded=Folded(epsilon=1e-3))
        monkeypatch.setattr(FewRowTemplate, "plan", lambda _, choice: gemm_plan.few_row_plan(wrong, choice))
    template = FewRowTemplate(group, Policy())
    assert template.agrees(template.candidates()[0]) == (not fault)
