"""PyTorch's own features, with fusion on."""

import collections
import functools

import pytest
import torch
import torch.nn.functional as F
from feature_support import gradients, judge_use
from support.kernels import random
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import torch_bufops
from torch_bufops.runtime import source, timing
from torch_bufops.toolchain.gradients import trace_gradients

slow = pytest.mark.slow


def mlp(device, names=("up", "down")):
    """Our kernels do all its work, so Inductor has nothing to compile."""
    layers = {names[0]: nn.Linear(32, 48, bias=False), "relu": nn.ReLU(), names[1]: nn.Linear(48, 32, bias=False)}
    return nn.Sequential(collections.OrderedDict(layers)).to(device, torch.bfloat16)


class Decoder(nn.Module):
    """Has work for every rewrite."""

    def __init__(self, device):
        super().__init__()
        self.up, self.head = nn.Linear(32, 384), nn.Linear(128, 203)
        self.register_buffer("target", torch.randint(203, (40,)))
        self.to(device, torch.bfloat16)

    def forward(self, x):
        q, k, v = F.gelu(self.up(x)).view(2, 20, 3, 2, 64).permute(2, 0, 3, 1, 4)
        hidden = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).reshape(40, 128)
        return F.cross_entropy(self.head(hidden).float(), self.target)


MODELS = pytest.mark.parametrize("make", [mlp, pytest.param(Decoder, marks=slow)])
FORWARD = {mlp: {"bufops_mm_relu"}, Decoder: {"bufops_addmm_gelu", "bufops_attention", "bufops_cross_entropy_logits"}}


def batch(model, seed=0):
    weight = next(model.parameters())
    torch.manual_seed(seed)
    return random(40, 32).to(weight)


def train(model, forward, seed=0):
    x = batch(model, seed).requires_grad_()
    output = forward(x)
    output.backward(random(*output.shape or (1,)).view(output.shape).to(output))
    return {"output": output, "x": x.grad, **gradients(model)}


def plainly(model, prepare):
    return train(model, prepare(model))


def saving_matmuls():
    return create_selective_checkpoint_contexts([torch.ops.aten.mm.default, torch.ops.aten.addmm.default])


def checkpoint_inside(model, prepare):
    return train(model, prepare(lambda x: checkpoint(model, x, use_reentrant=False)))


def checkpoint_outside(model, prepare):
    return train(model, functools.partial(checkpoint, prepare(model), use_reentrant=False))


def checkpoint_reentrant(model, prepare):
    return train(model, functools.partial(checkpoint, prepare(model), use_reentrant=True))


def checkpoint_selective(model, prepare):
    return train(model, prepare(lambda x: checkpoint(model, x, use_reentrant=False, context_fn=saving_matmuls)))


@MODELS
@pytest.mark.parametrize(
    "use",
    [
        checkpoint_inside,
        checkpoint_outside,
        *(pytest.param(each, marks=slow) for each in (checkpoint_reentrant, checkpoint_selective)),
    ],
)
def test_activation_checkpointing(device, make, use):
    model = make(device)
    names = judge_use(model, use)
    unfused = {"bufops_cross_entropy_logits"} if use is checkpoint_selective else set()  # the policy saves the logits
    assert FORWARD[make] - unfused <= set(names)
    assert len(names) > len(judge_use(model, plainly)) or use is checkpoint_selective, "nothing was computed again"


@slow
def test_a_checkpointed_loss_takes_four_matmuls_as_in_eager(device):
    class Head(nn.Linear):
        """More tokens than its width, so the loss does not keep its logits."""

        def forward(self, x):
            return F.cross_entropy(super().forward(x[:, :16]).float(), torch.arange(len(x), device=x.device))

    names = judge_use(Head(16, 203, bias=False).to(device, torch.bfloat16), checkpoint_inside)
    assert names.count("bufops_cross_entropy_logits") == names.count("bufops_cross_entropy_mm") == 2


@MODELS
def test_gradient_accumulation(device, make):
    def use(model, prepare):
        forward = prepare(model)
        return [train(model, forward, seed) for seed in range(3)][-1]

    names = judge_use(make(device), use)
    assert all(names.count(name) == 3 for name in FORWARD[make])


@MODELS
def test_frozen_weights_cost_no_matmul(device, make):
    model = make(device)
    all_trained = judge_use(model, plainly)
    model.up.requires_grad_(False)
    frozen = judge_use(model, plainly)
    assert FORWARD[make] <= set(frozen) and len(frozen) == len(all_trained) - 1


@MODELS
def test_inference_mode_and_then_training(device, make):
    def use(model, prepare):
        forward = prepare(model)
        with torch.inference_mode():
            inferred = forward(batch(model))
        assert inferred.is_inference()
        return {"inferred": inferred, **train(model, forward)}

    names = judge_use(make(device), use)
    assert all(names.count(name) == 2 for name in FORWARD[make])


@MODELS
def test_deterministic_mode_times_nothing_and_repeats(device, make, deterministic, monkeypatch):
    def timer(calls):
        pytest.fail(f"{list(calls)} were timed")

    monkeypatch.setattr(timing, "timer_for", lambda device: timer)  # the simulator has none of its own

    def use(model, prepare):
        forward = prepare(model)
        first = train(model, forward)
        model.zero_grad()
        torch.testing.assert_close(train(model, forward), first, rtol=0, atol=0)
        return first

    model = make(device)
    assert FORWARD[make] <= set(judge_use(model, use))
    assert all(site.fused and site.fused_us is None for site in torch_bufops.explain(model, batch(model)).sites)


@slow
@MODELS
def test_compiled_autograd_over_our_operators(device, make):
    def use(model, prepare):
        forward = prepare(model)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="bufops")):
            return train(model, forward)

    assert FORWARD[make] <= set(judge_use(make(device), use))


def test_compiled_autograd_does_not_capture_the_derivation_of_a_loss():
    """The test above misses this once an earlier test has derived its loss."""

    def calls():
        return [name for name, *_ in trace_gradients(torch.where, [torch.bool, torch.float32, torch.float32])[1]]

    expected = calls()
    with torch._dynamo.compiled_autograd._enable(lambda graph: pytest.fail("it was captured")):
        assert calls() == expected


@pytest.mark.parametrize("text", ["'\"\"\"'''\\", pytest.param("\n1 / 0\n#{0}%s\r\u2028é", marks=slow)])
def test_names_stay_out_of_generated_code(device, text, monkeypatch):
    kernels, load = [], source.load_source
    monkeypatch.setattr(source, "load_source", lambda code: kernels.append(code) or load(code))
    model = mlp(device, names=(f"marked{text}", "down"))
    model.register_parameter(f"marked{text}bias", nn.Parameter(random(32, device=device)))

    def use(model, prepare):
        with torch.no_grad():
            return {"output": prepare(lambda x: model(x) + getattr(model, f"marked{text}bias"))(batch(model))}

    names, wrappers = run_and_get_code(judge_use, model, use)
    assert "bufops_mm_relu" in names
    ours = [line for code in wrappers for line in code.splitlines() if "bufops_" in line]
    assert ours and not any("marked" in each for each in (*ours, *kernels))
    with torch.no_grad():
        assert "marked" in torch_bufops.explain(model, batch(model)).sites[0].module
