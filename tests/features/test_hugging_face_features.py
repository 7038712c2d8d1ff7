"""PEFT and `generate`, with fusion on."""

import pytest
import torch
from feature_support import gradients, judge_use
from support import models

pytestmark = pytest.mark.slow
SIZES = {"hidden_size": 64, "intermediate_size": 128, "vocab_size": 200, "num_hidden_layers": 1}


def llama(device):
    return models.build("llama", device, **SIZES, num_attention_heads=2, num_key_value_heads=1)


@pytest.mark.parametrize("fp32_adapters", [True, False])
def test_lora(device, fp32_adapters):
    import peft  # slow to import

    config = peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj", "up_proj", "down_proj"], init_lora_weights=False)
    model = peft.get_peft_model(llama(device), config, autocast_adapter_dtype=fp32_adapters).train()
    inputs = models.inputs_for(model, 2, 24, training=True)

    def use(model, prepare):
        output = prepare(model)(**inputs)
        output.loss.backward()
        assert len(gradients(model)) == 8 and all("lora" in name for name in gradients(model))
        return {"logits": output.logits, "loss": output.loss, **gradients(model)}

    assert any("silu" in name for name in judge_use(model, use))


def test_generate_with_a_static_cache(device):
    model = llama(device).eval()
    tokens = models.inputs_for(model, 2, 16, training=False)["input_ids"]
    prompt, steps = tokens[:, :12], 4

    def use(model, prepare):
        model.forward = prepare(model.forward)
        output = model.generate(
            prompt,
            attention_mask=torch.ones_like(prompt),
            max_new_tokens=steps,
            do_sample=False,
            use_cache=True,
            cache_implementation="static",
            disable_compile=True,
            prefix_allowed_tokens_fn=lambda row, so_far: [int(tokens[row, len(so_far)])],  # a near tie must not fork
            output_logits=True,
            return_dict_in_generate=True,
        )
        assert torch.equal(output.sequences, tokens)
        return {f"step {index}": logits for index, logits in enumerate(output.logits)}

    names = judge_use(model, use)
    assert len([name for name in names if "silu" in name]) == steps
