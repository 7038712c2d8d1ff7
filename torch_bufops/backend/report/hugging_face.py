"""`python -m torch_bufops compare MODEL`: the comparison for a Hugging Face model, on random inputs."""

import importlib
from typing import Any

import torch

from .compare import Comparison, compare


def compare_pretrained(name: str, batch: int, length: int, trains: bool) -> Comparison:
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.from_pretrained(name)
    model_class = getattr(transformers, next(iter(config.architectures or ()), "AutoModel"), transformers.AutoModel)
    model = model_class.from_pretrained(name, dtype=torch.bfloat16).to("cuda" if torch.cuda.is_available() else "cpu")
    model.config.use_cache = False
    inputs = {key: each.to(model.device) for key, each in _inputs(model, batch, length).items()}
    model.train(trains)
    with torch.set_grad_enabled(trains):
        if not trains:
            return compare(model, **inputs)
        if "input_ids" in inputs and type(model).__name__.endswith(("LM", "LMHeadModel", "ConditionalGeneration")):
            return compare(model, **inputs, labels=inputs["input_ids"])
        return compare(_mean_square, model, inputs)


def _inputs(model: Any, batch: int, length: int) -> dict[str, torch.Tensor]:
    config, kind, generator = model.config.get_text_config(), model.main_input_name, torch.Generator().manual_seed(0)

    def tokens() -> torch.Tensor:
        limit = getattr(config, "max_target_positions", None) or getattr(config, "max_position_embeddings", None)
        return torch.randint(config.vocab_size, (batch, min(length, limit or length)), generator=generator)

    if kind == "input_ids":
        given = tokens()
    elif kind == "pixel_values" and isinstance(size := getattr(config, "image_size", 224), int):
        given = torch.randn(batch, getattr(config, "num_channels", 3), size, size, generator=generator).bfloat16()
    elif kind == "input_features" and hasattr(config, "max_source_positions"):
        given = torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions, generator=generator).bfloat16()
    else:
        raise ValueError(f"{type(model).__name__} takes {kind}; call torch_bufops.compare with inputs of your own")
    return {kind: given, **({"decoder_input_ids": tokens()} if model.config.is_encoder_decoder else {})}


def _mean_square(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    """A loss for a model whose labels are not its tokens."""
    return model(**inputs)[0].float().square().mean()
