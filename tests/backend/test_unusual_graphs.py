"""The reader runs every node of every graph, so it has to bear all that Dynamo can capture."""

import pytest
import torch
import torch.nn.functional as F
from support.graphs import kernels_by_definition, outline, rewrites_only
from support.kernels import random
from torch.utils.checkpoint import checkpoint

sdpa = F.scaled_dot_product_attention


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -3 * gradient


@torch.compiler.allow_in_graph
def reversed_in_graph(x):
    return Reversed.apply(x)


@torch.library.custom_op("unusual::halve", mutates_args=["x"])
def halve(x: torch.Tensor) -> None:
    x.mul_(0.5)


def written_out(q, k, v):
    return (q @ k.transpose(2, 3).contiguous() * 0.25).softmax(-1) @ v


def by_custom_op(q, k, v):
    k = k.detach().clone()
    result = sdpa(q, k.repeat_interleave(2, 1)[:, :2], v)
    halve(k)
    return result + k


def reshaped_in_place(q, k, v):
    mask = torch.ones(16, 16, dtype=torch.bool).tril()
    first = sdpa(q, k, v, mask.clone())
    return first + sdpa(q, k, v, mask.t_())


def by_values(q, k, v):
    rows = sdpa(q, k, v).flatten(0, 2)
    return rows[torch.arange(len(rows)) % 3 == 0].sum(0)


def by_item(q, k, v):
    count = (q[0, 0, :, 0] > -100).sum().item()
    torch._check(count >= 1)
    torch._check(count <= 16)
    return sdpa(q, k.narrow(2, 0, count), v.narrow(2, 0, count))


def selected_tokens(q, k, v):
    labels = torch.arange(32) % 5 - 1
    kept = labels >= 0
    return F.cross_entropy(F.linear(sdpa(q, k, v).flatten(0, 2)[kept], v[0, 0]).float(), labels[kept])


def nested_checkpoints(q, k, v):
    def inner(q):
        return checkpoint(sdpa, q * 2, k, v, use_reentrant=False).sin()

    return checkpoint(inner, q, use_reentrant=False)


def reentrant_checkpoint(q, k, v):
    return checkpoint(sdpa, q, k, v, use_reentrant=True)


@torch.compiler.nested_compile_region
def region(q, k, v):
    return sdpa(q, k, v).cos()


def grad_mode_left_changed(q, k, v):
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        k = sdpa(k.float(), k.float(), k.float())
        with torch.enable_grad():
            v = sdpa(q, v, v)
    return sdpa(q, k, v)


def with_out(q, k, v):
    scale = torch.empty_like(k, requires_grad=False)
    torch.mul(k.detach(), 0.5, out=scale)
    return sdpa(q, scale, v)


def long_chain_on_scores(q, k, v):
    scores = q @ k.mT * 0.25
    for _ in range(150):
        scores = scores + (scores * 0.001).sin() * 0.001
    return scores.softmax(-1) @ v + sdpa(q, k, v)


PROGRAMS = {
    "function": lambda q, k, v: sdpa(Reversed.apply(q), k, v),
    "function on scores": lambda q, k, v: Reversed.apply(q @ k.mT * 0.25).softmax(-1) @ v + sdpa(q, k, v),
    "function in the graph": lambda q, k, v: reversed_in_graph(q @ k.mT * 0.25).softmax(-1) @ v + sdpa(q, k, v),
    "function on repeats": lambda q, k, v: sdpa(q, reversed_in_graph(k[:, :1].expand_as(k)), v[:, :1].expand_as(v)),
    "custom op": by_custom_op,
    "reshaped in place": reshaped_in_place,
    "rows by value": by_values,
    "item": by_item,
    "selected tokens": selected_tokens,
    "nested checkpoints": nested_checkpoints,
    "reentrant checkpoint": reentrant_checkpoint,
    "region": lambda q, k, v: region(region(q, k, v), k, v),
    "cond": lambda q, k, v: sdpa(torch.cond(q.sum() > 0, written_out, written_out, (q, k, v)), k, v),
    "vmap": lambda q, k, v: sdpa(torch.vmap(lambda x: (x * 0.25).softmax(-1) * x)(q), k, v),
    "func.grad": lambda q, k, v: sdpa(torch.func.grad(lambda x: x.sin().sum())(q), k, v),
    "complex": lambda q, k, v: sdpa(torch.fft.fft(q.float()).real.bfloat16() * 0.25, k, v),
    "modes": grad_mode_left_changed,
    "out": with_out,
    "foreach": lambda q, k, v: sdpa(*torch._foreach_mul([q, k, v], 0.5)),
    "one tensor thrice": lambda q, k, v: sdpa(q, q, q) + (k @ k.mT * 0.25).softmax(-1) @ k + v,
    "same call twice": lambda q, k, v: (
        ((q @ k.mT * 0.25).softmax(-1) @ v).add_(1) * ((q @ k.mT * 0.25).softmax(-1) @ v)
    ),
    "long chain on scores": long_chain_on_scores,
}
QUICK = ("function in the graph", "custom op", "reshaped in place", "rows by value", "nested checkpoints", "modes")


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    "name", [each if each in QUICK else pytest.param(each, marks=pytest.mark.slow) for each in PROGRAMS]
)
def test_attention_fuses_beside_it(name, dynamic):
    def step(function):
        leaves = [each.clone().requires_grad_() for each in qkv]
        result = function(*leaves)
        result.backward(torch.linspace(-1, 2, result.numel()).view_as(result).to(result.dtype))
        return [result, *(torch.zeros_like(each) if each.grad is None else each.grad for each in leaves)]

    qkv = [random(1, 2, 16, 16) for _ in range(3)]
    torch.compiler.reset()
    settings = {"fullgraph": True, "dynamic": dynamic, "options": {"bufops.simulate": True}}
    with rewrites_only() as graphs, kernels_by_definition():
        got = step(torch.compile(PROGRAMS[name], backend="bufops", **settings))
    assert torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    assert "_fused_attention" in " ".join(outline(each) for each in graphs[0].modules() if hasattr(each, "graph"))
    for ours, theirs in zip(got, step(PROGRAMS[name]), strict=True):
        assert (ours.float() - theirs.float()).norm() <= 0.03 * theirs.float().norm()


def test_a_jagged_tensor_stays_with_pytorch():
    def layer(x, w):
        return F.linear(x, w).relu().values().sum(0)

    x, w = torch.nested.nested_tensor([random(3, 16), random(5, 16)], layout=torch.jagged), random(16, 16)
    torch.compiler.reset()
    with rewrites_only():
        got = torch.compile(layer, backend="bufops", fullgraph=True, options={"bufops.simulate": True})(x, w)
    torch.testing.assert_close(got, layer(x, w), atol=0.2, rtol=0.05)
