"""Unmodified Hugging Face models, one token after another."""

import copy
import importlib
import re
from pathlib import Path

import pytest
import torch
import transformers
from support import judge, models
from support.kernels import kernels_run
from torch._inductor.utils import run_and_get_code

from torch_bufops.kernels.decode.attention_plan import DECODING_KERNEL

pytestmark = pytest.mark.slow
SMALL = {"vocab_size": 512, "hidden_size": 512, "intermediate_size": 640, "num_hidden_layers": 2, "pad_token_id": 0}
SMALL |= {"num_attention_heads": 8, "num_key_value_heads": 2, "head_dim": 64}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module("generate")


def logits_by_step(model, forward, tokens, prompt_length):
    """With the first sequence padded on the left. As in `generate`, the prompt's pass is eager."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=300)
    mask = torch.ones(len(tokens), 300, dtype=torch.long, device=tokens.device)
    mask[0, :70] = 0
    settings = {"attention_mask": mask, "past_key_values": cache, "use_cache": True}
    with torch.no_grad():
        model(tokens[:, :prompt_length], **settings)
        return [forward(each.clone(), **settings).logits for each in tokens[:, prompt_length:].split(1, 1)]


@pytest.mark.parametrize(("family", "steps"), [("llama", 64), ("qwen3", 3), ("phi3", 3)])
def test_logits_meet_the_numerics_rule_at_each_step(device, family, steps):
    model = models.build(family, device, **SMALL).eval()
    tokens, exact_model = torch.randint(512, (2, 220 + steps), device=device), copy.deepcopy(model).double()
    with kernels_run(device) as names:
        got = logits_by_step(model, judge.compile_fresh(model, "bufops"), tokens, 220)
    eager, exact = (logits_by_step(each, each, tokens, 220) for each in (model, exact_model))
    for step, results in enumerate(zip(got, eager, exact, strict=True)):
        judge.compare(f"step {step}", *results)
    assert names.count(DECODING_KERNEL) == 2 * steps or device == "cuda"
    assert sum(name.endswith("_few_rows") for name in names) >= 8 * steps


def test_a_layer_is_five_launches_with_none_of_inductors_between(device):
    model = models.build("llama", device, **SMALL | {"num_hidden_layers": 3}).eval()
    tokens = torch.randint(512, (2, 221), device=device)
    _, (code,) = run_and_get_code(logits_by_step, model, judge.compile_fresh(model, "bufops"), tokens, 220)
    body = code[code.index("def call(") :]
    calls = re.findall(r"^\s+(?:\w+ = torch.ops.)?(bufops_|bufops._fused_att|cpp_|triton_|extern_kernels)", body, re.M)
    assert "extern_kernels" not in calls
    start = calls.index("bufops._fused_att")
    layer = ["bufops._fused_att", *["bufops_"] * 4]  # to the next layer's projections, or to the head
    assert calls[start : start + 15] == layer * 3
    assert len(calls[start + 15 :]) == 1  # the check of the positions
    assert body.count("_advance_counters.default(") == 1


def test_generate_uses_our_kernels(device):
    model, prompt = models.build("llama", device, **SMALL).eval(), torch.randint(1, 512, (1, 130), device=device)
    compiling = transformers.CompileConfig(backend="bufops", fullgraph=True)
    compiling._compile_all_devices = True
    settings = {"max_new_tokens": 4, "use_cache": True, "output_logits": True, "return_dict_in_generate": True}
    torch.compiler.reset()
    with kernels_run(device) as names:
        got = model.generate(prompt, cache_implementation="static", compile_config=compiling, **settings)
    with torch.no_grad():
        wanted = model(got.sequences[:, :-1]).logits[:, -4:].float()
    assert torch.dist(torch.stack(got.logits, 1), wanted) <= 0.02 * wanted.norm()
    assert any(name.endswith("_few_rows") for name in names) and any("attention" in name for name in names)


def test_the_example_gives_a_pretrained_models_greedy_tokens(device, example):
    """Up to ties: eager, fed our tokens, finds each within two roundings of its own best."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).to(device)
    text = "The sun is a star, and the earth goes around it once a year. " * 9 + "The capital of France is"
    prompt = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.to(device)
    generator = example.Generator(model, prompt.shape, 6, "bufops")
    generator.prepare(prompt)
    with kernels_run(device) as names:
        tokens = torch.tensor(generator.finish(), device=device)
    with torch.no_grad():
        logits = model(torch.cat([prompt, tokens[:, :-1]], 1)).logits[0, -6:].float()
    best = logits.amax(-1)
    assert (logits.gather(1, tokens.T)[:, 0] >= best - best.abs() * 2**-6).all()
    assert any(name.endswith("_few_rows") for name in names) and any("attention" in name for name in names)
