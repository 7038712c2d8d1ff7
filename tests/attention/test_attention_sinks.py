"""Sinks, in the operator and as models write them."""

import pytest
import torch
import torch.nn.functional as F
from attention_support import FORWARD, INF, check_compiled, check_op, declined_because, positions, qkv
from support import judge
from support.kernels import kernels_run, random

from torch_bufops.kernels.decode.attention_plan import DECODING_KERNEL

attention = torch.ops.bufops.attention
slow = pytest.mark.slow


def sinks_for(q, *shape, dtype=torch.float32):
    sinks = random(*shape or q.shape[1:2], device=q.device, dtype=dtype) * 2 + 2
    return sinks.requires_grad_(q.requires_grad)


def test_operator(device):
    q, k, v = qkv(device, 200, batch=2, heads=4, key_heads=2, grad=True)
    check_op(q, k, v, None, sinks_for(q, 2, 4), is_causal=True)


@slow
@pytest.mark.parametrize("keys", [1, 3])
def test_few_keys(device, keys):
    q, k, v = qkv(device, 70, keys, heads=8, grad=True)
    v.detach().add_(3)
    check_op(q, k, v, None, sinks_for(q) - 4)


@slow
@pytest.mark.parametrize("hidden", [False, torch.finfo(torch.float32).min], ids=["boolean", "lowest"])
def test_extreme_sinks_and_empty_rows(device, hidden):
    q, k, v = qkv(device, 200, heads=4, grad=True)
    i, j = positions(q, k)
    visible = (j <= i) & (j >= 70)
    sinks = torch.tensor([-INF, -200, 200, 1], device=device, requires_grad=True)
    check_op(q, k, v, torch.where(visible, 0, hidden) if hidden else visible, sinks)


@slow
def test_only_the_sinks_learn(device):
    q, k, v = qkv(device, 200, heads=8)
    check_op(q, k, v, None, sinks_for(q, dtype=torch.bfloat16).requires_grad_(), is_causal=True)


@pytest.mark.parametrize("keys", [128, 700], ids=["whole", "split"])
def test_decoding(device, keys):
    q, k, v = qkv(device, 3, keys, batch=2, heads=4, key_heads=2)
    assert DECODING_KERNEL in check_op(q, k, v, None, sinks_for(q, 2, 4) + 3)


def test_no_keys(device):
    q, k, v = qkv(device, 8, 0, grad=True)
    check_op(q, k, v, None, sinks_for(q), fused=False)


def test_through_aten_and_vmap():
    q, k, v = qkv("cpu", 20, 12, batch=3, key_heads=1, size=8, grad=True)
    check_op(q, k, v, None, sinks_for(q), is_causal=True, fused=False)
    many = sinks_for(q, 5, 2)
    got = torch.vmap(lambda sinks: attention(q, k, v, sinks=sinks))(many)
    torch.testing.assert_close(got, torch.stack([attention(q, k, v, sinks=each) for each in many]))


@pytest.mark.parametrize(
    ("sinks", "message"), [(torch.ones(3), "must broadcast"), (torch.ones(2).int(), "torch.int32")]
)
def test_errors_name_the_cause(sinks, message):
    with pytest.raises(RuntimeError, match=f"sinks .*{message}"):
        attention(*qkv("cpu", 8), sinks=sinks)


def causal_scores(q, k, first_key=0):
    i, j = positions(q, k)
    return (q @ k.mT * 0.125).masked_fill((j > i) | (j < first_key), -INF)


def column(sinks, scores):
    return sinks.view(1, -1, 1, 1).expand(*scores.shape[:-1], 1)


def last_column(q, k, v, sinks, first_key=0):
    scores = causal_scores(q, k, first_key)
    both = torch.cat([scores, column(sinks, scores)], -1)
    both = both - both.max(-1, keepdim=True).values
    return F.dropout(both.softmax(-1)[..., :-1], 0.1, training=False).to(v.dtype) @ v


def first_column(q, k, v, sinks):
    scores = causal_scores(q, k)
    return torch.cat([column(sinks, scores), scores], 3).softmax(3).to(v.dtype)[..., 1:] @ v


def gated(q, k, v, sinks, first_key=0):
    scores = causal_scores(q, k, first_key).to(sinks.dtype)
    gate = (scores.logsumexp(-1, keepdim=True) - sinks[:, None, None]).sigmoid()
    return ((scores.softmax(-1).to(v.dtype) @ v) * gate).to(v.dtype)


def gated_by_rows(q, k, v, sinks):
    scores = causal_scores(q, k)
    gate = torch.sigmoid(scores.to(sinks.dtype).logsumexp(-1) - sinks[:, None])
    return gate.unsqueeze(-1) * (scores.softmax(-1) @ v)


@pytest.mark.parametrize(
    "fn", [last_column, *(pytest.param(fn, marks=slow) for fn in (first_column, gated, gated_by_rows))]
)
def test_spellings(device, fn):
    q, k, v = qkv(device, batch=2, heads=4, grad=True)
    check_compiled(fn, (q, k, v, sinks_for(q)))


@slow
@pytest.mark.parametrize("fn", [last_column, gated])
def test_empty_rows_give_what_eager_gives(device, fn):
    q, k, v = qkv(device, heads=4, grad=True)
    check_compiled(fn, (q, k, v, sinks_for(q), 70))


@slow
def test_dynamic_lengths_share_one_graph(device):
    calls = [qkv(device, length, batch=batch, heads=4, grad=True) for batch, length in [(3, 150), (5, 77)]]
    with torch._dynamo.config.patch(error_on_recompile=True):
        check_compiled(last_column, *((*each, sinks_for(each[0])) for each in calls), dynamic=True)


def wrong_column_cut(q, k, v, sinks):
    scores = causal_scores(q, k)
    return torch.cat([scores, column(sinks, scores)], -1).softmax(-1)[..., 1:].to(v.dtype) @ v


def gate_reversed(q, k, v, sinks):
    scores = causal_scores(q, k)
    return (scores.softmax(-1) @ v) * (sinks[:, None, None] - scores.logsumexp(-1, keepdim=True)).sigmoid()


def gate_over_queries(q, k, v, sinks):
    scores = causal_scores(q, k)
    return (scores.softmax(-1) @ v) * (scores.logsumexp(-2) - sinks[:, None]).sigmoid()[..., None]


def sinks_from_scores(q, k, v, sinks):
    scores = causal_scores(q, k)
    return torch.cat([scores, scores[..., :1] * sinks[0]], -1).softmax(-1)[..., :-1] @ v


@pytest.mark.parametrize("fn", [wrong_column_cut, gate_reversed, gate_over_queries, sinks_from_scores])
def test_look_alikes_are_left(device, fn):
    q, k, v = qkv(device, 16, grad=True)
    declined_because(fn, q, k, v, sinks_for(q))


@slow
def test_gpt_oss(device):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 64, "vocab_size": 64, "sliding_window": 40}
    experts = {"num_local_experts": 2, "num_experts_per_tok": 2, "experts_implementation": "batched_mm"}
    config = transformers.GptOssConfig(
        num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2, **sizes, **experts
    )
    config._attn_implementation = "eager"
    model = transformers.GptOssModel(config).to(device).bfloat16()
    sinks = [torch.nn.init.normal_(layer.self_attn.sinks, 2) for layer in model.layers]
    tokens = torch.randint(64, (2, 100), device=device)

    def run(module):
        hidden = module(tokens, use_cache=False).last_hidden_state
        return hidden, torch.cat(torch.autograd.grad(hidden, sinks, judge.upstream_gradient(hidden, 0)))

    exact, eager = run(model.double()), run(model.bfloat16())
    compiled = torch.compile(model, backend="bufops", options={"bufops.skip": ["fuse_epilogues"]})
    run(compiled)
    with kernels_run(device) as names:
        got = run(compiled)
    for name, *results in zip(("hidden states", "gradients of the sinks"), got, eager, exact, strict=True):
        judge.compare(name, *results)
    assert names.count(FORWARD) == 2
