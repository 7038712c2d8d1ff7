"""What `bufops.precision="fp8"` costs in quality, on text that comes with Python, under the PSF's licence."""

import math
import sysconfig
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch
import transformers
from support import models
from support.kernels import kernels_run
from test_loss_curve import SMALL_LLAMA

from torch_bufops.ops import fp8_linear

WINDOWS, WINDOW = 32, 512
STEPS, SEEDS = 1000, range(24)
TINY_LLAMA = SMALL_LLAMA | {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 2}
TINY_LLAMA |= {"num_attention_heads": 2, "num_key_value_heads": 1}
RUNS = {"cuda": (SMALL_LLAMA, 16, 256), "cpu": (TINY_LLAMA, 8, 64)}  # the model, and a batch's rows and length


def torchao_product(x, weight):
    """With the operands and scales of its rowwise inference."""
    from torchao.quantization import Float8Tensor, PerRow

    a, b = (Float8Tensor.from_hp(each.contiguous(), granularity=PerRow()) for each in (x, weight))
    return a.qdata.float() @ b.qdata.float().T * a.scale * b.scale.T


def run_blocks_by(model, product):
    """Every linear layer but the head."""

    def forward(layer, x):
        weight = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T
        result = product(x.flatten(0, -2), weight) + (0 if layer.bias is None else layer.bias)
        return result.bfloat16().unflatten(0, x.shape[:-1])

    for layer in model.base_model.modules():
        if isinstance(layer, torch.nn.Linear | transformers.Conv1D):
            layer.forward = forward.__get__(layer)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_perplexity(record_property, request, name):
    """On the CPU, by the reference that tests/fp8 holds the kernels to. The text is the language reference."""
    request.addfinalizer(partial(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()))
    torch.set_float32_matmul_precision("medium")  # faster, and exact for FP8
    tokens = transformers.AutoTokenizer.from_pretrained(name)("".join(topics.values()), return_tensors="pt").input_ids
    windows = tokens[0].unfold(0, WINDOW, WINDOW)
    windows = windows[torch.linspace(0, len(windows) - 1, WINDOWS).long()]
    model, perplexity = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16), {}
    for recipe, product in {"bf16": None, "torchao": torchao_product, "bufops": fp8_linear.reference_product}.items():
        if product:
            run_blocks_by(model, product)
        with torch.no_grad():
            losses = [model(each, labels=each, use_cache=False).loss for each in windows.split(2)]
        perplexity[recipe] = math.exp(torch.stack(losses).mean())
    record_property("note", ", ".join(f"{recipe} {value:.3f}" for recipe, value in perplexity.items()))
    assert perplexity["bf16"] != perplexity["bufops"] <= 1.005 * perplexity["torchao"]


def trained_losses(device, seeds, prepare=lambda model: model, steps=STEPS):
    """On held-out pieces and in bf16, after training `prepare(model)` on the bytes of the standard library.

    A seed draws the first weights and the batches.
    """
    sizes, rows, length = RUNS[device]
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray(b"".join(map(Path.read_bytes, files))), dtype=torch.uint8)
    pieces = text.unfold(0, length, length).to(device).long()
    pieces = pieces[torch.randperm(len(pieces), generator=torch.Generator().manual_seed(0))]
    held_out, pieces = pieces[:512], pieces[512:]
    config = models.build("llama", "meta", **sizes).config
    model = transformers.LlamaForCausalLM(config).to(device).train()
    forward = prepare(model)
    for seed in seeds:
        torch.manual_seed(seed)
        plain = transformers.LlamaForCausalLM(config).to(device)
        model.load_state_dict(plain.state_dict())
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, (0.9, 0.95), fused=True)
        schedule = transformers.get_cosine_schedule_with_warmup(optimizer, steps // 10, steps)
        for batch in torch.randint(len(pieces), (steps, rows)).to(device):
            with torch.autocast(device, torch.bfloat16):
                loss = forward(input_ids=pieces[batch], labels=pieces[batch]).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        plain.load_state_dict(model.state_dict())
        with torch.no_grad(), torch.autocast(device, torch.bfloat16):
            loss = plain(input_ids=held_out, labels=held_out).loss
        yield float(loss)


def graphed(backend, **options):
    return partial(torch.compile, backend=backend, fullgraph=True, options=options | {"triton.cudagraphs": True})


IN_BF16, IN_FP8 = graphed("inductor"), graphed("bufops", **{"bufops.precision": "fp8", "bufops.force": True})


def under_torchao(model):
    from torchao import float8

    float8.convert_to_float8_training(model.model, config=float8.Float8LinearConfig.from_recipe_name("rowwise"))
    return IN_BF16(model)


def test_training(contest):
    """The seeds' losses spread over several times the margin, so the means of many are compared."""
    with kernels_run("cuda") as names:
        next(trained_losses("cuda", [0], IN_FP8, steps=1))
    assert "bufops_fp8_cast" in names and any("scaled_mm_silu" in name for name in names)
    bf16, gaps = torch.tensor(list(trained_losses("cuda", SEEDS, IN_BF16))), {}
    contest.note(f"mean final loss in bf16: {bf16.mean():.4f}; its seeds give {bf16.min():.4f} to {bf16.max():.4f}")
    for name, prepare in {"bufops": IN_FP8, "torchao": under_torchao}.items():
        gaps[name] = (torch.tensor(list(trained_losses("cuda", SEEDS, prepare))) - bf16) / bf16.mean()
        contest.note(f"{name}: {gaps[name].mean():+.2%}, standard error {gaps[name].std() / len(SEEDS) ** 0.5:.2%}")
    assert gaps["bufops"].any() and gaps["bufops"].mean() <= 0.01


@pytest.mark.slow
def test_training_on_the_cpu(record_property, monkeypatch):
    """The option's own operator, eagerly, with its matmuls summed in float32."""

    def product(left, right, **_):
        with torch.autocast("cpu", enabled=False):
            return (left[0].float() @ right[0].float().T * left[1] * right[1].T).bfloat16()

    def prepare(model):
        run_blocks_by(model, lambda x, weight: fp8_linear.fp8_linear(x.bfloat16(), weight, None))
        return model

    monkeypatch.setattr(fp8_linear, "_product", product)
    (first, second), (ours,) = trained_losses("cpu", [0, 1]), trained_losses("cpu", [0], prepare)
    record_property("note", f"{ours:.4f} in FP8; in bf16 {first:.4f} with the same seed, and {second:.4f} with another")
    assert first != ours <= 1.01 * first
