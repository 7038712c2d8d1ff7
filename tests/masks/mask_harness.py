"""A Dynamo backend that applies only the mask rewrite, and a comparison with eager."""

from types import SimpleNamespace

import torch
from torch._dynamo.backends.debugging import aot_eager

from torch_bufops.backend.dynamo import Editor
from torch_bufops.backend.masks import recover_masks

sdpa = torch.nn.functional.scaled_dot_product_attention


class Rewriting:
    def __init__(self, then=None):
        self.then = then
        self.graphs = []
        self.decisions = []
        self.calls = []

    def __call__(self, module, inputs):
        self.decisions += recover_masks(module)
        module.graph.lint()
        self.graphs.append(module)
        self.calls += [
            SimpleNamespace(**each.arguments) for each in Editor(module).find("scaled_dot_product_attention")
        ]
        return self.then(module, inputs) if self.then else module.forward

    def compile(self, function, **options):
        torch._dynamo.reset()
        return torch.compile(function, backend=self, **{"dynamic": False, "fullgraph": True, **options})

    @property
    def decision(self):
        (only,) = self.decisions
        return only


def qkv(queries=6, keys=None, *, heads=4, key_heads=None, size=8, grad=True, **options):
    """Laid out as a model's projections are: [batch, length, heads, size] in memory."""
    torch.manual_seed(0)
    shapes = [(queries, heads), *[(keys or queries, key_heads or heads)] * 2]
    return [torch.randn(2, *shape, size, **options).transpose(1, 2).requires_grad_(grad) for shape in shapes]


def positions(q, k):
    return torch.arange(q.shape[-2], device=q.device)[:, None], torch.arange(k.shape[-2], device=k.device)


def result_and_gradients(function, args):
    args = [a.detach().clone().requires_grad_(a.requires_grad) if torch.is_tensor(a) else a for a in args]
    torch.manual_seed(1)
    result = function(*args)
    if not result.requires_grad:
        return [result]
    weights = torch.linspace(-1, 1, result.numel(), device=result.device).view(result.shape).to(result.dtype)
    leaves = [a for a in args if torch.is_tensor(a) and a.requires_grad]
    return [result, *torch.autograd.grad(result, leaves, weights, materialize_grads=True)]


def assert_same(compiled, function, args, tolerance=2e-5):
    got, expected = result_and_gradients(compiled, args), result_and_gradients(function, args)
    torch.testing.assert_close(got, expected, atol=tolerance, rtol=tolerance, equal_nan=True)
    assert got[0].stride() == expected[0].stride()


def rewritten(function, *args, aot=False, tolerance=2e-5, **options):
    """Check the result, its strides and the gradients against eager; return the backend."""
    backend = Rewriting(aot_eager if aot else None)
    assert_same(backend.compile(function, **options), function, args, tolerance)
    return backend
