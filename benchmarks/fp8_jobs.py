"""Jobs for the FP8 benchmarks: models that torchao has quantized, and one with wide experts."""

from dataclasses import replace

import torch
from jobs import JOBS, DecodingStep, Step


class TorchaoStep(Step):
    """torchao's rowwise recipe on every linear layer but the head."""

    def set_up(self):
        from torchao import float8, quantization

        def is_chosen(module, name):
            return isinstance(module, torch.nn.Linear) and "lm_head" not in name

        if self.job.trains:
            recipe = float8.Float8LinearConfig.from_recipe_name("rowwise")
            float8.convert_to_float8_training(self.model, config=recipe, module_filter_fn=is_chosen)
        else:
            settings = {"granularity": quantization.PerRow(), "set_inductor_config": False}
            recipe = quantization.Float8DynamicActivationFloat8WeightConfig(**settings)
            quantization.quantize_(self.model, recipe, is_chosen)
        super().set_up()


class TorchaoDecodingStep(TorchaoStep, DecodingStep):
    pass


class WeightOnlyDecodingStep(DecodingStep):
    def set_up(self):
        from torchao import quantization

        quantization.quantize_(self.model.model, quantization.Float8WeightOnlyConfig(set_inductor_config=False))
        super().set_up()


# Two layers with Mixtral-8x7B's experts. Each gets 2048 rows, against 512 in `moe_body`.
WIDE_EXPERTS = JOBS["moe_body:train"].resized(
    hidden_size=4096, moe_intermediate_size=14336, num_experts=8, num_experts_per_tok=2, num_hidden_layers=2
)


def under_torchao(name):
    job = JOBS[name]
    if job.step is DecodingStep:
        return replace(job, step=TorchaoDecodingStep)
    return replace(job, attention="unmasked", step=TorchaoStep)
