"""Models that torchao has quantized, and the casts that such models write."""

import copy
import re

import pytest
import torch
import torch.nn.functional as F
from support.fp8 import E4M3, E5M2, distance
from support.graphs import outline, rewrites_only
from support.kernels import kernels_run, random
from torch import nn
from torch._inductor.utils import run_and_get_code


def compiled(fn, **options):
    torch.compiler.reset()
    return torch.compile(fn, backend="bufops", fullgraph=True, options=options)


def cast(x, axis, dtype=E4M3, limit=None):
    """As torchao spells it. With no axis, the whole tensor has one factor."""
    largest = torch.finfo(dtype).max
    maxima = x.abs().max() if axis is None else x.abs().amax(axis, keepdim=True)
    return (x.float() * (largest / maxima.float())).clamp(-(limit or largest), limit or largest).to(dtype)


def both_from_one_cast(x):
    return (fp8 := cast(x, None, E5M2)), fp8.T.contiguous()


# With the casts of ours that they take, and the FP8 casts that are left to Inductor.
PROGRAMS = {
    "both layouts": (lambda x: (cast(x, 1), cast(x, 0).T.contiguous()), 1, 0),
    "transposed first": (lambda x: (cast(x.T, 1).contiguous(), cast(x.T, 0).T), 1, 0),
    "one factor": (both_from_one_cast, 1, 0),
    "two types": (lambda x: (cast(x, 1, E5M2), cast(x, 0).T.contiguous()), 1, 1),
    "factors along K": (lambda x: (cast(x, 1).T.contiguous(),), 0, 1),
    "a narrower clamp": (lambda x: (cast(x, 0, limit=240).T.contiguous(),), 0, 1),
    "odd rows": (lambda x: (cast(x[:40], 0).T.contiguous(),), 0, 1),
    "one needs the other": (
        lambda x: ((a := cast(x, 1)), cast(x + a.float().flip(0).cumsum(0), 0).T.contiguous()),
        1,
        1,
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_casts_give_eagers_bits(name):
    (program, ours, left), x = PROGRAMS[name], random(144, 160)
    with rewrites_only() as graphs:
        got = compiled(program, **{"bufops.simulate": True})(x)
    for one, other in zip(got, program(x), strict=True):
        assert one.stride() == other.stride() and torch.equal(one.float(), other.float())
    assert [outline(graphs[0]).count(each) for each in ("_cast_both_ways", "clamp_max")] == [ours, left]


class Mlp(nn.Module):
    def __init__(self, width=128, hidden=320):
        super().__init__()
        self.gate, self.up, self.down = (
            nn.Linear(*sizes, bias=False) for sizes in ((width, hidden), (width, hidden), (hidden, width))
        )

    def forward(self, x):
        return x + self.down(F.silu(self.gate(x)) * self.up(x))


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_training_is_as_close_to_float64_as_eager(device, recipe):
    """Any compiler rounds less often to bfloat16. That tips some FP8 roundings, and moves gradients by about 2%."""
    float8 = pytest.importorskip("torchao.float8")
    model, x, upstream = Mlp().to(device, torch.bfloat16), *random(2, 128, 128, device=device)

    def step(fn, model, dtype=torch.bfloat16):
        result = fn(leaf := x.to(dtype).requires_grad_())
        return [result, *torch.autograd.grad(result, [leaf, *model.parameters()], upstream.to(dtype))]

    wide = copy.deepcopy(model).double()
    float8.convert_to_float8_training(model, config=float8.Float8LinearConfig.from_recipe_name(recipe))
    emulated = copy.deepcopy(model)
    for layer in emulated.children():  # the CPU has no matmul for rowwise scales
        layer.linear_mm_config = type(layer.linear_mm_config)(
            *(each._replace(emulate=True) for each in layer.linear_mm_config)
        )
    with kernels_run(device) as names:
        got = step(compiled(model), model)
    for ours, eagers, exact in zip(got, step(emulated, emulated), step(wide, wide, torch.float64), strict=True):
        assert torch.dist(ours.double(), exact) <= 1.05 * torch.dist(eagers.double(), exact)
    assert any("silu_backward" in name for name in names) and "bufops_fp8_cast" in names


RECIPES = {
    "rowwise": lambda ao: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow()),
    "tensorwise": lambda ao: ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerTensor()),
    "FP8 weights": lambda ao: ao.Float8WeightOnlyConfig(),
    "int8 weights": lambda ao: ao.Int8WeightOnlyConfig(),
}


@pytest.mark.slow
@pytest.mark.parametrize(("recipe", "rows"), [("rowwise", 136), ("tensorwise", 136), *((name, 2) for name in RECIPES)])
def test_inference_forms_a_gate_and_decoding_reads_the_stored_weights(device, monkeypatch, recipe, rows):
    quantization = pytest.importorskip("torchao.quantization")
    monkeypatch.setattr(quantization.quant_api, "_check_hardware_support", lambda _: None)  # it knows no simulator
    model, x = Mlp(512, 576).to(device, torch.bfloat16), random(rows, 512, device=device)
    config = RECIPES[recipe](quantization)
    wanted, config.set_inductor_config = copy.deepcopy(model).double()(x.double()) - x, False
    quantization.quantize_(model, config)
    with torch.no_grad(), kernels_run(device) as names:
        got, (code,) = run_and_get_code(compiled(model), x)
    assert distance(got.double() - x, wanted) < 0.08
    assert names.count("bufops_row_cast") == 2 * (recipe == "rowwise")
    names = [name for name in names if name != "bufops_row_cast"]
    assert len(names) == 2 and "silu" in names[0] and "add" in names[1]
    assert ("max" in names[0]) == (recipe == "tensorwise")
    assert rows > 64 or all(name.endswith("_few_rows") for name in names)
    assert not re.search(r"= empty_strided\w*\(\((576, 512|512, 576)\)", code), "a weight is expanded"
