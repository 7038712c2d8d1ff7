"""Unmodified Hugging Face models: logits, loss and every gradient meet the numerics rule."""

import os

import pytest
import torch
import transformers
from support import models
from support.model_judge import judge_model

TINY = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
TINY_FAMILIES = {
    "llama": {"intermediate_size": 128, "num_key_value_heads": 1, "vocab_size": 200},
    "gpt2": {"vocab_size": 203, "bos_token_id": 0, "eos_token_id": 0},
    "bert": {"intermediate_size": 128, "vocab_size": 202},
    "vit": {"intermediate_size": 128, "image_size": 64, "num_labels": 10},
}
NO_DROPOUT = {
    "gpt2": {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0},
    "bert": {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0},
}
ACTIVATIONS = {"llama": "silu", "gpt2": "pow", "bert": "gelu", "vit": "gelu"}  # as kernels are named


def judge_tiny(family, training):
    model = models.build(family, "cpu", **TINY, **TINY_FAMILIES[family], **NO_DROPOUT.get(family, {})).train(training)
    batch = 16 if family == "vit" else 2  # its loss reads one token of each image, and an error needs many samples
    return judge_model(model, models.inputs_for(model, batch, 24, training))


@pytest.mark.parametrize(
    ("family", "training"),
    [
        pytest.param(family, training, marks=[pytest.mark.slow] * ((family, training) != ("llama", True)))
        for family in TINY_FAMILIES
        for training in (False, True)
    ],
)
def test_tiny_model_in_the_simulator(family, training, monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    names = judge_tiny(family, training)
    assert any(ACTIVATIONS[family] in name for name in names) and names.count("bufops_attention") == 1
    assert ("bufops_attention_backward" in names) == training
    assert ("bufops_cross_entropy_mm" in names) == training


def test_tiny_model_by_default(unforced):
    names = judge_tiny("llama", training=False)
    assert any("silu" in name for name in names) and "bufops_mm" not in names, "a small bare matmul stays with cuBLAS"


@pytest.mark.gpu
@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("family", TINY_FAMILIES)
def test_two_layers_at_full_width_with_default_settings(family, training):
    model = models.build(family, "cuda", num_hidden_layers=2, **NO_DROPOUT.get(family, {})).train(training)
    assert judge_model(model, models.inputs_for(model, {"llama": 2, "vit": 32}.get(family, 8), 512, training))


@pytest.mark.slow
def test_pretrained_distilgpt2_in_the_simulator(monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    name = "distilbert/distilgpt2"
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16, use_cache=False).eval()
    tokens = transformers.AutoTokenizer.from_pretrained(name)(
        " ".join(os.__doc__.split()), return_tensors="pt"
    ).input_ids
    assert tokens.shape[1] >= 128
    names = judge_model(model, {"input_ids": tokens[:, :128]})
    assert len([name for name in names if "mm" in name and not name.endswith("_slices")]) == 6 * 4 + 1, (
        "a matmul stayed unfused"
    )
