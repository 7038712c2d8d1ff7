"""The public operators under `torch.func` and `FlopCounterMode`."""

import itertools

import pytest
import torch
from op_cases import CASES, OPERATORS, bufops
from support import judge
from support.kernels import kernels_run, random
from torch.autograd import forward_ad
from torch.func import grad, jacrev, vmap
from torch.utils.flop_counter import FlopCounterMode

SAMPLES = 3
slow = pytest.mark.slow
WITH_KERNELS = [pytest.param(name, marks=[slow] * (name not in OPERATORS)) for name in CASES]


def batched_arguments(case, varying, **settings):
    return case.arguments(batches=[(SAMPLES,) * each for each in varying], **settings)


def looped(function, varying):
    def run(*args):
        samples = (
            [each[i] if varies else each for each, varies in zip(args, varying, strict=True)] for i in range(SAMPLES)
        )
        results = [function(*sample) for sample in samples]
        return (
            torch.stack(results) if torch.is_tensor(results[0]) else tuple(map(torch.stack, zip(*results, strict=True)))
        )

    return run


def mapped(function, varying):
    return vmap(function, tuple(0 if each else None for each in varying))


def gradients_of(function, args):
    def scalar(*tensors):
        result = function(*tensors)
        return (result * (torch.arange(result.numel(), device=result.device).view(result.shape) % 5 - 1.5)).sum()

    return grad(scalar, tuple(index for index, each in enumerate(args) if each.is_floating_point()))


def contiguous(function):
    return lambda *args: tuple(each.clone(memory_format=torch.contiguous_format) for each in function(*args))


@pytest.mark.filterwarnings("error:There is a performance drop.*bufops")
@pytest.mark.parametrize("name", CASES)
def test_vmap_over_any_arguments_through_aten(name):
    case = CASES[name]
    for varying in filter(any, itertools.product((False, True), repeat=len(case.shapes))):
        args = batched_arguments(case, varying, dtype=torch.float64)
        last = [each.movedim(0, -1) if varies else each for each, varies in zip(args, varying, strict=True)]
        got = vmap(case.op, tuple(-1 if each else None for each in varying))(*last)
        torch.testing.assert_close(got, looped(case.by_hand, varying)(*args))
        ours, theirs = gradients_of(case.op, args), gradients_of(case.by_hand, args)
        torch.testing.assert_close(mapped(ours, varying)(*args), looped(theirs, varying)(*args))


@pytest.mark.parametrize("name", OPERATORS)
def test_nested_vmap_and_autograd_around_it(name):
    case = CASES[name]
    outer, inner = ([index == which for index in range(len(case.shapes))] for which in (0, 1))
    args = batched_arguments(
        case, [any(pair) for pair in zip(outer, inner, strict=True)], dtype=torch.float64, grad=True
    )
    got = judge.execute(mapped(mapped(case.op, inner), outer), args)
    torch.testing.assert_close(got.results, judge.execute(looped(looped(case.by_hand, inner), outer), args).results)


@pytest.mark.parametrize("name", WITH_KERNELS)
def test_vmap_launches_once(device, name):
    case = CASES[name]
    varying = [index in (0, 2) and not (index == 2 and name.startswith("gemm")) for index in range(len(case.shapes))]
    args = batched_arguments(case, varying, device=device)
    mapped(case.op, varying)(*args)  # tuning launches kernels too
    with kernels_run(device) as names:
        got = mapped(case.op, varying)(*args)
    judge.verdict(name, got.contiguous(), looped(case.by_hand, varying), args)
    assert len([each for each in names if each.startswith(case.kernel) and "summarize" not in each]) == 1


@pytest.mark.parametrize("name", WITH_KERNELS)
def test_gradients_of_each_sample(device, name):
    case = CASES[name]
    varying = [index == 0 or callable(shape[0]) for index, shape in enumerate(case.shapes)]
    args = batched_arguments(case, varying, device=device)
    with kernels_run(device) as names:
        got = contiguous(mapped(gradients_of(case.op, args), varying))(*args)
    judge.verdict(name, got, looped(gradients_of(case.by_hand, args), varying), args)
    assert {"bufops_gemm", "bufops_cross_entropy_mm", "bufops_attention_backward"} & set(names)


@slow
@pytest.mark.parametrize("name", OPERATORS)
def test_vmap_of_grad_under_the_backend(device, name):
    case = CASES[name]
    varying = [index == 0 for index in range(len(case.shapes))]
    args = batched_arguments(case, varying, device=device)
    with kernels_run(device) as names:
        got = judge.compile_fresh(contiguous(mapped(gradients_of(case.op, args), varying)), "bufops")(*args)
    judge.verdict(name, got, looped(gradients_of(case.by_hand, args), varying), args)
    assert names


def test_vmap_checks_one_sample():
    with pytest.raises(RuntimeError, match=r"wrong number of dimensions: a has shape \[32\]"):
        vmap(bufops.gemm, (0, None))(random(3, 32), random(32, 48))
    with pytest.raises(RuntimeError, match=r"bias of shape \[3, 20, 48\] must broadcast"):
        vmap(bufops.gemm, (0, None, None))(random(3, 20, 32), random(32, 48), random(3, 20, 48))


def test_a_sample_with_no_label_has_a_nan_loss_and_no_gradient():
    case, varying = CASES["linear_cross_entropy"], (True, False, True, False)
    args = batched_arguments(case, varying, dtype=torch.float64)
    args[2][1] = -100
    assert mapped(case.op, varying)(*args).isnan().tolist() == [False, True, False]
    assert mapped(grad(case.op, 1), varying)(*args).abs().sum((1, 2)).bool().tolist() == [True, False, True]


@pytest.mark.parametrize("name", ["gemm", "gemm_softmax"])
def test_second_derivatives(name):
    case = CASES[name]
    a, b, bias, *rest = case.arguments(dtype=torch.float64)
    ours, theirs = (
        jacrev(grad(lambda bias, op=op: op(a, b, bias, *rest).square().sum()))(bias) for op in (case.op, case.by_hand)
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", ["linear_cross_entropy", "loss for each token", "attention"])
def test_a_missing_second_derivative_is_not_taken_for_zero(device, name):
    first, *rest = CASES[name].arguments(device, grad=True)
    with pytest.raises(RuntimeError, match="its gradients cannot be differentiated"):
        loss = CASES[name].op(first, *rest).sum()
        (slope,) = torch.autograd.grad(loss, first, create_graph=True)
        (loss + slope.square().sum()).backward()


@pytest.mark.parametrize("name", OPERATORS)
def test_a_tangent_is_not_dropped(device, name):
    first, *rest = CASES[name].arguments(device)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivatives"):
        CASES[name].op(forward_ad.make_dual(first, torch.ones_like(first)), *rest)


def flops(function, args):
    with FlopCounterMode(display=False) as counter:
        result = function(*args)
        if result.requires_grad:
            result.sum().backward()
    return counter.get_total_flops()


@pytest.mark.parametrize("wanted", [(), (0,), (1,), (0, 1)], ids=str)
@pytest.mark.parametrize(
    "name", ["gemm", "gemm of batches", "gemm_softmax", "linear_cross_entropy", "loss of many tokens"]
)
def test_flops_are_those_of_plain_code(name, wanted):
    case = CASES[name]
    args = [each.requires_grad_(index in wanted) for index, each in enumerate(case.arguments())]
    assert flops(case.op, args) == flops(case.by_hand, args) > 0


def test_flops_count_logits_that_are_computed_again():
    case = CASES["loss for each token"]
    args = case.arguments(grad=True)
    assert 3 * flops(case.op, args) == 4 * flops(case.by_hand, args)
