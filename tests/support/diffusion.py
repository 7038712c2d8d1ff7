"""Unmodified diffusers transformers with random weights: a few blocks at their published widths."""

import torch

FAMILIES = {
    "flux": ("FluxTransformer2DModel", {"num_layers": 2, "num_single_layers": 4}),
    # Stable Diffusion 3.5 Medium
    "sd3": (
        "SD3Transformer2DModel",
        {"num_layers": 4, "num_attention_heads": 24, "caption_projection_dim": 1536, "qk_norm": "rms_norm"},
    ),
    # Wan 2.1 with 1.3B parameters, for video
    "wan": ("WanTransformer3DModel", {"num_layers": 4, "num_attention_heads": 12, "ffn_dim": 8960}),
    "qwen_image": ("QwenImageTransformer2DModel", {"num_layers": 2}),
}
VIDEO_FRAMES = 4  # latent ones


def build(family, device, **changes):
    import diffusers

    model_class, settings = FAMILIES[family]
    torch.manual_seed(0)
    with torch.device(device):
        return getattr(diffusers, model_class)(**settings | changes).to(torch.bfloat16).eval()


def inputs_for(family, model, batch, patches):
    """`patches` is a square number. The prompt has an eighth as many tokens."""
    generator, config = torch.Generator().manual_seed(1), model.config
    side, words = round(patches**0.5), patches // 8

    def random(*shape):
        return torch.randn(shape, generator=generator).to(model.device, model.dtype)

    match family:
        case "flux":
            inputs = {"hidden_states": random(batch, patches, config.in_channels)}
            inputs |= {"img_ids": random(patches, 3).abs(), "txt_ids": random(words, 3) * 0}
        case "sd3":
            inputs = {"hidden_states": random(batch, config.in_channels, 2 * side, 2 * side)}
        case "wan":
            inputs = {"hidden_states": random(batch, config.in_channels, VIDEO_FRAMES, side, side)}
        case "qwen_image":
            inputs = {"hidden_states": random(batch, patches, config.in_channels)}
            inputs |= {"img_shapes": [[(1, side, side)]] * batch}
    if "pooled_projection_dim" in config:
        inputs["pooled_projections"] = random(batch, config.pooled_projection_dim)
    prompt = random(batch, words, config.get("joint_attention_dim") or config.text_dim)
    return inputs | {"encoder_hidden_states": prompt, "timestep": random(batch).abs(), "return_dict": False}
