"""A number is a launch argument: a new value compiles and tunes nothing."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from op_cases import CASES, loss_by_hand
from support import judge
from support.kernels import kernels_run, random

from torch_bufops.runtime import launch, tuning


def capped(scores, softcap):
    return (scores / softcap).tanh() * softcap if softcap else scores


def capped_loss(x, weight, target, bias, *, softcap, label_smoothing):
    logits = F.linear(x, weight, bias).to(torch.promote_types(x.dtype, torch.float32))
    return F.cross_entropy(capped(logits, softcap).flatten(0, 1), target.flatten(), label_smoothing=label_smoothing)


def capped_attention(q, k, v, mask=0, *, scale, softcap=None):
    k = k.flatten().view_as(k)  # so that its gradient is contiguous, as the operator's is
    return (capped(q @ k.mT * scale, softcap) + mask).softmax(-1) @ v


def heads(device, masked):
    qkv = [random(1, 2, 70, 64, device=device, scale=0.5, grad=True) for _ in "qkv"]
    return qkv + [random(70, 70, device=device)] * masked


def of_case(name, by_hand=None):
    return CASES[name].op, by_hand or CASES[name].by_hand, partial(CASES[name].arguments, grad=True)


def of_attention(masked):
    return torch.ops.bufops.attention, capped_attention, partial(heads, masked=masked)


CALLS = {
    "gemm": (*of_case("gemm"), {"alpha": (0.31, -0.7, 0.5)}),
    "gemm_softmax": (*of_case("gemm_softmax"), {"scale": (0.31, 0.1, -0.2)}),
    "smoothed loss": (*of_case("loss of many tokens", loss_by_hand), {"label_smoothing": (0.1, 0.3, 0.5)}),
    "capped loss": (
        *of_case("loss of many tokens", capped_loss),
        {"softcap": (5.0, 7.5, 30.0), "label_smoothing": (0.1, 0.3, 0.5)},
    ),
    "attention": (*of_attention(False), {"scale": (0.11, 0.3, 1.0)}),
    "capped attention": (*of_attention(False), {"scale": (0.11, 0.3, 0.5), "softcap": (2.0, 3.0, 50.0)}),
    "attention with a bias": (*of_attention(True), {"scale": (0.11, 0.3, 1.5)}),
}
QUICK = ("gemm", "gemm_softmax", "capped loss", "capped attention")


@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in CALLS])
def test_a_new_value_takes_no_new_kernel(device, name):
    op, by_hand, make_arguments, numbers = CALLS[name]
    args, kernels, tuning_keys = make_arguments(device), [], []
    for values in zip(*numbers.values(), strict=True):
        options = dict(zip(numbers, values, strict=True))
        with (
            kernels_run(device) as names,
            mock.patch.object(launch, "compile_kernel", wraps=launch.compile_kernel) as compiled,
            mock.patch.object(tuning, "choose", wraps=tuning.choose) as chosen,
        ):
            got = judge.execute(partial(op, **options), args)
        judge.verdict(str(options), got, partial(by_hand, **options), args)
        assert names
        kernels.append(compiled.call_count)
        tuning_keys.append({repr(call.args[0].key) for call in chosen.call_args_list})
    assert kernels[1:] == [0, 0]
    assert tuning_keys[1] and tuning_keys[1] == tuning_keys[2]
