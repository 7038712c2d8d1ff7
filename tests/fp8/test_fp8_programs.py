"""`bufops.precision="fp8"` in programs that do more than call their layers in turn."""

import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import models
from support.graphs import kernels_by_definition, rewrites_only, specs_of
from support.kernels import random
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from torch_bufops.backend.report.sites import recording

OPTIONS = {"bufops.precision": "fp8", "bufops.simulate": True}


def compiled(fn, **settings):
    torch.compiler.reset()
    return torch.compile(fn, backend="bufops", options=OPTIONS, **settings)


def two_layers(x, w):
    return F.linear(F.linear(x, w).tanh(), w.T)


def saving_matmuls(context, op, *args, **kwargs):
    return CheckpointPolicy.MUST_SAVE if op is torch.ops.aten.mm.default else CheckpointPolicy.PREFER_RECOMPUTE


def selective(x, w):
    contexts = partial(create_selective_checkpoint_contexts, saving_matmuls)
    return checkpoint(two_layers, x, w, use_reentrant=False, context_fn=contexts)


def without_grad(x, w):
    with torch.no_grad():
        target = F.linear(x, w)
    return F.linear(x * target, w)


def overwritten(x, w):
    hidden = x * 2
    result = F.linear(hidden.clone(), w)
    return result.add_(hidden.mul_(3))


def broken(x, w):
    hidden = F.linear(x, w)
    torch._dynamo.graph_break()
    return F.linear(hidden.tanh(), w)


def viewed_and_written(x, w):
    result = F.linear(x.view(4, 10, 64), w)
    result[:, 0] = 0
    return result


PROGRAMS = {
    "one weight twice": two_layers,
    "a selective checkpoint": selective,
    "no_grad": without_grad,
    "writes": overwritten,
    "a write to a view": viewed_and_written,
    "a graph break": broken,
    "a vector": lambda x, w: F.linear(x[0], w),
    "a strided input": lambda x, w: F.linear(x.view(4, 10, 64).transpose(0, 1)[1:, :, 1:49], w[:48, 3:51]),
    "a broadcast input": lambda x, w: F.linear(x[:1].expand(32, 64), w),
    "a broadcast gradient": lambda x, w: F.linear(x, w).sum(0),
    "a computed weight": lambda x, w: F.linear(x, w / w.norm(dim=1, keepdim=True), w[0]),
    "its own weight": lambda x, w: F.linear(w, w) + x.sum(),
    "vmap": lambda x, w: torch.vmap(lambda row: F.linear(row, w))(x) + F.linear(x, w),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_results_and_gradients_are_near_eagers(name):
    def step(fn, *tensors):
        result = fn(*tensors)
        upstream = torch.randn(result.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(result.dtype)
        return [result, *torch.autograd.grad(result, tensors, upstream)]

    tensors = random(40, 64, grad=True), random(64, 64, scale=1 / 8, grad=True)
    with rewrites_only() as graphs:
        got = step(compiled(PROGRAMS[name]), *tensors)
    for ours, wanted in zip(got, step(PROGRAMS[name], *(each.double() for each in tensors)), strict=True):
        assert ours.stride() == wanted.stride() and torch.dist(ours.double(), wanted) < 0.08 * wanted.norm()
    assert all("e4m3" in specs_of(each) for each in graphs)


def test_an_empty_batch_keeps_its_precision():
    with rewrites_only(), recording() as record:
        result = compiled(two_layers)(random(0, 64), random(64, 64))
    assert result.shape == (0, 64) and {layer.reason for layer in record.fp8} == {"it is empty"}


def test_a_weight_that_changes_before_backward_is_noticed():
    x, w = random(40, 64, grad=True), random(64, 64)
    with rewrites_only():
        result = compiled(two_layers)(x, w)
        w.mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


SMALL = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1, "vocab_size": 512, "head_dim": 64}
SMALL |= {"num_attention_heads": 2, "num_key_value_heads": 1}


def reasons_in_training(model):
    """By module, once the gradients have been found near those in float32."""
    inputs, wide = models.inputs_for(model, 2, 36, training=True), copy.deepcopy(model).float()
    with rewrites_only(), kernels_by_definition(), recording() as record:
        compiled(model, fullgraph=True)(**inputs).loss.backward()
    wide(**inputs).loss.backward()
    got, wanted = (
        torch.cat([p.grad.flatten() for p in each.parameters() if p.requires_grad]) for each in (model, wide)
    )
    assert torch.dist(got.float(), wanted) < 0.15 * wanted.norm()
    return {layer.module: layer.reason for layer in record.fp8}


@pytest.mark.slow
def test_a_mixture_of_experts_keeps_its_routers_precision():
    sizes = {"num_experts": 16, "num_experts_per_tok": 16, "moe_intermediate_size": 64}  # all, so that none flips
    found = reasons_in_training(models.build("qwen3_moe", "cpu", **SMALL, **sizes))
    assert found.pop("model.layers.0.mlp.gate") == "it is a head or a router"
    in_fp8 = [module.rpartition(".")[2] for module, reason in found.items() if not reason]
    assert in_fp8 == ["q_proj", "k_proj", "v_proj", "o_proj", "experts"]


@pytest.mark.slow
def test_adapters_train_beside_frozen_layers_in_fp8():
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    found = reasons_in_training(peft.get_peft_model(models.build("llama", "cpu", **SMALL), config))
    assert sum(not reason for reason in found.values()) == 7 and all(found[each] for each in found if "lora" in each)
