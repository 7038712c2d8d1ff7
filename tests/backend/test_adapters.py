"""LoRA as PEFT runs it by default: adapters in float32 beside frozen weights, under autocast."""

import pytest
import torch
import torch.nn.functional as F
from support import judge
from support.graphs import outline, rewrites_only, specs_of
from support.kernels import check_fused, random
from torch.utils.checkpoint import checkpoint

ROWS, WIDTH, RANK = 40, 64, 8


def adapted(x, weight, down, up):
    base = F.linear(x, weight)
    return (base + F.linear(F.linear(x.to(down.dtype), down), up) * 1.5).to(base.dtype)


def block(x, *weights):
    x = x.tanh()
    gate, value = (adapted(x, *weights[start : start + 3]) for start in (0, 3))
    return gate * value


def checkpointed(*args):
    return checkpoint(block, *args, use_reentrant=False)


def arguments(device="cpu"):
    def layer():
        adapters = (random(*shape, scale=0.2, dtype=torch.float32, device=device, grad=True) for shape in shapes)
        return random(WIDTH, WIDTH, scale=0.2, device=device), *adapters

    shapes = (RANK, WIDTH), (WIDTH, RANK)
    return random(2, ROWS // 2, WIDTH, device=device, grad=True), *layer(), *layer()


def sizes_made_by(graph, *names):
    calls = (node for node in graph.graph.nodes if str(node.target).split(".")[1:2] in ([name] for name in names))
    return {node.meta["val"].numel() for node in calls}


def test_no_activation_is_made_for_an_adapter(monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    with rewrites_only() as graphs:
        judge.check("bufops", checkpointed, arguments(), autocast=torch.bfloat16)
    forward, backward = graphs
    # Each layer takes in its adapter, when it is computed again too, and the input's gradient is one sum of four.
    assert [specs_of(graph).count(" k2 ") for graph in graphs] == [2, 2] and " k4 " in specs_of(backward)
    assert outline(forward).split().count("_fused_gemm") == 3  # both adapters read the input at once
    assert outline(forward).split().count("_foreach_mul") == 1
    assert ROWS * WIDTH not in sizes_made_by(forward, "convert_element_type")


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", [block, checkpointed])
def test_on_the_kernels(device, fn, dynamic):
    assert check_fused(fn, arguments(device), autocast=torch.bfloat16, dynamic=dynamic)
