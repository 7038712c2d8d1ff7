"""Inputs for the field cases, and the judge that also says which of our kernels must have run."""

import contextlib
from dataclasses import dataclass

import pytest
import torch
import torch.nn.functional as F
from support import judge
from support.kernels import kernels_run

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
ATTENTION, ATTENTION_BACKWARD = "bufops_attention", "bufops_attention_backward"
LOSS, MATMUL = "bufops_cross_entropy_logits", "mm"

gpu_only = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)


@dataclass
class Field:
    device: str
    forced: bool

    @contextlib.contextmanager
    def running(self, *kernels):
        """Forced, each of `kernels` must be part of the name of one that runs inside. By default a library may win."""
        with kernels_run(self.device) as names:
            yield names
        missing = [wanted for wanted in kernels if not any(wanted in name for name in names)]
        assert not (self.forced and missing), f"{missing} did not run, only {sorted(set(names))}"

    def check(self, kernel, fn, *calls, **options):
        with self.running(kernel):
            judge.check("bufops", fn, *calls, **options)

    def check_within(self, kernel, caller, fn, args):
        """Judge `caller(fn, *args)`, of which only `fn` is compiled."""
        compiled = judge.compile_fresh(fn, "bufops")
        with self.running(kernel):
            got = judge.execute(lambda *args: caller(compiled, *args), args)
        judge.verdict(caller.__name__, got, lambda *args: caller(fn, *args), args)


class Inputs:
    """Seeded tensors, with sizes that suit the device."""

    def __init__(self, device, dtype=BF16):
        self.device, self.dtype = torch.device(device), dtype
        self.generator = torch.Generator().manual_seed(2024)

    def pick(self, gpu, cpu):
        return gpu if self.device.type == "cuda" else cpu

    def normal(self, *shape, scale=1.0, grad=False):
        values = torch.randn(shape, generator=self.generator) * scale
        return values.to(self.device, self.dtype).requires_grad_(grad)

    def integers(self, low, high, *shape):
        return torch.randint(low, high, shape, generator=self.generator).to(self.device)

    def matmul(self, *mnk, grad=False):
        """x (M, K), w (K, N) and bias (N,), such that x @ w has unit variance."""
        m, n, k = mnk or self.pick((1024, 1536, 768), (24, 40, 32))
        w = self.normal(k, n, scale=max(k, 1) ** -0.5, grad=grad)
        return self.normal(m, k, grad=grad), w, self.normal(n, grad=grad)

    def attention(self, *shape, grad=False):
        shape = shape or self.pick((2, 4, 512, 64), (2, 3, 24, 16))
        return tuple(self.normal(*shape, grad=grad) for _ in range(3))

    def classifier(self, *sizes):
        """Trainable hidden states (T, H) and weight (V, H), and labels (T,)."""
        tokens, vocab, hidden = sizes or self.pick((1024, 2048, 512), (48, 64, 32))
        weight = self.normal(vocab, hidden, scale=hidden**-0.5, grad=True)
        return self.normal(tokens, hidden, grad=True), weight, self.integers(0, vocab, tokens)


def widen(t):
    """Like t.float(), but leaves the float64 reference in float64."""
    return t.to(torch.promote_types(t.dtype, FP32))


def dense(x, w, bias):
    return F.gelu(x @ w + bias)
