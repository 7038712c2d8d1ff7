"""Mixtures of experts: bare grouped GEMMs against PyTorch's, and whole layers of transformers against Inductor.

The models are in `test_models.py`, as `moe_body:infer`, `moe_body:train` and `moe:decode1`.
"""

import copy
import importlib
from functools import partial
from statistics import median

import gpu_lock
import pytest
import timing
import torch
import torch.nn.functional as F
import transformers
from compiling import compiled, random
from support import judge
from support.groups import grouped_product
from support.kernels import kernels_run

DEVICE = "cuda"
# Rows in all, groups, N and K.
SHAPES = [
    (16384, 8, 14336, 4096),
    (32768, 32, 2880, 2880),
    (49152, 64, 2816, 2048),
    (65536, 128, 1536, 2048),
    (65536, 128, 2048, 768),
    (32768, 256, 2048, 7168),
]
LOWEST = 0.95  # for each shape; the target for their geometric mean is 1.05
QWEN3_30B = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8}
LAYERS = {
    "qwen3_moe": ("Qwen3Moe", "SparseMoeBlock", QWEN3_30B | {"norm_topk_prob": True}),
    "mixtral": ("Mixtral", "SparseMoeBlock", {}),
    "gpt_oss": ("GptOss", "MLP", {"num_local_experts": 32}),
}
TARGET_TFLOPS = {"forward": 500, "backward": 480}


def offsets_for(rows, groups, spread):
    """Skewed sizes follow Zipf's law. They are multiples of 8, which PyTorch's kernel may ask for."""
    shares = torch.ones(groups) if spread == "even" else 1 / (1 + torch.randperm(groups))
    ends = shares.double().cumsum(0)
    return ((ends / ends[-1] * rows / 8).round() * 8).to(DEVICE, torch.int32)


def grouped_mm(a, b, offsets):
    return F.grouped_mm(a, b, offs=offsets)


@pytest.mark.parametrize("spread", ["even", "skewed"])
@pytest.mark.parametrize("ragged", ["rows", "depth"])
@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)))
def test_grouped_gemm(contest, shape, ragged, spread):
    rows, groups, n, k = shape
    x, offsets = random(rows, k), offsets_for(rows, groups, spread)
    a, b = (x, random(groups, n, k, scale=k**-0.5).mT) if ragged == "rows" else (random(rows, n).T, x)
    call = compiled(grouped_mm, a, b, offsets, backend="bufops", options={"bufops.force": True})
    call()
    with kernels_run(DEVICE) as names:
        got = call()
    assert "bufops_grouped_mm" in names
    # Of every group, the columns that fit in memory as float64.
    columns = torch.arange(0, b.shape[-1], 37, device=DEVICE)
    exact = grouped_product(a.double(), b[..., columns].double(), offsets)
    judge.compare("grouped_mm", got[..., columns], grouped_mm(a, b, offsets)[..., columns], exact)
    del got, exact
    contest(call, {"_grouped_mm": partial(grouped_mm, a, b, offsets)}, LOWEST, repeats=1)


class Layer:
    """A router and its experts, unmodified, with random weights."""

    def __init__(self, family, tokens):
        name, suffix, sizes = LAYERS[family]
        self.config = getattr(transformers, f"{name}Config")(experts_implementation="grouped_mm", **sizes)
        with torch.device(DEVICE):
            source = importlib.import_module(f"transformers.models.{family}.modeling_{family}")
            self.module = getattr(source, name + suffix)(self.config).bfloat16()
        for parameter in self.module.parameters():
            torch.nn.init.normal_(parameter, std=0.02)
        self.x = random(1, tokens, self.config.hidden_size, grad=True)
        self.upstream = torch.randn_like(self.x)
        weights = (self.module.experts.gate_up_proj, self.module.experts.down_proj)
        self.flops = 2 * tokens * self.config.num_experts_per_tok * sum(each[0].numel() for each in weights)

    def compiled(self, backend):
        """Its forward pass. A shallow copy shares the weights, and has guards of its own."""
        module = torch.compile(copy.copy(self.module), backend=backend, dynamic=False, fullgraph=True)
        return partial(self._output, module)

    def step(self, forward, trains):
        if not trains:
            return torch.no_grad()(lambda: (forward(),))
        return lambda: torch.autograd.grad(forward(), [self.x, *self.module.parameters()], self.upstream)

    def checked(self, forward, trains):
        """Our step. A router that rounds otherwise gives a few tokens other experts, so the median token is judged."""
        ours, eager = (self.step(each, trains) for each in (forward, partial(self._output, self.module)))
        ours()
        with kernels_run(DEVICE) as names:
            got = ours()[0].float()
        assert any("grouped_mm" in name for name in names), "no grouped kernel of ours ran"
        wanted = eager()[0].float()
        assert ((got - wanted).norm(dim=-1) / wanted.norm(dim=-1)).median() <= 0.02
        return ours

    def saved_bytes(self, forward):
        forward()
        before = torch.cuda.memory_allocated()
        output = forward()
        return torch.cuda.memory_allocated() - before - output.nbytes

    def _output(self, module):
        result = module(self.x)
        return result[0] if isinstance(result, tuple) else result


def test_qwen3_layer_forward(contest):
    layer = Layer("qwen3_moe", 8192)
    ours = layer.checked(layer.compiled("bufops"), trains=False)
    contest(ours, {"inductor": layer.step(layer.compiled("inductor"), trains=False)}, 1.0, repeats=1)
    note_tflops(contest, "forward", layer.flops, milliseconds(forward=ours)["forward"])


def test_qwen3_layer_training(contest):
    layer = Layer("qwen3_moe", 8192)
    forward, inductors = layer.compiled("bufops"), layer.compiled("inductor")
    ours = layer.checked(forward, trains=True)
    saved = layer.saved_bytes(forward), layer.saved_bytes(inductors)
    contest.note(f"saves {saved[0] / 1e6:.0f} MB for backward, and Inductor {saved[1] / 1e6:.0f} MB")
    contest(ours, {"inductor": layer.step(inductors, trains=True)}, 1.0, repeats=1)
    times = milliseconds(step=ours, forward=forward)
    note_tflops(contest, "backward", 2 * layer.flops, times["step"] - times["forward"])
    assert saved[0] <= saved[1] / 2


@pytest.mark.parametrize("mode", ["infer", "train"])
@pytest.mark.parametrize("tokens", [512, 32768])
@pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
def test_other_layers(contest, family, tokens, mode):
    layer, trains = Layer(family, tokens), mode == "train"
    ours = layer.checked(layer.compiled("bufops"), trains)
    contest(ours, {"inductor": layer.step(layer.compiled("inductor"), trains)}, 1.0, repeats=1)


def milliseconds(**calls):
    graphs = {name: timing.graphed(call) for name, call in calls.items()}
    with gpu_lock.alone():
        return {name: median(samples) for name, samples in timing.interleaved(graphs).items()}


def note_tflops(contest, phase, flops, ms):
    rate, target = flops / ms / 1e9, TARGET_TFLOPS[phase]
    contest.note(f"{phase}: {rate:.0f} TFLOP/s (target {target}, {'met' if rate >= target else 'MISSED'})")
