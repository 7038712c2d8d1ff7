"""The numerics rule for a whole model: its logits, its loss and every gradient."""

import copy

import torch

from . import judge
from .kernels import kernels_run


def step(model, inputs, forward):
    model.zero_grad()
    dtype = next(model.parameters()).dtype
    inputs = {name: each.to(dtype) if each.is_floating_point() else each for name, each in inputs.items()}
    with torch.set_grad_enabled(model.training):
        output = forward(**inputs)
    if not model.training:
        return {"logits": output["logits"]}
    output["loss"].backward()
    gradients = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {"logits": output["logits"], "loss": output["loss"], **gradients}


def judge_model(model, inputs, fullgraph=True):
    """Returns the names of our kernels that ran."""
    torch.compiler.reset()
    compiled = torch.compile(model, backend="bufops", fullgraph=fullgraph)
    step(model, inputs, compiled)
    with kernels_run(next(model.parameters()).device) as names:
        got = step(model, inputs, compiled)
    wide = copy.deepcopy(model).double()
    eager, exact = step(model, inputs, model), step(wide, inputs, wide)
    assert got.keys() == eager.keys()
    for name in got:
        judge.compare(name, got[name], eager[name], exact[name], torch.bfloat16)
    return names
