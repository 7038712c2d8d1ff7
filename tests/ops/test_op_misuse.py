"""The operators given what they cannot take, and with their tensors overwritten before backward."""

import contextlib
import re
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from op_cases import CASES, OPERATORS, bufops
from support import judge
from support.kernels import kernels_run

NUMBERS = {
    "gemm": ["alpha"],
    "gemm_softmax": ["scale"],
    "linear_cross_entropy": ["softcap", "label_smoothing"],
    "attention": ["scale", "softcap"],
}
LAYOUTS = {
    "sparse": (torch.Tensor.to_sparse, "is not dense: its layout is Sparse; call to_dense"),
    "nested": (lambda each: torch.nested.nested_tensor(list(each)), "is a nested tensor"),
    "jagged": (lambda each: torch.nested.nested_tensor([each, each[:1]], layout=torch.jagged), "is a nested tensor"),
}


@pytest.mark.parametrize("value", [1e39, -1e39, torch.inf, torch.nan])
@pytest.mark.parametrize(("name", "number"), [(name, each) for name, numbers in NUMBERS.items() for each in numbers])
def test_a_number_beyond_float32_is_named(name, number, value):
    with pytest.raises(RuntimeError, match=re.escape(f"bufops.{name}: {number} is {value:g}; use")):
        CASES[name].op(*CASES[name].arguments(), **{number: value})


@pytest.mark.parametrize("name", ["linear_cross_entropy", "attention"])
def test_a_cap_that_float32_rounds_to_zero_is_named(name):
    with pytest.raises(RuntimeError, match="softcap is 1e-46; use"):
        CASES[name].op(*CASES[name].arguments(), softcap=1e-46)


def test_float64_takes_a_larger_factor():
    a = torch.eye(2, dtype=torch.float64)
    assert torch.equal(bufops.gemm(a, a, alpha=1e39), a * 1e39)


def test_a_layer_without_classes_is_named():
    x, weight, target, _ = CASES["linear_cross_entropy"].arguments()
    with pytest.raises(RuntimeError, match=r"linear_weight \[0, 32\].*at least one class"):
        bufops.linear_cross_entropy(x, weight[:0], target)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.inference_mode, partial(torch.autocast, "cpu")])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", [*OPERATORS, "attention with padding"])
def test_a_tensor_that_is_not_dense_is_named(name, layout, mode):
    (convert, message), case = LAYOUTS[layout], CASES[name]
    names = [each.name for each in case.op.func.default._schema.arguments]
    with mode():
        args = case.arguments()
        for index, each in enumerate(args):
            with pytest.raises(RuntimeError, match=f": {names[index]} {message}"):
                case.op(*args[:index], convert(each), *args[index + 1 :])


def gradients_after_a_write(function, args, written):
    """Overwrites an argument, or the result, between forward and backward. Returns None for autograd's error."""
    leaves, _ = judge.replicate(args)
    tensors = [each.clone() for each in leaves]
    result = function(*tensors)
    if written == len(tensors):
        result.mul_(2)
    elif written is not None:
        tensors[written].detach().copy_(tensors[written].detach().flip(-1))
    upstream = torch.linspace(0.5, 2, result.numel()).view(result.shape).to(result)
    try:
        return torch.autograd.grad(result, [each for each in leaves if each.requires_grad], upstream)
    except RuntimeError as error:
        assert "modified by an inplace operation" in str(error)
        return None


def pytorchs_attention(q, k, v, mask=None, **options):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True, **options)


@pytest.mark.parametrize("wanted", [(0,), (1,), (0, 1, 2, 3)], ids=str)
@pytest.mark.parametrize("name", [*OPERATORS, "loss for each token", "loss of many tokens", "attention with padding"])
def test_a_write_before_backward_gives_eagers_gradients_or_its_error(device, name, wanted):
    case = CASES[name]
    eager = partial(pytorchs_attention, **case.op.keywords) if "attention" in name else case.by_hand
    args = case.arguments(device)
    args = [each.requires_grad_(index in wanted and each.is_floating_point()) for index, each in enumerate(args)]
    with kernels_run(device) as names:
        untouched = gradients_after_a_write(case.op, args, None)
    assert any(each.startswith(case.kernel) for each in names)
    for written in range(len(args) + 1):
        got = gradients_after_a_write(case.op, args, written)
        if got is None:
            on_cpu = [each.detach().cpu().requires_grad_(each.requires_grad) for each in args]
            assert gradients_after_a_write(eager, on_cpu, written) is None, f"eager lets tensor {written} be written"
        else:
            factor = 2 if written == len(args) else 1
            assert all(torch.equal(ours, right * factor) for ours, right in zip(got, untouched, strict=True))
