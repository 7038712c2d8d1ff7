"""The report, and the warning for a model that our kernels cannot serve."""

import json
import re
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import models
from support.graphs import rewrites_only
from support.kernels import random
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torch_bufops
from torch_bufops.backend.passes.attention import contest
from torch_bufops.backend.report import unserved
from torch_bufops.ops import attention_fused

SIZES = {"hidden_size": 128, "intermediate_size": 256, "vocab_size": 256, "num_attention_heads": 2}


@pytest.fixture
def explain(monkeypatch):
    """With no kernel built, so attention gives zeros."""

    def run(model, *args, dynamic=None, options=None, **kwargs):
        settings = {"options": {"bufops.simulate": True, **(options or {})}, "dynamic": dynamic}
        with rewrites_only():
            return torch_bufops.explain_with(model, settings, *args, **kwargs)

    monkeypatch.setattr(contest.Contest, "tilings", lambda self, timed: ["a tiling"] * 2)
    monkeypatch.setattr(attention_fused, "attend", lambda variant, tensors: tensors.out.zero_())
    return run


def mlp(dtype=torch.bfloat16):
    return nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 32)).to(dtype)


@pytest.mark.slow
def test_a_language_models_training_step_fits_a_terminal(explain):
    model = models.build("llama", "cpu", num_hidden_layers=12, num_key_value_heads=1, **SIZES).train()
    report = explain(model, **models.inputs_for(model, 1, 16, training=True))
    lines = str(report).split("\n")
    assert len(report.sites) > 300 and len(lines) <= 60 and max(map(len, lines)) <= 120
    assert lines[0].startswith("100% of") and lines[1] == "Graph breaks: none"
    assert any(re.match(r"model.layers.\*.mlp.down_proj +forward +1[12] ", line) for line in lines)


def test_unlike_layers_beyond_the_screen_share_a_row(explain):
    layers = nn.ModuleDict({f"layer_{'x' * index}": nn.Linear(16, 16) for index in range(70)}).bfloat16()
    report = explain(nn.Sequential(*layers.values()), random(8, 16))
    assert len(str(report).split("\n")) < 12

    def named(x):
        for layer in layers.values():
            x = layer(x)
        return x

    lines = str(explain(named, random(8, 16))).split("\n")
    assert len(lines) == 60 and max(map(len, lines)) <= 120 and any("(others)" in line for line in lines)


def convolutions(x):
    weight = x.new_ones(8, 8, 3, 3) * x.mean()
    return F.conv_transpose2d(F.conv2d(x, weight, stride=2), weight, stride=3)


def grouped(x):
    offsets = torch.tensor([16, 48], dtype=torch.int32)
    return torch._grouped_mm(x.flatten(0, 2)[:48], x.new_ones(2, 16, 32).mT.contiguous().mT, offsets)


def integers(x):
    return torch._int_mm(x.flatten(0, 2).to(torch.int8), x.new_ones(16, 24, dtype=torch.int8))


def scaled(x):
    a, b, one = x.flatten(0, 2), x.new_ones(32, 16).T, x.new_ones((), dtype=torch.float32)
    return torch._scaled_mm(
        a.to(torch.float8_e4m3fn), b.to(torch.float8_e4m3fn), one, one, out_dtype=torch.float8_e4m3fn
    )


def inside_a_module(x):
    weights = x.new_ones(48, 16), None, None, None, False, 0.0, x.new_ones(16, 16), None
    return F.multi_head_attention_forward(x[0], x[0], x[0], 16, 1, *weights, need_weights=False)[0]


@pytest.mark.parametrize(
    ("fn", "reason", "flops"),
    [
        (integers, "integer matmul", 2 * 256 * 16 * 24),
        (scaled, "FP8 matmul", 2 * 256 * 16 * 32),
        (inside_a_module, "inside another function", 4 * 16 * 8 * 8 * 16),
    ],
)
def test_other_products_count_and_strict_covers_them(explain, fn, reason, flops):
    x = random(2, 8, 16, 16)
    report = explain(fn, x)
    assert sum(site.flops for site in report.sites if reason in site.reason and not site.fused) == flops
    assert report.share < 1 and reason in str(report)
    with pytest.raises(Exception, match=f"bufops.strict.*{reason}"):
        explain(fn, x, options={"bufops.strict": True})


@pytest.mark.parametrize("fn", [convolutions, grouped])
def test_flops_are_pytorchs_own_count(explain, fn):
    x = random(2, 8, 16, 16, grad=fn is convolutions)
    with FlopCounterMode(display=False) as counter:
        result = fn(x)
        result.sum().backward() if x.requires_grad else None
    assert sum(site.flops for site in explain(fn, x).sites) == (counter.get_total_flops() or 2 * 48 * 16 * 32)


def test_it_opens_with_graph_breaks_and_what_to_change(explain):
    model = mlp(torch.float32)

    def broken(x):
        x = model(x)
        print(end="")
        return x.bfloat16() @ x.bfloat16().T

    report = explain(broken, torch.ones(8, 32))
    line = broken.__code__.co_firstlineno
    head = str(report).split("\n\n")[0]
    assert head.startswith("7% of") and f"Graph breaks: 1\n  test_explain.py:{line + 2}: " in head
    assert f"test_explain.py:{line + 1}, 93% of FLOPs: Use model.to(torch.bfloat16)" in head
    assert json.loads(report.to_json())["share"] == report.share


def test_dynamic_shapes_list_each_site_once(explain):
    def attend(q, scale):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.FLASH_ATTENTION):
            return F.scaled_dot_product_attention(q, q, q, scale=scale)

    report = explain(attend, random(2, 2, 8, 16), 0.25, dynamic=True)
    assert len(report.sites) == 2 and "Drop sdpa_kernel" in str(report)


@pytest.mark.parametrize("how", ["wrapped", "in place", "forward", "a part"])
def test_a_model_that_is_compiled_already(explain, how):
    model = mlp()
    if how == "forward":
        model.forward = torch.compile(model.forward, backend="eager")
    elif how != "wrapped":
        (model if how == "in place" else model[0]).compile(backend="eager")
    before = dict(vars(model))
    report = explain(torch.compile(model, backend="eager") if how == "wrapped" else model, random(8, 32))
    assert report.was_compiled and "compiled already" in str(report) and report.share == 1 and len(report.sites) == 5
    assert before.items() <= vars(model).items()


@pytest.mark.parametrize(
    ("dtypes", "simulate", "fix"),
    [
        ([torch.float32] * 2, True, "torch.float32. Use model.to"),
        ([torch.bfloat16] * 2, False, "run on cpu. Move the model"),
        ([torch.bfloat16, torch.float32], True, None),
    ],
)
def test_one_warning_if_no_graph_can_use_our_kernels(explain, monkeypatch, dtypes, simulate, fix):
    monkeypatch.setattr(unserved, "_is_settled", False)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for dtype in dtypes:
            explain(mlp(dtype), random(8, 32, dtype=dtype), options={"bufops.simulate": simulate})
    ours = [str(each.message) for each in caught if "bufops" in str(each.message)]
    assert [fix in message for message in ours] == ([True] if fix else [])
