"""The backend finds attention, called or written out, and leaves alone what only looks like it."""

import math
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from attention_support import FORWARD, INF, SUMMARY, check_compiled, declined_because, positions, qkv, sdpa
from support import judge
from support.graphs import outline, rewritten, run_dynamo_passes
from support.kernels import kernels_run, random
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint

import torch_bufops
from torch_bufops.backend.dynamo import layouts
from torch_bufops.backend.options import Options
from torch_bufops.backend.passes.attention import contest
from torch_bufops.backend.passes.masks import calls
from torch_bufops.ops import attention_fused
from torch_bufops.toolchain import inductor

slow = pytest.mark.slow
LOWEST = torch.finfo(torch.bfloat16).min


def plain(q, k, v):
    return (q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))).softmax(-1) @ v


def softcap(q, k, v):
    i, j = positions(q, k)
    scores = torch.tanh(q @ k.mT * 0.125 / 3) * 3
    return scores.masked_fill(j > i, -INF).softmax(-1) @ v


def in_place(q, k, v):
    scores = torch.matmul(q, k.mT)
    scores /= 8
    scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1), -INF)
    weights = F.softmax(scores, dim=-1, dtype=torch.promote_types(q.dtype, torch.float32)).to(q.dtype)
    return torch.matmul(F.dropout(weights, 0.1, training=False), v).transpose(1, 2).flatten(2)


def einsum(q, k, v):
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    return torch.einsum("bhqk,bkhd->bqhd", (torch.einsum("bqhd,bkhd->bhqk", q, k) * 0.125).softmax(3), v)


def batched(q, k, v):
    q, k, v = (each.flatten(0, 1) for each in (q, k, v))
    return torch.bmm(torch.baddbmm(q.new_empty(1, 1, 1), q, k.mT, beta=0, alpha=0.125).softmax(-1), v)


def single_head(q, k, v):
    return plain(q[0, 0], k[0, 0], v[0, 0])


def alibi(q, k, v):
    i, j = positions(q, k)
    slopes = (0.5 ** torch.arange(3, 3 + q.shape[1], device=q.device))[:, None, None]
    scores = q @ k.mT * 0.125 + (slopes * (j - i)).to(q.dtype)
    return torch.where(j <= i, scores, -INF).softmax(-1) @ v


def sliding_window(q, k, v):
    i, j = positions(q, k)
    return sdpa(q, k, v, (j <= i) & (j > i - 70))


def causal_call(q, k, v):
    return sdpa(q, k, v, is_causal=True, scale=0.2)


def checkpointed(q, k, v):
    return checkpoint(plain, q, k, v, use_reentrant=False)


def result_changed_in_place(q, k, v):
    return plain(q, k, v).mul_(2)


@pytest.mark.parametrize(
    ("fn", "grad"),
    [
        (plain, True),
        (softcap, False),
        (in_place, False),
        (einsum, False),
        (causal_call, False),
        *(pytest.param(fn, True, marks=slow) for fn in (softcap, in_place, einsum, batched, single_head, alibi)),
        *(
            pytest.param(fn, True, marks=slow)
            for fn in (sliding_window, causal_call, checkpointed, result_changed_in_place)
        ),
    ],
)
def test_spellings(device, fn, grad):
    names = check_compiled(fn, qkv(device, batch=2, grad=grad))
    assert all(name.startswith(FORWARD) for name in names) and SUMMARY not in names


@slow
@pytest.mark.parametrize(("fn", "queries", "heads"), [(plain, 1, 2), (plain, 70, 1), (causal_call, 70, 1)])
def test_axes_of_size_one_have_eagers_strides(device, fn, queries, heads):
    check_compiled(fn, qkv(device, queries, 70, batch=2, heads=heads, grad=True))


@slow
def test_repeated_keys_and_values_are_read_in_place(device):
    def grouped(q, k, v):
        k, v = (each[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for each in (k, v))
        return plain(q, k, v)

    with mock.patch.object(attention_fused, "attend", wraps=attention_fused.attend) as attend:
        check_compiled(grouped, qkv(device, heads=4, key_heads=2, grad=True))
    assert {call.args[1].k.shape[1] for call in attend.call_args_list} == {2}


@slow
def test_dynamic_lengths_share_one_graph(device):
    with torch._dynamo.config.patch(error_on_recompile=True):
        calls = (qkv(device, length, batch=batch, grad=True) for batch, length in [(3, 150), (5, 77)])
        check_compiled(softcap, *calls, dynamic=True)


@slow
def test_autocast(device):
    check_compiled(plain, qkv(device, dtype=torch.float32, grad=True), autocast=torch.bfloat16)


@slow
def test_heads_folded_into_the_batch_around_a_mask(device):
    def folded(q, k, v, bias, mask):
        scores = bias.baddbmm(batch1=q.flatten(0, 1), batch2=k.flatten(0, 1).mT, alpha=0.125)
        scores = (scores.view(2, 2, 150, 150) + mask).view(4, 150, 150)
        return torch.bmm(scores.softmax(-1), v.flatten(0, 1))

    check_compiled(
        folded, (*qkv(device, batch=2), random(4, 1, 150, device=device), random(2, 1, 150, 150, device=device))
    )


def left_padding(device, length=150):
    visible = torch.ones(length, length, dtype=torch.bool, device=device).tril()
    visible[:, : length // 2] = False
    return visible


def added(q, k, v, mask):
    return (q @ k.mT * 0.125 + mask).softmax(-1) @ v


def filled(q, k, v, mask):
    return (q @ k.mT * 0.125).masked_fill(~mask, LOWEST).softmax(-1) @ v


@slow
@pytest.mark.parametrize("spelling", ["lowest", "-inf", "filled", "call"])
def test_fully_masked_rows_give_what_eager_gives(device, spelling):
    visible = left_padding(device)
    if spelling in ("filled", "call"):
        fn, mask = filled if spelling == "filled" else lambda q, k, v, mask: sdpa(q, k, v, mask), visible
    else:
        fn, mask = added, torch.where(visible, 0, LOWEST if spelling == "lowest" else -INF).bfloat16()
    assert SUMMARY in check_compiled(fn, (*qkv(device, batch=2, grad=True), mask))


def test_layers_share_one_summary(device):
    def two_layers(q, k, v, mask):
        return sdpa(sdpa(q, k, v, mask), k, v, mask)

    names = check_compiled(two_layers, (*qkv(device), left_padding(device)))
    assert (names.count(FORWARD), names.count(SUMMARY)) == (2, 1)


@slow
@pytest.mark.parametrize("scale", [-5e3, 0.0, 3e12])
@pytest.mark.parametrize("fused", [True, False])
def test_extreme_scales(device, scale, fused, monkeypatch):
    def scaled(q, k, v):
        return (q @ k.transpose(-2, -1) * scale).softmax(-1) @ v

    q, k, v = (each.contiguous() for each in qkv(device))
    args = (*(each.round().clamp(-1, 1) for each in (q, k)), v)
    if fused:
        check_compiled(scaled, args)
    else:
        # Where padding a batched matmul wins its timing, torch 2.11's Inductor returns the result with padded strides.
        options = {"bufops.skip": ["fuse_attention", "fuse_epilogues"], "shape_padding": False}
        judge.verdict("scaled", torch.compile(scaled, backend="bufops", options=options)(*args), scaled, args)


@pytest.mark.parametrize("axis", [-2, pytest.param(1, marks=slow)])
def test_softmax_over_another_axis_is_not_attention(device, axis):
    def look_alike(q, k, v):
        return (q @ k.transpose(-2, -1) / 4).softmax(axis) @ v

    args = tuple(each.contiguous() for each in qkv(device, 24, batch=2, heads=3, size=16))
    with kernels_run(device) as names:
        got = torch.compile(look_alike, backend="bufops", options={"bufops.skip": ["fuse_epilogues"]})(*args)
    judge.verdict("look_alike", got, look_alike, args)
    assert not names


@slow
@pytest.mark.parametrize("dropout", [0.0, 1e-12])
def test_sliced_gradient(device, dropout):
    def sliced(q, k, v):
        result = sdpa(q, k, v, is_causal=True, dropout_p=dropout)
        return torch.cat([torch.ones_like(result[..., :3]), result], -1)

    args = qkv(device, dtype=torch.float16, grad=True)
    check_compiled(sliced, args)


@pytest.fixture
def cudnn_by_default(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(calls, "kernel_for", lambda *_: calls.Kernel.CUDNN)


def left_padded(device):
    i, j = positions(*qkv(device)[:2])
    return (j <= i) & (j >= 50)


def test_empty_rows_stay_zero_where_cudnn_serves(device, cudnn_by_default):
    def two_layers(q, k, v, mask):
        return sdpa(sdpa(q, k, v, mask), k, v, attn_mask=mask).transpose(1, 2).flatten(2)

    def without_our_kernel(module, inputs):
        run_dynamo_passes(module, Options(skip=("fuse_attention", "recover_masks")))
        assert module.code.count("aten.where") == 1 and module.code.count(", where_scalar_other, ") == 2
        return inductor.compile_graph(module, inputs, {})

    judge.check(without_our_kernel, two_layers, (*qkv(device, batch=2, grad=True), left_padded(device)))


@pytest.mark.parametrize("skip", [[], ["fuse_attention"]], ids=["ours", "cudnn"])
@pytest.mark.parametrize("mask", ["data", "proven", pytest.param("added", marks=pytest.mark.slow)])
def test_a_masked_call_has_the_layouts_of_pytorchs_other_kernels(device, cudnn_by_default, skip, mask, monkeypatch):
    """On the CPU, the unfused path stands in for those kernels, and its layouts differ from the default's."""

    def attend(q, k, v, visible):
        i, j = positions(q, k)
        return sdpa(q, k, v, {"data": visible, "proven": j <= i, "added": visible.to(q.dtype)}[mask])

    def unfused(step):
        return replace(step.context, modes=replace(step.context.modes, sdpa_backends=(SDPBackend.MATH,)))

    leaves, others = qkv(device, batch=2, grad=True), SDPBackend.MATH
    if device == "cpu":
        monkeypatch.setattr(layouts, "reference_context", unfused)
    else:
        leaves, others = (
            [each.detach().contiguous().requires_grad_() for each in leaves],
            SDPBackend.EFFICIENT_ATTENTION,
        )
    args = (*leaves, left_padded(device))
    torch.compiler.reset()
    compiled = torch.compile(attend, backend="bufops", options={"bufops.skip": skip})
    judge.execute(compiled, args)
    with kernels_run(device) as names:
        got = judge.execute(compiled, args).results
    with sdpa_kernel(others):
        expected = judge.execute(attend, args).results
    assert (FORWARD in names) == (not skip)
    torch.testing.assert_close(got, expected, check_stride=True, atol=0.06, rtol=0.06)


def dropped_twice(q, k, v, bias):
    return F.dropout(F.dropout((q @ k.mT).softmax(-1), 0.5), 0.5) @ v


def weights_returned(q, k, v, bias):
    weights = (q @ k.mT).softmax(-1)
    return weights @ v, weights


def two_learned_biases(q, k, v, bias):
    return (q @ k.mT * bias.mT + bias).softmax(-1) @ v


def weights_scaled(q, k, v, bias):
    return ((q @ k.mT).softmax(-1) * 2) @ v


def scores_detached(q, k, v, bias):
    return (q @ k.mT).detach().softmax(-1) @ v


def kernel_named(q, k, v, bias):
    with sdpa_kernel(SDPBackend.MATH):
        return sdpa(q, k, v)


@pytest.mark.parametrize(
    ("fn", "reason"),
    [
        (dropped_twice, "between the softmax and the second product"),
        (weights_returned, "used elsewhere"),
        (two_learned_biases, "no gradient for a bias beyond the first"),
        (weights_scaled, "between the softmax and the second product"),
        (scores_detached, "detach|gradient starts or stops"),
        (kernel_named, "sdpa_kernel"),
    ],
)
def test_what_is_declined_says_why(device, fn, reason):
    note = declined_because(fn, *qkv(device, 16, grad=True), random(16, 16, device=device, grad=True))
    assert any(part in note for part in reason.split("|"))


@pytest.mark.parametrize(
    ("fn", "times"),
    [
        (plain, [2.0, 1.0]),
        *(
            pytest.param(*case, marks=slow)
            for case in [(in_place, None), (causal_call, [2.0, 1.0]), (plain, [1.0, 2.0])]
        ),
    ],
)
def test_timing_decides(fn, times, monkeypatch):
    """Written-out attention that loses still becomes a call of PyTorch's fused kernel."""

    def unforced(module, inputs):
        run_dynamo_passes(module, Options(simulate=True))
        assert ("scaled_dot_product_attention" in module.code) != wins
        return inductor.compile_graph(module, inputs, {})

    wins = times is not None and times[0] < times[1]
    monkeypatch.setattr(contest.Contest, "times", lambda self: times)
    with kernels_run("cpu") as names:
        judge.check(unforced, fn, qkv("cpu", batch=2, grad=True))
    assert bool(names) == wins


@pytest.mark.parametrize(
    ("queries", "times", "wins"), [(1, [10, 10], True), (1, [15, 10], False), (70, [10, 10], False)]
)
def test_a_tie_goes_to_the_decoding_kernel(queries, times, wins, monkeypatch):
    def unforced(module, inputs):
        run_dynamo_passes(module, Options(simulate=True))
        return inductor.compile_graph(module, inputs, {})

    monkeypatch.setattr(contest.Contest, "times", lambda self: times)
    with kernels_run("cpu") as names:
        judge.check(unforced, lambda *args: sdpa(*args), qkv("cpu", queries, 200))
    assert names == ["bufops_attention_decode"] * wins


def sharp_and_shifted(args):
    """One key takes most of a row's weight, and the result is large beside the values' differences."""
    args[0].detach().mul_(4)
    args[2].detach().add_(3)
    return args


def test_written_out_attention_with_few_keys_never_goes_to_pytorchs_kernel(monkeypatch):
    def unforced(module, inputs):
        run_dynamo_passes(module, Options(simulate=True))
        assert "scaled_dot_product_attention" not in module.code
        return inductor.compile_graph(module, inputs, {})

    monkeypatch.setattr(contest.Contest, "times", lambda self: [2.0, 1.0])
    judge.check(unforced, plain, sharp_and_shifted(qkv("cpu", 4, 2, grad=True)))


def test_gradients_with_few_keys(device):
    check_compiled(plain, sharp_and_shifted(qkv(device, 4, 2, grad=True)))


def test_gradients_where_eager_computes_in_float32(device):
    args = [random(2, length, 64, device=device, grad=True) for length in (70, 300, 300)]
    check_compiled(lambda q, k, v: sdpa(q, k, v), sharp_and_shifted(args))


def test_explain_lists_the_six_matmuls(device):
    report = torch_bufops.explain(plain, *qkv(device, batch=2, grad=True))
    assert [(site.phase, site.fused) for site in report.sites] == [("forward", True)] * 2 + [("backward", True)] * 4
    assert report.sites[0].shape == (4, 150, 150, 64) and FORWARD in str(report)


@slow
def test_gemma2_with_eager_attention(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 64, "vocab_size": 64, "sliding_window": 40}
    config = transformers.Gemma2Config(num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, **sizes)
    config._attn_implementation = "eager"
    model = transformers.Gemma2Model(config).to(device).eval()
    tokens = torch.randint(64, (2, 100), device=device)
    with torch.no_grad():
        exact = model.bfloat16().double()(tokens, use_cache=False).last_hidden_state
        eager = model.bfloat16()(tokens, use_cache=False).last_hidden_state
        compiled = torch.compile(model, backend="bufops", options={"bufops.skip": ["fuse_epilogues"]})
        compiled(tokens, use_cache=False)
        with kernels_run(device) as names:
            got = compiled(tokens, use_cache=False).last_hidden_state
    judge.compare("Gemma2", got, eager, exact)
    assert names == [FORWARD] * 2  # both masks are proven, so neither is summarized


@slow
@pytest.mark.gpu
@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("fn", [plain, causal_call, sliding_window])
def test_the_faster_kernel_gets_the_site(fn, grad):
    args = qkv("cuda", 1024, batch=2, heads=8, size=128, grad=grad)
    site = torch_bufops.explain(fn, *args).sites[0]
    assert site.fused == (site.fused_us * 1.01 <= site.unfused_us)
    with kernels_run("cuda") as names:
        judge.check("bufops", fn, args)
    assert (FORWARD in names) == site.fused


def test_an_unusual_scale_is_applied_after_the_maximum_is_subtracted():
    """The other order overflows wherever the compiler fuses the multiplication into the subtraction."""

    def scaled(q, k, v):
        return (q @ k.transpose(-2, -1) * 3e12).softmax(-1) @ v

    _, (graph,) = rewritten(scaled, *qkv("cpu"), **{"bufops.skip": ["fuse_attention", "fuse_epilogues"]})
    assert "amax sub mul exp" in outline(graph)
