"""Under autocast, many weights are cast in one launch, where that does not raise the peak of memory."""

import pytest
import torch
import torch.nn.functional as F
from support import judge
from support.graphs import outline, rewrites_only
from support.kernels import check_fused, random
from support.memory import peak_bytes
from torch.profiler import ProfilerActivity, profile


def layers(x, *parameters):
    for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
        x = F.linear(x, weight, bias).tanh()
    return x


def arguments(count, rows=200, width=40, grad=True, device="cpu"):
    settings = {"dtype": torch.float32, "grad": grad, "device": device, "scale": width**-0.5}
    shapes = [(width, width), (width,)] * count
    return random(rows, width, device=device), *(random(*shape, **settings) for shape in shapes)


def launches_in_forward(fn, args):
    """The numbers of weights and of biases that each shared launch casts."""
    with pytest.MonkeyPatch.context() as patch, rewrites_only() as graphs:
        patch.setenv("BUFOPS_SIMULATE", "1")
        judge.check("bufops", fn, args, autocast=torch.bfloat16)
    names = [name for name in outline(graphs[0]).split() if name in ("_foreach_mul", "_fused_gemm")]
    assert "_foreach_mul _foreach_mul" not in " ".join(names), "a launch came before its results were needed"
    calls = graphs[0].graph.find_nodes(op="call_function", target=torch.ops.aten._foreach_mul.Scalar)
    ranks = [[result.dim() for result in each.meta["val"]] for each in sorted(calls)]
    return [(each.count(2), each.count(1)) for each in ranks]


def test_training_casts_all_weights_ahead():
    assert launches_in_forward(layers, arguments(18)) == [(16, 16), (2, 2)]


def test_inference_holds_no_more_weights_at_its_peak():
    launches = launches_in_forward(layers, arguments(5, rows=100, width=128, grad=False))
    assert len(launches) >= 4 and all(weights == 1 and biases for weights, biases in launches)


def test_weights_on_the_left_are_not_cast_ahead_either():
    def from_the_left(x, *parameters):
        for weight, bias in zip(parameters[::2], parameters[1::2], strict=True):
            x = torch.addmm(bias, weight, x).tanh()
        return x

    launches = launches_in_forward(from_the_left, arguments(5, rows=128, width=128, grad=False))
    assert len(launches) >= 3 and all(weights == 1 for weights, _ in launches[1:])


def test_a_weight_that_the_graph_writes_is_left_alone():
    def decays(x, *parameters):
        parameters[1].mul_(0.5)
        return layers(x, *parameters)

    assert launches_in_forward(decays, arguments(1, grad=False)) == []


def test_a_weight_with_other_strides_is_left_alone():
    x, first, *others = arguments(3)
    assert launches_in_forward(layers, (x, first.detach().t().requires_grad_(), *others)) == [(2, 3)]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_on_the_kernels(device, dynamic):
    assert check_fused(layers, arguments(3, device=device), autocast=torch.bfloat16, dynamic=dynamic)


@pytest.mark.gpu
@pytest.mark.parametrize("trains", [False, True])
def test_it_saves_launches_and_takes_no_memory(trains):
    args = arguments(6, rows=1024, width=512, grad=trains, device="cuda")

    def cost_of(skipped):
        options = {"bufops.force": True, "bufops.skip": skipped}
        compiled = torch.compile(layers, backend="bufops", dynamic=False, options=options)
        step = torch.autocast("cuda", torch.bfloat16)(compiled)
        step(*args)
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            peak = peak_bytes(lambda: step(*args), "cuda")
            torch.cuda.synchronize()
        return sum(each.name.startswith("triton_") for each in trace.events() if each.device_time), peak

    (launches, peak), (launches_without, peak_without) = cost_of([]), cost_of(["cast_weights_together"])
    assert launches <= launches_without - 5
    assert peak <= peak_without + sum(each.nbytes for each in args[2::2])
