"""A norm's backward and the sums for its parameters' gradients run as one kernel."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import judge
from support.graphs import kernels_by_definition, outline, programs_in, rewrites_only, rewritten
from support.kernels import check_fused, random

from torch_bufops.kernels.strips.template import StripTemplate
from torch_bufops.ops.strips import run_strips
from torch_bufops.runtime import tuning
from torch_bufops.runtime.template import Policy
from torch_bufops.runtime.views import View

KERNELS = {"bufops_column_sums", "bufops_finish_column_sums"}


def post_norm(x, w, bias, gain, shift):
    return F.layer_norm(x + F.linear(x, w, bias), gain.shape, gain, shift)


def pre_norm(x, w, bias, gain, shift):
    for _ in range(2):
        x = x + F.linear(F.layer_norm(x, gain.shape, gain, shift), w, bias)
    return x


def masked(x, w, bias, gain, shift):
    return F.layer_norm(x + F.linear(x, w, bias) * (x.detach() > 0) * w.detach()[0, 0], gain.shape, gain, shift)


def rms_norm_and_bias(x, w, bias, gain, shift):
    return F.rms_norm(F.linear(x, w, bias), gain.shape, gain) + shift


def scaled_by_sample(x, w, bias, gain, shift):
    """The kernel cannot take this factor, so it leaves the last sum to Inductor."""
    return F.layer_norm((F.linear(x, w, bias) * x.detach()[:, :1, :1]).cumsum(1), gain.shape, gain, shift)


def column_norm(x, w, bias, gain, shift):
    """Its rows need the sums of its columns."""
    y = F.linear(x, w, bias).flatten(0, 1)
    return (y - y.mean(0)) * (y.square().mean(0) + 1).rsqrt() * gain + shift


def under_autocast(x, *parameters):
    with torch.autocast(x.device.type, torch.bfloat16, enabled=x.dtype != torch.float64):
        return post_norm(x, *parameters)


def arguments(width=72, length=37, device="cpu", dtype=torch.bfloat16):
    shapes = {(3, length, width): 1, (width, width): width**-0.5}
    leaves = [random(*shape, scale=scale, device=device, dtype=dtype, grad=True) for shape, scale in shapes.items()]
    return *leaves, *(random(width, device=device, dtype=dtype, grad=True) for _ in range(3))


def outputs_in(graph):
    return [" ".join(each.port.axes for each in program.outputs) for program in programs_in(graph)]


@pytest.mark.parametrize(
    ("fn", "width"), [(post_norm, 328), (masked, 131), pytest.param(column_norm, 72, marks=pytest.mark.slow)]
)
def test_gradients(device, fn, width):
    assert set(check_fused(fn, arguments(width, device=device))) >= KERNELS


@pytest.mark.slow
def test_changing_lengths(device):
    calls = [arguments(length=length, device=device) for length in (37, 50, 9)]
    assert set(check_fused(pre_norm, *calls)) >= KERNELS


@pytest.mark.parametrize("fn", [pre_norm, rms_norm_and_bias, scaled_by_sample, column_norm, under_autocast])
def test_the_rewritten_graph_at_a_fixed_and_a_changing_length(fn, monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    dtype = torch.float32 if fn is under_autocast else torch.bfloat16
    with rewrites_only() as graphs:
        judge.check("bufops", fn, *(arguments(length=length, dtype=dtype) for length in (37, 50)))
    assert len(graphs) == 4 and programs_in(graphs[1])
    assert programs_in(graphs[3]) or fn is column_norm  # whose backward divides by a size that changes


def test_a_norm_takes_the_next_bias_along():
    _, (_, backward) = rewritten(post_norm, *arguments())
    assert outputs_in(backward) == ["mn n n n"] and "sum" not in outline(backward).split()


def test_the_biases_of_attention_share_a_launch():
    def attend(x, w, *biases):
        heads = (F.linear(x, w * (1 + i), each).unflatten(-1, (2, 64)).transpose(1, 2) for i, each in enumerate(biases))
        return F.scaled_dot_product_attention(*heads)

    with kernels_by_definition():
        _, (_, backward) = rewritten(attend, *arguments(128, 80))
    assert outputs_in(backward) == ["n n n"]


def test_one_sum_stays_with_inductor():
    x, w, _, gain, _ = arguments()
    _, (_, backward) = rewritten(lambda x, w, gain: F.rms_norm(F.linear(x, w), gain.shape, gain), x, w, gain)
    assert not programs_in(backward) and "sum" in outline(backward).split()


@pytest.mark.parametrize("width", [40, 768, *(pytest.param(n, marks=pytest.mark.slow) for n in (1024, 1283, 4096))])
def test_every_strip_on_strided_tensors(device, width):
    _, (_, backward) = rewritten(post_norm, *arguments())
    (program,) = programs_in(backward)
    sizes = {"m": 21, "n": width}
    views = [
        View.dense(source, torch.bfloat16, [sizes[axis] for axis in port.axes], row_multiple=1 + 15 * (source == 1))
        for source, port in enumerate(program.ports)
    ]
    views[0] = View(0, torch.bfloat16, (21, width), (1, 23), misalignment=2)
    template = StripTemplate(program, tuple(views), torch.device(device), Policy())
    assert all(map(template.agrees, template.fallbacks()))


def test_strides_that_no_kernel_fits_run_through_aten():
    _, (_, backward) = rewritten(post_norm, *arguments())
    (program,) = programs_in(backward)
    shapes = {"mn": (9, 24), "m": (9,), "n": (24,)}
    call = [random(*shapes[port.axes]) for port in program.inputs], ["f32"] * 4, program.text, True
    with mock.patch.object(tuning, "choose", side_effect=tuning.TooLarge("it spills")):
        through_aten = run_strips(*call, False, 1)
    torch.testing.assert_close(through_aten, run_strips(*call, True, 1), rtol=1e-4, atol=1e-4)
