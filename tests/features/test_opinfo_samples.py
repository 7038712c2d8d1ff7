"""PyTorch's own samples for the operators that we rewrite, through the backend."""

import pytest
import torch
import torch.nn.functional as F
from support import judge
from support.kernels import kernels_run, random
from torch.utils._pytree import tree_flatten, tree_unflatten

MATMULS = ["mm", "addmm", "bmm", "baddbmm", "matmul", "__rmatmul__", "einsum", "tensordot", "linalg.multi_dot"]
WITH_OWN_MATMUL = [*MATMULS, "nn.functional.linear", "nn.functional.scaled_dot_product_attention"]
AFTER_A_MATMUL = [
    *("softmax", "log_softmax", "logsumexp"),
    *(f"nn.functional.{name}" for name in ("softmin", "cross_entropy", "nll_loss")),
]


def samples_of(name, device, grad):
    """Of every variant, as pairs of a function and its tensors. All devices get the same numbers.

    Some have so few elements that eager's own error is by chance far below its usual size, in about one draw of 80.
    """
    from torch.testing._internal.common_methods_invocations import op_db  # takes seconds

    infos = [info for info in op_db if info.name == name]
    samples = [(info, each) for info in infos for each in info.sample_inputs("cpu", torch.bfloat16, grad)]
    calls = [as_call(info, sample) for info, sample in samples if not sample.kwargs.get("dropout_p")]
    return [(function, [moved(each, device) for each in tensors]) for function, tensors in calls]


def moved(tensor, device):
    memory = tensor.detach().new_empty(0).set_(tensor.untyped_storage()).to(device)
    return memory.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).requires_grad_(
        tensor.requires_grad
    )


def as_call(info, sample):
    op = F.scaled_dot_product_attention if info.name.endswith("attention") else info.op  # less its reseeding
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [each for each in leaves if torch.is_tensor(each)]
    if info.name in AFTER_A_MATMUL:
        x = sample.input
        width = x.shape[-1] if x.dim() else 1
        tensors.append(random(width, width, device=x.device, scale=0.2, grad=x.requires_grad))
    others = [None if torch.is_tensor(each) else (each,) for each in leaves]

    def function(*given):
        remaining = iter(given)
        x, args, kwargs = tree_unflatten([each[0] if each else next(remaining) for each in others], structure)
        for weight in remaining:
            x = F.linear(x, weight) if x.dim() else x * weight[0, 0]
            x = x.log_softmax(min(1, x.dim() - 1)) if info.name.endswith("nll_loss") else x
        return op(x, *args, **kwargs)

    return function, tensors


def with_a_batch_axis(attention):
    """Without one, eager leaves its fused kernel for one that works in fp32, which no fused kernel comes near."""
    return lambda q, k, v, *mask: attention(q[None], k[None], v[None], *mask)[0]


def judge_sample(name, function, tensors):
    unbatched = name.endswith("attention") and tensors[1].dim() == 3
    forms = judge.compile_fresh(function, "bufops"), function, with_a_batch_axis(function) if unbatched else function
    got, eager, yardstick = (judge.execute(each, tensors).results for each in forms)
    exact = judge.execute(function, tensors, float64=True).results
    for label in eager:
        if got[label].numel() and got[label].stride() != eager[label].stride():
            stock = judge.execute(judge.compile_fresh(function, "inductor"), tensors).results
            assert got[label].stride() == stock[label].stride(), f"{label}: strides of neither eager nor Inductor"
        dense = (each[label].clone(memory_format=torch.contiguous_format) for each in (got, yardstick, exact))
        judge.compare(label, *dense, torch.bfloat16)


def judge_samples(name, device, samples):
    failures = []
    with kernels_run(device) as names:
        for index, (function, tensors) in enumerate(samples):
            try:
                judge_sample(name, function, tensors)
            except Exception as error:
                failures.append(f"sample {index}: {type(error).__name__}: {error}")
    assert not failures, "\n".join(failures)
    assert names, "no kernel of ours ran"


@pytest.mark.slow
@pytest.mark.parametrize("name", WITH_OWN_MATMUL + AFTER_A_MATMUL)
def test_every_sample_with_gradients(device, name):
    judge_samples(name, device, samples_of(name, device, grad=True))


@pytest.mark.parametrize(
    ("name", "index"),
    [("matmul", 6), ("softmax", 2), ("nn.functional.scaled_dot_product_attention", 5)],
)
def test_one_sample_forward(device, name, index):
    judge_samples(name, device, [samples_of(name, device, grad=False)[index]])
