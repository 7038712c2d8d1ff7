"""Jobs for the FP8 benchmarks: models that torchao has quantized, and Flux."""

from dataclasses import replace

import torch
from jobs import DEVICE, JOBS, DecodingStep, Job, Step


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


class FluxStep(Step):
    """One denoising step, on `job.length` image tokens and an eighth as many of text."""

    def __init__(self, job, backend=None, options=None):
        import diffusers

        def random(*shape):
            return torch.randn(shape, device=DEVICE, dtype=torch.bfloat16)

        torch.manual_seed(0)
        with torch.device(DEVICE):
            self.job, self.model = job, diffusers.FluxTransformer2DModel(**job.config).bfloat16().eval()
        image, text = job.length, job.length // 8
        self.inputs = {
            "hidden_states": random(job.batch, image, 64),
            "encoder_hidden_states": random(job.batch, text, 4096),
            "timestep": random(job.batch).abs(),
            "pooled_projections": random(job.batch, 768),
            "img_ids": random(image, 3).abs(),
            "txt_ids": random(text, 3) * 0,
            "return_dict": False,
        }
        self.forward = self.model
        if backend:
            self.forward = torch.compile(self.model, backend=backend, dynamic=False, options=options)


FLUX = Job("flux", 1, 4096, {"num_layers": 2, "num_single_layers": 4}, step=FluxStep)


def under_torchao(name):
    job = JOBS[name]
    if job.step is DecodingStep:
        return replace(job, step=TorchaoDecodingStep)
    return replace(job, attention="unmasked", step=TorchaoStep)
