"""Unmodified Hugging Face models with random weights, at their published sizes unless told otherwise."""

import torch
import transformers

LLAMA_1B = {
    "vocab_size": 128256,
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "tie_word_embeddings": True,
}
FAMILIES = {
    "llama": ("LlamaConfig", "AutoModelForCausalLM", LLAMA_1B),
    "gpt2": ("GPT2Config", "AutoModelForCausalLM", {}),
    "bert": ("BertConfig", "AutoModelForMaskedLM", {}),
    "vit": ("ViTConfig", "AutoModelForImageClassification", {"num_labels": 1000}),
    "gemma2": ("Gemma2Config", "AutoModelForCausalLM", {}),
    "glm4": ("Glm4Config", "AutoModelForCausalLM", {}),
    "phi3": ("Phi3Config", "AutoModelForCausalLM", {}),
    "gpt_oss": ("GptOssConfig", "AutoModelForCausalLM", {"num_local_experts": 32}),
    "qwen3": ("Qwen3Config", "AutoModelForCausalLM", {}),
    "qwen3_moe": ("Qwen3MoeConfig", "AutoModelForCausalLM", {"head_dim": 128, "norm_topk_prob": True}),
}


def build(family, device, attention="sdpa", **changes):
    config_class, model_class, settings = FAMILIES[family]
    config = getattr(transformers, config_class)(**{**settings, "use_cache": False, **changes})
    torch.manual_seed(0)
    with torch.device(device):
        model = getattr(transformers, model_class).from_config(config, attn_implementation=attention)
    if family == "gpt2":
        model.loss_type = "ForCausalLM"  # unset, it logs a warning, and that breaks the graph
    return model.bfloat16()


def inputs_for(model, batch, length, training):
    generator, config = torch.Generator().manual_seed(1), model.config
    if model.main_input_name == "pixel_values":
        pixels = torch.randn(batch, 3, config.image_size, config.image_size, generator=generator)
        inputs = {"pixel_values": pixels.to(model.dtype)}
        labels = torch.randint(config.num_labels, (batch,), generator=generator)
    else:
        inputs = {"input_ids": torch.randint(config.vocab_size, (batch, length), generator=generator)}
        labels = inputs["input_ids"].clone()
    inputs |= {"labels": labels} if training else {}
    return {name: tensor.to(model.device) for name, tensor in inputs.items()}
