"""Expert layers as functions of their tensors. Scores are an input, so that every precision routes alike."""

from functools import cache, partial

import torch
import torch.nn.functional as F
import transformers
from support import judge
from support.graphs import rewrites_only
from support.groups import grouped_mm
from support.kernels import random
from transformers.integrations import moe

from torch_bufops.ops.fused import fused_gemm, kernel_arguments, specs_in

TOKENS, WIDTH, INNER, EXPERTS, CHOSEN = 45, 128, 320, 6, 2
HUGGING_FACE = {
    "qwen3_moe": ("Qwen3Moe", "Experts", {"moe_intermediate_size": INNER, "num_experts": EXPERTS}),
    "mixtral": ("Mixtral", "Experts", {"intermediate_size": INNER, "num_local_experts": EXPERTS}),
    "gpt_oss": ("GptOss", "Experts", {"intermediate_size": INNER, "num_local_experts": EXPERTS}),
    "deepseek_v3": ("DeepseekV3", "Experts", {"moe_intermediate_size": INNER, "n_routed_experts": EXPERTS}),
}
_grouped_mm = moe._grouped_mm


def widen_transformers(monkeypatch):
    """Its grouped matmul then takes the reference's float64 too."""

    def any_dtype(a, b, offs):
        return (grouped_mm if a.dtype == torch.float64 else _grouped_mm)(a, b, offs)

    monkeypatch.setattr(moe, "_grouped_mm", any_dtype)


def judged_rewrites(monkeypatch, fn, *calls, **options):
    """The forward and backward graphs, which are judged with each kernel computed by its spec's definition."""
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    with rewrites_only() as graphs:
        judge.check("bufops", fn, *calls, **options)
    return graphs


def specs(module):
    calls = module.graph.find_nodes(op="call_function", target=fused_gemm)
    return [spec for call in calls for spec in specs_in(kernel_arguments(call.args)[0])]


def scores(tokens, device, grad, experts=EXPERTS):
    """No two of a token's are equal. The last expert gets no token."""
    ranks = F.pad(torch.rand(tokens, experts - 1).argsort(1) + 1, (0, 1))
    return (ranks / 8).to(device, torch.bfloat16).requires_grad_(grad)


@cache
def _experts(family, implementation):
    name, suffix, sizes = HUGGING_FACE[family]
    config = getattr(transformers, f"{name}Config")(hidden_size=WIDTH, experts_implementation=implementation, **sizes)
    return getattr(getattr(getattr(transformers.models, family), f"modeling_{family}"), name + suffix)(config)


def hugging_face(family, device="cpu", grad=False, tokens=TOKENS, extra_experts=0, implementation="grouped_mm"):
    """A token that chooses one of the `extra_experts` is left out, as under expert parallelism."""
    experts = _experts(family, implementation)
    shapes = {name: each.shape for name, each in experts.named_parameters()}

    def layer(x, scores, *weights):
        chosen = scores.topk(CHOSEN)
        return torch.func.functional_call(experts, dict(zip(shapes, weights, strict=True)), (x * 2, *chosen[::-1]))

    make = partial(random, device=device, grad=grad)
    weights = (make(*shape, scale=0.1) for shape in shapes.values())
    return layer, (make(tokens, WIDTH), scores(tokens, device, grad, EXPERTS + extra_experts), *weights)


def _titan(scores_first, x, scores, gate, up, down):
    """Separate weights, gathers and scatters by a broadcast index, and scores applied in fp32."""
    wide = torch.promote_types(x.dtype, torch.float32)
    weights, chosen = scores.to(wide).topk(CHOSEN)
    counts = (chosen.view(-1, 1) == torch.arange(EXPERTS, device=x.device)).sum(0)
    offsets = counts.cumsum(0, dtype=torch.int32)
    order = chosen.view(-1).argsort(stable=True)
    weights = weights.view(-1)[order].reshape(-1, 1)
    tokens = (order // CHOSEN).reshape(-1, 1).expand(-1, x.shape[1])
    x = x * 2
    rows = x.gather(0, tokens)
    rows = (rows.to(wide) * weights).to(x.dtype) if scores_first else rows
    hidden = F.silu(grouped_mm(rows, gate.transpose(-2, -1), offsets)) * grouped_mm(rows, up.transpose(-2, -1), offsets)
    rows = grouped_mm(hidden, down.transpose(-2, -1), offsets)
    rows = rows if scores_first else (rows.to(wide) * weights).to(x.dtype)
    return torch.zeros_like(x).scatter_add(0, tokens, rows)


def titan(scores_first, device="cpu", grad=False, tokens=TOKENS):
    make = partial(random, device=device, grad=grad)
    weights = (make(EXPERTS, *shape, scale=0.1) for shape in ((INNER, WIDTH), (INNER, WIDTH), (WIDTH, INNER)))
    return lambda *args: _titan(scores_first, *args), (make(tokens, WIDTH), scores(tokens, device, grad), *weights)


LAYERS = {family: partial(hugging_face, family) for family in HUGGING_FACE}
LAYERS |= {"titan": partial(titan, False), "titan, scores first": partial(titan, True)}
