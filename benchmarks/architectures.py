"""Ten architectures that nothing was tuned on, at their published widths and a few layers deep."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
import transformers


@dataclass(frozen=True)
class Architecture:
    build: Callable  # of the number of layers
    inputs: Callable  # of the batch size; with labels
    batches: tuple[int, int]  # a small one and a large one


class Classifier(torch.nn.Module):
    """Gives a timm model the interface of the others."""

    def __init__(self, name, **settings):
        import timm

        super().__init__()
        self.model = timm.create_model(name, num_classes=1000, drop_path_rate=0.0, **settings)

    def forward(self, pixel_values, labels=None):
        logits = self.model(pixel_values)
        return (logits,) if labels is None else (F.cross_entropy(logits.float(), labels), logits)


def hugging_face(name, **config):
    model_class = getattr(transformers, name)
    return model_class(model_class.config_class(**config))


def tokens(batch, length, classes=30000):
    return torch.randint(3, classes, (batch, length))


def pixels(batch, side=224):
    return torch.randn(batch, 3, side, side)


def images(batch):
    return {"pixel_values": pixels(batch), "labels": torch.randint(1000, (batch,))}


def translations(batch):
    targets = tokens(batch, 128)
    return {"input_ids": tokens(batch, 512), "decoder_input_ids": targets, "labels": targets.roll(-1, 1)}


def whisper(layers):
    stack = {"layers": layers, "attention_heads": 12, "ffn_dim": 3072}
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in stack.items()}
    return hugging_face("WhisperForConditionalGeneration", d_model=768, use_cache=False, **sizes)


def transcripts(batch):
    words = tokens(batch, 100)
    return {"input_features": torch.randn(batch, 80, 3000), "decoder_input_ids": words, "labels": words.roll(-1, 1)}


def wav2vec2(layers):
    """Without masked spans and dropped layers, which the host draws."""
    settings = {"apply_spec_augment": False, "layerdrop": 0.0, "num_labels": 1000}
    return hugging_face("Wav2Vec2ForSequenceClassification", num_hidden_layers=layers, **settings)


def t5(layers):
    sizes = {"d_model": 768, "d_ff": 2048, "num_heads": 12, "feed_forward_proj": "gated-gelu"}
    return hugging_face("T5ForConditionalGeneration", num_layers=layers, use_cache=False, **sizes)


def bart(layers):
    return hugging_face("BartForConditionalGeneration", encoder_layers=layers, decoder_layers=layers, use_cache=False)


def two_towers(name):
    return lambda layers: hugging_face(name, **dict.fromkeys(("text_config", "vision_config"), depth(layers)))


def depth(layers):
    return {"num_hidden_layers": layers}


def captions(length):
    return lambda batch: {"input_ids": tokens(batch, length), "pixel_values": pixels(batch), "return_loss": True}


def llava(layers):
    vision = transformers.CLIPVisionConfig(patch_size=14, **depth(layers))
    sizes = {"hidden_size": 2048, "intermediate_size": 5632, "vocab_size": 32064, "use_cache": False}
    text = transformers.LlamaConfig(**sizes, **depth(layers))
    return hugging_face("LlavaForConditionalGeneration", vision_config=vision, text_config=text)


def conversations(batch):
    words = torch.cat([torch.full((batch, 256), 32000), tokens(batch, 256)], 1)  # a token for each patch, then text
    return {"input_ids": words, "pixel_values": pixels(batch), "labels": words}


ARCHITECTURES = {
    "whisper": Architecture(whisper, transcripts, (1, 16)),
    "wav2vec2": Architecture(
        wav2vec2,
        lambda batch: {"input_values": torch.randn(batch, 80000), "labels": torch.randint(1000, (batch,))},
        (1, 32),
    ),
    "t5": Architecture(t5, translations, (1, 32)),
    "bart": Architecture(bart, translations, (1, 32)),
    "clip": Architecture(two_towers("CLIPModel"), captions(77), (2, 256)),
    "siglip": Architecture(two_towers("SiglipModel"), captions(64), (2, 128)),
    "llava": Architecture(llava, conversations, (1, 16)),
    "swin": Architecture(lambda n: Classifier("swin_base_patch4_window7_224", depths=(1, 1, n, 1)), images, (2, 64)),
    "convnext": Architecture(lambda n: Classifier("convnext_base", depths=(1, 1, n, 1)), images, (2, 64)),
    "eva02": Architecture(lambda n: Classifier("eva02_base_patch14_224", depth=n), images, (2, 64)),
}


def example(name, batch, trains, device, layers=2):
    """The model in bf16, and its inputs."""
    torch.manual_seed(0)
    with torch.device(device):
        model, inputs = ARCHITECTURES[name].build(layers), ARCHITECTURES[name].inputs(batch)
    inputs = {key: each for key, each in inputs.items() if trains or key not in ("labels", "return_loss")}
    inputs |= {
        key: each.bfloat16() for key, each in inputs.items() if torch.is_tensor(each) and each.is_floating_point()
    }
    return model.bfloat16().train(trains), inputs
