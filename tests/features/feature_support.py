"""Judge a whole way of using a model, not one call of it."""

import copy

import torch
from support import judge
from support.kernels import kernels_run


def compiled(function):
    return judge.compile_fresh(function, "bufops")


def gradients(model):
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def judge_use(model, use):
    """`use(model, prepare)` returns tensors by name, and calls what `prepare` makes of the model or of a part of it.

    It runs with the backend, in eager and in float64, each on a copy. Returns every launch of ours.
    """
    ours, eager, exact = (copy.deepcopy(model) for _ in range(3))
    device = next(model.parameters()).device
    if device.type == "cuda":
        use(copy.deepcopy(model), compiled)  # tuning launches kernels too
    with kernels_run(device) as names:
        got = use(ours, compiled)
    eager, exact = (use(each, lambda function: function) for each in (eager, exact.double()))
    assert got.keys() == eager.keys()
    for name in got:
        judge.compare(name, got[name], eager[name], exact[name], torch.bfloat16)
    assert names, "no kernel of ours ran"
    return names
