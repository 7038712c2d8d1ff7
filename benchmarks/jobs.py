"""The whole-model jobs, by name: unmodified Hugging Face models with random bf16 weights."""

from dataclasses import dataclass, field, replace

import packed
import timing
import torch
import transformers
from support import diffusion, models
from transformers.integrations.sdpa_attention import sdpa_attention_forward

DEVICE = "cuda"

# Under a name of its own, the stock attention function gets no mask built for it.
transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)


class Step:
    """One call of the model, and in training its backward pass. With no backend, it runs eagerly."""

    fullgraph = True

    def __init__(self, job, backend=None, dynamic=False, options=None):
        self.job = job
        self.build()
        if job.padded:
            lengths = torch.linspace(job.length, job.length // 2, job.batch, device=DEVICE)
            self.inputs["attention_mask"] = (torch.arange(job.length, device=DEVICE) < lengths[:, None]).long()
        if job.output == "last_logits":
            self.inputs["logits_to_keep"] = 1
        if job.output == "hidden":
            self.model = self.model.base_model
        if job.lora:
            self.add_lora()
        self.set_up()
        self.forward = self.loss_alone if job.output == "loss" else self.model
        if backend:
            settings = {"dynamic": dynamic, "fullgraph": self.fullgraph, "options": options}
            self.forward = torch.compile(self.forward, backend=backend, **settings)

    def build(self):
        job = self.job
        self.model = models.build(job.family, DEVICE, job.attention, **job.config).train(job.trains)
        self.inputs = models.inputs_for(self.model, job.batch, job.length, job.trains and job.output != "hidden")

    def set_up(self):
        """For a subclass, before the model is compiled."""

    def add_lora(self):
        import peft

        adapters = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
        self.model = peft.get_peft_model(self.model, adapters, autocast_adapter_dtype=self.job.lora == torch.float32)

    def loss_alone(self, **inputs):
        return (self.model(**inputs).loss,)

    def __call__(self):
        """Returns the model's first output: the loss, the logits or the hidden states."""
        self.model.zero_grad()
        with torch.set_grad_enabled(self.job.trains):
            output = self.forward(**self.inputs)[0]
        if self.job.trains:
            (output.mean() if output.dim() else output).backward()
        return output.detach()

    def result(self):
        """Some outputs for the last example, or in training the norms of the output and of the gradient."""
        output = self()
        if not self.job.trains:
            return output[-1:, ..., :4096].cpu()
        gradients = [each.grad for each in self.model.parameters() if each.grad is not None]
        return torch.stack([output.float().norm(), torch.nn.utils.get_total_norm(gradients).float()]).cpu()

    def timed_form(self):
        return self


class GraphedStep(Step):
    """For a model so shallow that the host would bound its step."""

    def timed_form(self):
        return timing.graphed(self)


class DenoisingStep(Step):
    """A diffusers transformer. The job's length is its number of patches."""

    def build(self):
        self.model = diffusion.build(self.job.family, DEVICE, **self.job.config)
        self.inputs = diffusion.inputs_for(self.job.family, self.model, self.job.batch, self.job.length)


class PackedStep(Step):
    def build(self):
        torch.manual_seed(0)
        self.model = packed.Model(self.job.attention, self.job.length, DEVICE, **self.job.config)
        self.inputs = {"x": torch.randn(self.job.length, packed.WIDTH, device=DEVICE, dtype=torch.bfloat16)}


class DecodingStep(GraphedStep):
    """One token for each row, into a half-filled static cache."""

    def set_up(self):
        cache = transformers.StaticCache(config=self.model.config, max_cache_len=2 * self.job.length)
        caching = {"past_key_values": cache, "use_cache": True}
        with torch.no_grad():
            self.model(**self.inputs, **caching, logits_to_keep=1)
        if self.job.family == "qwen3_moe":
            self.model.set_experts_implementation("batched_mm")  # as `generate` does
        self.inputs = {"input_ids": self.inputs["input_ids"][:, -1:].clone(), **caching}
        self.positions = [layer.cumulative_length for layer in cache.layers]
        self.prompt_ends = [each.clone() for each in self.positions]

    def __call__(self):
        torch._foreach_copy_(self.positions, self.prompt_ends)
        return super().__call__()


class LongContextStep(DecodingStep):
    """The cache is filled with random numbers, since an eager pass over so long a prompt would not fit."""

    def set_up(self):
        self.inputs = {"input_ids": self.inputs["input_ids"][:, -1:]}
        super().set_up()
        for layer, prompt_end in zip(self.inputs["past_key_values"].layers, self.prompt_ends, strict=True):
            layer.keys.normal_()
            layer.values.normal_()
            prompt_end.fill_(self.job.length)


class FineTuningStep(Step):
    """As the Trainer steps: autocast, outputs cast to fp32, and AdamW, here with a rate of 0."""

    fullgraph = False

    def add_lora(self):
        self.model.gradient_checkpointing_enable()
        super().add_lora()

    def set_up(self):
        from accelerate.utils import convert_outputs_to_fp32

        if not self.job.lora:
            self.model.float()
        self.model.forward = convert_outputs_to_fp32(torch.autocast(DEVICE, torch.bfloat16)(self.model.forward))
        self.inputs["labels"].masked_fill_(self.inputs["attention_mask"] == 0, -100)
        self.inputs["num_items_in_batch"] = self.inputs["attention_mask"].sum()
        trained = [each for each in self.model.parameters() if each.requires_grad]
        self.optimizer = torch.optim.AdamW(trained, 0.0, fused=True)

    def __call__(self):
        loss = super().__call__()
        self.optimizer.step()
        return loss


@dataclass(frozen=True)
class Job:
    family: str
    batch: int
    length: int
    config: dict = field(default_factory=dict)  # where it differs from the family's
    trains: bool = False
    padded: bool = False  # to lengths from half to full
    attention: str = "sdpa"
    output: str = "logits"  # or "last_logits", "hidden" for a model without its head, or "loss" with no logits
    lora: torch.dtype | None = None  # the type of the adapters
    step: type[Step] = Step

    def start(self, backend=None, **settings):
        return self.step(self, backend, **settings)

    def resized(self, **config):
        return replace(self, config=self.config | config)


_LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "tie_word_embeddings": False}
_MAIN_MODELS = {
    "llama1b": Job("llama", 4, 2048),
    "gpt2": Job("gpt2", 16, 1024),
    "bert": Job("bert", 32, 512),
    "vit": Job("vit", 128, 197),
}
_BODIES = {
    "llama8b_body": Job("llama", 2, 4096, _LLAMA_8B | {"num_hidden_layers": 4}, output="hidden"),
    "moe_body": Job("qwen3_moe", 4, 2048, {"num_hidden_layers": 4}, output="hidden"),
}
_DECODERS = {
    "llama1b": ("llama", {}),
    "llama8b": ("llama", _LLAMA_8B | {"num_hidden_layers": 8}),
    "moe": ("qwen3_moe", {"num_hidden_layers": 6}),
}
_GEMMA2 = Job("gemma2", 4, 2048, {"num_hidden_layers": 2}, attention="eager")
_FINE_TUNING = Job("llama", 8, 1000, trains=True, padded=True, step=FineTuningStep)


def _infer_and_train(jobs):
    modes = {"infer": False, "train": True}
    return {f"{name}:{mode}": replace(job, trains=modes[mode]) for name, job in jobs.items() for mode in modes}


MAIN_JOBS = _infer_and_train(_MAIN_MODELS)
JOBS = {
    **MAIN_JOBS,
    **_infer_and_train(_BODIES),
    **{f"{name}:padded": replace(_MAIN_MODELS[name], padded=True) for name in ("bert", "llama1b")},
    **{f"{name}:infer": Job(name, 1 + (name == "sd3"), 4096, step=DenoisingStep) for name in diffusion.FAMILIES},
    "packed:train": Job("packed", 1, 32768, trains=True, attention="flex", step=PackedStep),
    "gemma2:infer": _GEMMA2,
    "gemma2:prefill": replace(_GEMMA2, output="last_logits"),
    "llama1b:finetune": _FINE_TUNING,
    "llama1b:lora": replace(_FINE_TUNING, lora=torch.float32),
    **{
        f"{name}:decode{rows}": Job(family, rows, 1024, config, step=DecodingStep)
        for name, (family, config) in _DECODERS.items()
        for rows in (1, 32)
    },
}
