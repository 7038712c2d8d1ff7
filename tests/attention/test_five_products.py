"""The backward pass that adds up the queries' gradients by atomics."""

import pytest
import torch
from attention_support import check_op, qkv, winning
from support.graphs import kernels_by_definition, rewritten
from support.kernels import kernels_run, random
from support.memory import peak_bytes
from test_flex_attention import backward_on_the_cpu, causal, check_flex, documents  # noqa: F401
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.checkpoint import checkpoint

from torch_bufops import check
from torch_bufops.backend.passes.headroom import Headroom
from torch_bufops.kernels.attention.variant import parse_variant
from torch_bufops.ops.attention_sparse import sparse_attention_backward

ROUNDING = "bufops_attention_round_queries"
slow = pytest.mark.slow
uncached = torch._inductor.config.patch(fx_graph_cache=False)  # whose key does not know what a test has patched


@pytest.fixture(autouse=True)
def five_products_win():
    with winning("adds_queries"):
        yield


@pytest.mark.parametrize(
    ("queries", "keys", "size", "options"),
    [
        (330, 270, 64, {"is_causal": True}),
        pytest.param(330, 330, 128, {"is_causal": True}, marks=slow),
        pytest.param(130, 530, 40, {}, marks=slow),
        pytest.param(530, 130, 96, {"window": (200, 70), "softcap": 5.0}, marks=slow),
    ],
)
def test_gradients(device, queries, keys, size, options):
    assert ROUNDING in check_op(*qkv(device, queries, keys, heads=4, key_heads=2, size=size, grad=True), **options)


@slow
def test_keys_past_the_end_add_nothing(device):
    """They score 0, which is far above every real score."""
    q, k, v = qkv(device, 200, 130, size=128, grad=True)
    q.detach()[..., 0], k.detach()[..., 0] = 40, -40
    gradients = torch.autograd.grad(torch.ops.bufops.attention(q, k, v).sum(), (q, k, v))
    assert all(each.isfinite().all() for each in gradients)


@slow
@pytest.mark.parametrize("size", [64, 128])
@uncached
def test_under_block_lists(device, size, monkeypatch):
    monkeypatch.setattr(Headroom, "at", lambda *_: 2**40)
    args = qkv(device, 424, heads=2, key_heads=1, size=size, grad=True)
    assert ROUNDING in check_flex(args, mask_mod=documents(device, 424))


@slow
@uncached
def test_vector_loads_of_documents_fit_the_widest_blocks(monkeypatch):
    monkeypatch.setattr(Headroom, "at", lambda *_: 2**40)
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    assert ROUNDING in check_flex(qkv("cpu", 512, grad=True), mask_mod=documents("cpu", 512))


def layers_of_flex(count, device, length, checkpointed=False):
    """Blocks of attention and a wide MLP, and their arguments."""
    blocks = create_block_mask(causal, None, None, length, length, device)

    def layer(x, qkv, up, down):
        q, k, v = (x @ qkv).view(1, length, 3, 1, -1).permute(2, 0, 3, 1, 4)
        x = x + flex_attention(q, k, v, None, blocks).view_as(x)
        return x + (x @ up).relu().square() @ down

    def model(x, *weights):
        for _ in range(count):
            x = checkpoint(layer, x, *weights, use_reentrant=False) if checkpointed else layer(x, *weights)
        return x

    shapes = (length, 64), (64, 192), (64, 256), (256, 64)
    return model, [random(*shape, device=device, scale=0.05, grad=True) for shape in shapes]


def test_flex_attention_may_hold_sums_only_below_the_peak():
    model, args = layers_of_flex(3, "cpu", 2048)
    with kernels_by_definition():
        _, (_, backward) = rewritten(model, *args, **{"bufops.skip": ["fuse_epilogues"]})
    calls = backward.graph.find_nodes(op="call_function", target=sparse_attention_backward)
    assert [parse_variant(each.args[-2]).saves_memory for each in calls] == [True, False, False]


@slow
@pytest.mark.parametrize("checkpointed", [False, True])
@uncached
def test_sums_do_not_raise_the_peak(device, checkpointed, monkeypatch):
    """Seven products hold what Inductor's FlexAttention does, which has no backward on the CPU."""
    if device == "cpu":
        monkeypatch.setattr(check, "execute", lambda *_, **__: ())
    model, args = layers_of_flex(3, device, 4096, checkpointed)

    def peak():
        torch.compiler.reset()
        compiled = torch.compile(model, backend="bufops", options={"bufops.skip": ["fuse_epilogues"]})
        with kernels_run(device) as names:
            compiled(*args).backward(args[0])
        return peak_bytes(lambda: compiled(*args).backward(args[0]), device), ROUNDING in names

    ours, took_five = peak()
    assert took_five or checkpointed
    monkeypatch.setattr(Headroom, "at", lambda *_: 0)
    assert (ours, False) == peak()


@slow
def test_deterministic_mode_takes_seven(device, deterministic):
    assert ROUNDING not in check_op(*qkv(device, 200, grad=True), is_causal=True)
