"""Models that nothing was tuned on, against Inductor, with default settings: none may be slower or peak higher."""

import gpu_lock
import pytest
import torch
from architectures import ARCHITECTURES, example
from compiling import peak_mb


def step_of(forward, model, inputs):
    """Returns the loss and the gradients' norm, or in inference the first output."""

    def step():
        with torch.set_grad_enabled(model.training):
            output = forward(**inputs)[0]
        if not model.training:
            return (output,)
        trained = [each for each in model.parameters() if each.requires_grad]
        return output.detach(), torch.autograd.grad(output, trained, materialize_grads=True)

    return step


def summary_of(output, gradients=()):
    return [output.float(), *([torch.nn.utils.get_total_norm(gradients).float()] if gradients else [])]


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("size", ["small", "large"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(contest, name, size, mode):
    model, inputs = example(name, ARCHITECTURES[name].batches[size == "large"], mode == "train", "cuda")
    with torch.no_grad():  # a first call installs hooks, which would break only the first contender's graph
        model(**inputs)
    steps = {each: step_of(torch.compile(model, backend=each), model, inputs) for each in ("bufops", "inductor")}
    for got, wanted in zip(*(summary_of(*each()) for each in steps.values()), strict=True):
        assert torch.dist(got, wanted) <= (0.2 if model.training else 0.05) * wanted.norm()  # their dropout differs
    with gpu_lock.alone():
        memory = {backend: round(peak_mb(step)) for backend, step in steps.items()}
        contest.measure(steps, 1.0, details={"peak_mb": memory})
        torch.cuda.empty_cache()
    assert memory["bufops"] <= memory["inductor"]
