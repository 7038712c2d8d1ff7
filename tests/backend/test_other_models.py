"""Eight more architectures, small and without dropout: each compiles, runs our kernels, and is right."""

import pytest
import torch
import torch.nn.functional as F
import transformers
from support.model_judge import judge_model
from torch import nn

pytestmark = pytest.mark.slow

WIDTH, CLASSES, LENGTH = 128, 203, 24
TOKENS = {"vocab_size": CLASSES, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
SMALL = {**TOKENS, "hidden_size": WIDTH, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
GROUPED = {**SMALL, "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
TWO_STACKS = {**TOKENS, "d_model": WIDTH, "decoder_start_token_id": 1}
WHISPER_STACK = {"layers": 1, "attention_heads": 2, "ffn_dim": 192}
HUGGING_FACE = {
    "qwen3": ("Qwen3ForCausalLM", GROUPED),
    "gemma2": ("Gemma2ForCausalLM", {**GROUPED, "sliding_window": 8, "attn_implementation": "eager"}),
    # Every token goes to both experts: a choice among more would differ between precisions.
    "mixtral": ("MixtralForCausalLM", {**GROUPED, "num_local_experts": 2, "experts_implementation": "batched_mm"}),
    "modernbert": ("ModernBertForMaskedLM", {**SMALL, "local_attention": 8, "cls_token_id": 1, "sep_token_id": 2}),
    "t5": ("T5ForConditionalGeneration", {**TWO_STACKS, "d_ff": 192, "num_layers": 1, "dropout_rate": 0.0}),
    "whisper": (
        "WhisperForConditionalGeneration",
        {**TWO_STACKS, "num_mel_bins": 8, "max_source_positions": 20}
        | {f"{stack}_{name}": size for stack in ("encoder", "decoder") for name, size in WHISPER_STACK.items()},
    ),
}


class MinimalGptBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 192), nn.GELU(), nn.Linear(192, WIDTH))

    def forward(self, x):
        q, k, v = (each.unflatten(-1, (2, -1)).transpose(1, 2) for each in self.attention(x).split(WIDTH, 2))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class LanguageModel(nn.Module):
    def __init__(self, block):
        super().__init__()
        self.embedding, self.block = nn.Embedding(CLASSES, WIDTH), block
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, input_ids, labels):
        logits = F.linear(self.block(self.embedding(input_ids)), self.embedding.weight)
        wide = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return {"logits": logits, "loss": F.cross_entropy(wide.flatten(0, 1), labels.flatten())}


BLOCKS = {
    "minimal_gpt": MinimalGptBlock,
    "encoder_layer": lambda: nn.TransformerEncoderLayer(WIDTH, 2, 192, dropout=0.0, batch_first=True),
}


@pytest.mark.parametrize("training", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("name", [*HUGGING_FACE, *BLOCKS])
def test_model(device, name, training):
    if name in BLOCKS:
        model = LanguageModel(BLOCKS[name]())
    else:
        model_class = getattr(transformers, HUGGING_FACE[name][0])
        model = model_class(model_class.config_class(**HUGGING_FACE[name][1]))
    tokens = torch.randint(3, CLASSES, (2, LENGTH), device=device)
    source = {"input_features": torch.randn(2, 8, 40, device=device)} if name == "whisper" else {"input_ids": tokens}
    model.to(device, torch.bfloat16).train(training)
    names = judge_model(model, {**source, "labels": tokens.flip(0)}, fullgraph=name != "whisper")  # it draws LayerDrop
    assert any("mm" in each for each in names)
