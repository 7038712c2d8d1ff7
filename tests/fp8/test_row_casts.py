"""A cast to FP8 with a scale for each row runs as one kernel, with the norm in front of it."""

import pytest
import torch
import torch.nn.functional as F
from support.fp8 import E4M3, E5M2
from support.graphs import outline, programs_in, rewrites_only, rewritten
from support.judge import compile_fresh
from support.kernels import kernels_run, random

from torch_bufops.kernels.fp8.recipe import quantized
from torch_bufops.kernels.strips.template import StripTemplate
from torch_bufops.ops.strips import run_strips
from torch_bufops.runtime.template import Policy
from torch_bufops.runtime.views import View


def by_division(x, dtype=E4M3):
    """As torchao's inference spells it, with the scale in the type of the rows."""
    largest = torch.finfo(dtype).max
    scales = (x.abs().amax(-1, keepdim=True) / largest).float()
    return (x.float() / scales).clamp(-largest, largest).to(dtype), scales


def unclamped(x):
    scales = x.float().abs().amax(-1, keepdim=True) / 448
    return (x / scales).to(E4M3), scales


def rms_norm(x, gain, shift):
    factors = x.float().square().mean(-1, keepdim=True).add(1e-5).rsqrt()
    return *by_division(gain * (x * factors).to(x.dtype)), factors


def modulated(x, gain, shift):
    return by_division(F.layer_norm(x, gain.shape) * (1 + gain) + shift)


# With the axes of the kernel's inputs and of its outputs.
PROGRAMS = {
    "division": (lambda x, *_: by_division(x), "mn", "m mn"),
    "e5m2": (lambda x, *_: by_division(x, E5M2), "mn", "m mn"),
    "unclamped": (lambda x, *_: unclamped(x), "mn", "m mn"),
    "the option's": (lambda x, *_: quantized(x.flatten(0, 1)), "mn", "m mn"),
    "rms_norm": (rms_norm, "mn n", "m m mn"),
    "modulated": (modulated, "mn n n", "m mn"),
    "by sample": (lambda x, *_: by_division(F.layer_norm(x, x.shape[2:]) * x[:, :1]), "mn mmn", "m mn"),
    "after a gate": (lambda x, *_: by_division(F.silu(x) * x.flip(0)), "mn", "m mn"),
    "a norm that is also returned": (lambda x, *_: (*by_division(y := F.rms_norm(x, x.shape[2:])), y), "mn", "m mn"),
}


def arguments(rows=(2, 5), width=328, device="cpu"):
    return random(*rows, width, device=device), random(width, device=device), random(width, device=device)


def assert_as_in_eager(got, wanted):
    """Eager rounds a norm's steps to bfloat16, and that tips a few values to the next FP8 number."""
    assert [(each.dtype, each.stride()) for each in got] == [(each.dtype, each.stride()) for each in wanted]
    torch.testing.assert_close(got[1:], wanted[1:], rtol=2**-6, atol=1e-5, equal_nan=True)
    ours, theirs = got[0].float(), wanted[0].float()
    step = torch.finfo(got[0].dtype).eps
    torch.testing.assert_close(ours, theirs, rtol=step, atol=2**-8 * torch.finfo(got[0].dtype).max, equal_nan=True)
    assert (ours.nan_to_num() != theirs.nan_to_num()).float().mean() < 0.1


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_rewritten_graph_at_a_fixed_and_a_changing_length(name, monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    fn, inputs, outputs = PROGRAMS[name]
    with rewrites_only() as graphs:
        ours = compile_fresh(fn, "bufops")
        for args in (arguments((2, 5)), arguments((2, 7))):
            assert_as_in_eager(ours(*args), fn(*args))
    assert len(graphs) == 2
    for graph in graphs:
        (program,) = programs_in(graph)
        assert " ".join(port.axes for port in program.ports) == f"{inputs} {outputs}"


@pytest.mark.parametrize(
    ("name", "rows", "width"),
    [
        ("rms_norm", (3, 7), 520),
        ("modulated", (1, 1), 301),
        *(pytest.param(name, (2, 9), 4104, marks=pytest.mark.slow) for name in PROGRAMS),
    ],
)
def test_on_the_kernel(device, name, rows, width):
    fn, args = PROGRAMS[name][0], arguments(rows, width, device)
    with kernels_run(device) as names:
        got = compile_fresh(fn, "bufops")(*args)
    assert set(names) == {"bufops_row_cast"}
    assert_as_in_eager(got, fn(*args))


def test_zeros_outliers_infinity_and_nan_give_the_recipes_values(device):
    x = random(6, 600, device=device)[:, 1:401]
    x[0], x[1, 3], x[4, -1], x[5, 0] = 0, 1e30, torch.inf, torch.nan
    with kernels_run(device) as names:
        values, scales = compile_fresh(quantized, "bufops")(x)
    assert set(names) == {"bufops_row_cast"}
    wanted_values, wanted_scales = quantized(x[:4])
    assert torch.equal(scales[:4], wanted_scales)
    # A reciprocal may differ in its last bit.
    assert (values[:4].float() != wanted_values.float()).float().mean() < 0.01
    assert (values.float() * scales).sum(1).isnan().tolist() == [False] * 4 + [True] * 2


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, *_: by_division(x[..., :256].contiguous()),
        lambda x, *_: by_division(x[0][torch.tensor([1, 1, 0])]),
        lambda x, *_: (x / x.abs().amax()).to(E4M3),
        lambda x, *_: by_division(x.transpose(0, 1)),
    ],
    ids=["short rows", "gathered rows", "one scale", "rows that are not evenly spaced"],
)
def test_what_stays_with_inductor(fn):
    _, (graph,) = rewritten(fn, *arguments())
    assert not programs_in(graph) and "amax" in outline(graph).split()


def test_an_epilogue_keeps_the_activation():
    x, w = random(100, 64), random(512, 64)
    _, (graph,) = rewritten(lambda x, w: by_division(F.gelu(F.linear(x, w))), x, w)
    (call,) = graph.graph.find_nodes(op="call_function", target=run_strips)
    assert [each.meta["val"].dtype for each in call.args[0]] == [torch.bfloat16] and "erf" not in outline(graph)


@pytest.mark.slow
@pytest.mark.parametrize("width", [3072, 14336, 28672])
def test_every_strip_fits_and_agrees(device, width):
    _, (graph,) = rewritten(rms_norm, *arguments())
    (program,), sizes = programs_in(graph), {"m": 3, "n": width}
    dtypes = torch.bfloat16, torch.bfloat16, torch.float32, torch.float32, E4M3
    ports = enumerate(zip(program.ports, dtypes, strict=True))
    views = tuple(View.dense(source, dtype, [sizes[axis] for axis in port.axes]) for source, (port, dtype) in ports)
    template = StripTemplate(program, views, torch.device(device), Policy())
    fitting = [each for each in template.candidates() if template.plan(each).fits]
    assert fitting and all(map(template.agrees, fitting))
