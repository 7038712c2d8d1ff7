"""Unmodified Hugging Face models, two small layers each."""

import pytest
import torch
import transformers
from mask_harness import Rewriting
from torch._dynamo.backends.debugging import aot_eager

from torch_bufops.backend.passes.masks import ALL_TRUE, CAUSAL, MaskChange, Window

SMALL = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = {**SMALL, "vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {**TEXT, "num_key_value_heads": 2, "head_dim": 8}
WHISPER = {
    **{f"{part}_{name}": n for part in ("encoder", "decoder") for name, n in (("layers", 1), ("attention_heads", 4))},
    **{"d_model": 32, "vocab_size": 50, "num_mel_bins": 4, "max_source_positions": 6, "decoder_start_token_id": 1},
    **{"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
}
# Class, configuration, and what each attention call is proven to see.
MODELS = {
    "llama": ("LlamaForCausalLM", GROUPED, [CAUSAL] * 2),
    "gpt2": ("GPT2LMHeadModel", TEXT, [CAUSAL] * 2),
    "bert": ("BertForMaskedLM", TEXT, [ALL_TRUE] * 2),
    "vit": ("ViTForImageClassification", {**SMALL, "image_size": 8, "patch_size": 4}, [ALL_TRUE] * 2),
    "qwen3": ("Qwen3ForCausalLM", GROUPED, [CAUSAL] * 2),
    "mistral": ("MistralForCausalLM", GROUPED, [CAUSAL] * 2),
    "gemma2": ("Gemma2ForCausalLM", {**GROUPED, "sliding_window": 4}, [Window(3, 0), CAUSAL]),
    "modernbert": ("ModernBertForMaskedLM", {**TEXT, "local_attention": 4}, [ALL_TRUE, Window(2, 2)]),
    "whisper": ("WhisperForConditionalGeneration", WHISPER, [None, CAUSAL, None]),
}


def build(name):
    class_name, settings, _ = MODELS[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**settings))
    if name == "gpt2":
        model.loss_type = "ForCausalLM"
    if name == "whisper":
        model.config.use_cache = False  # Making its cache breaks the graph in torch 2.11.
    return model.eval()


def inputs_for(name, length=9, labels=False):
    if name == "vit":
        inputs, targets = {"pixel_values": torch.randn(2, 3, 8, 8)}, torch.tensor([0, 1])
    else:
        targets = torch.randint(3, 50, (2, length))
        audio = {"input_features": torch.randn(2, 4, 12), "decoder_input_ids": targets}
        inputs = audio if name == "whisper" else {"input_ids": targets}
    return {**inputs, "labels": targets} if labels else inputs


def assert_same_step(compiled, model, inputs):
    def step(function):
        torch.manual_seed(1)
        output = function(**inputs)
        if "labels" not in inputs:
            return output.logits
        return output.logits, torch.autograd.grad(output.loss, list(model.parameters()), materialize_grads=True)

    with torch.set_grad_enabled("labels" in inputs):
        torch.testing.assert_close(step(compiled), step(model), atol=2e-5, rtol=1e-4)


def assert_recovered(backend, name):
    _, settings, windows = MODELS[name]
    assert [decision.window for decision in backend.decisions] == windows
    for call, window in zip(backend.calls, windows, strict=True):
        assert (call.attn_mask is None) == (window in (None, ALL_TRUE, CAUSAL))
        assert call.enable_gqa == ("num_key_value_heads" in settings)


def mostly_slow(names, quick):
    return [name if name in quick else pytest.param(name, marks=pytest.mark.slow) for name in names]


@pytest.mark.parametrize("name", mostly_slow(MODELS, quick=["llama", "bert", "gemma2"]))
def test_inference_with_defaults(name):
    model, backend = build(name), Rewriting()
    assert_same_step(backend.compile(model), model, inputs_for(name))
    assert_recovered(backend, name)


@pytest.mark.parametrize("name", mostly_slow(["llama", "gpt2", "bert", "vit"], quick=["gpt2", "vit"]))
def test_training_without_a_cache(name):
    model, backend = build(name).train(), Rewriting()
    model.config.use_cache = False
    assert_same_step(backend.compile(model), model, inputs_for(name, labels=True))
    assert_recovered(backend, name)


@pytest.mark.parametrize("name", mostly_slow(["llama", "gpt2", "bert"], quick=["llama"]))
def test_one_graph_serves_every_length(name):
    model, backend = build(name), Rewriting()
    model.config.use_cache = False
    compiled = backend.compile(model, dynamic=True)
    for length in (9, 5, 17):
        assert_same_step(compiled, model, inputs_for(name, length))
    assert_recovered(backend, name)


def test_gradient_checkpointing():
    model, backend = build("llama").train(), Rewriting(aot_eager)
    model.config.use_cache = False
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_same_step(backend.compile(model), model, inputs_for("llama", labels=True))
    assert_recovered(backend, "llama")
    assert [d.module_path for d in backend.decisions] == [f"model.layers.{n}.self_attn" for n in range(2)]


@pytest.mark.parametrize(("name", "change"), [("bert", MaskChange.ONE_ROW), ("llama", MaskChange.NONE)])
def test_padding_keeps_a_mask(name, change):
    model, backend = build(name), Rewriting()
    inputs = {**inputs_for(name, labels=True), "attention_mask": (torch.arange(9) < torch.tensor([[9], [5]])).long()}
    assert_same_step(backend.compile(model), model, inputs)
    assert [(d.change, "attention_mask" in d.reason) for d in backend.decisions] == [(change, True)] * 2
    assert len({call.attn_mask for call in backend.calls}) == 1


def test_packed_documents_keep_their_mask():
    model, backend = build("llama"), Rewriting()
    inputs = {**inputs_for("llama"), "position_ids": (torch.arange(9) % 5).expand(2, -1), "use_cache": False}
    assert_same_step(backend.compile(model), model, inputs)
    assert [decision.change for decision in backend.decisions] == [MaskChange.NONE] * 2
