"""One model under one compiler, in a process of its own, so that all of them compile side by side."""

import collections
from dataclasses import dataclass
from unittest import mock

import timing
import torch
import torch._functorch.config
import torch._inductor.config
import transformers
from filelock import FileLock
from support import models
from torch._inductor.runtime.benchmarking import benchmarker
from torch.profiler import ProfilerActivity, profile
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from torch_bufops.runtime import cache

DEVICE = "cuda"

# Under a name of its own, the stock attention function gets no mask built for it.
transformers.AttentionInterface.register("unmasked", sdpa_attention_forward)


@dataclass(frozen=True)
class Row:
    family: str
    batch: int
    length: int
    training: bool
    padded: bool = False
    attention: str = "sdpa"
    layers: int | None = None
    last_token: bool = False  # as when a prompt is read: only its logits are computed

    def build(self, variant):
        changes = {"num_hidden_layers": self.layers} if self.layers else {}
        model = models.build(self.family, DEVICE, "unmasked" if variant == "unmasked" else self.attention, **changes)
        inputs = models.inputs_for(model, self.batch, self.length, self.training)
        if self.padded:
            lengths = torch.linspace(self.length, self.length // 2, self.batch, device=DEVICE)
            inputs["attention_mask"] = (torch.arange(self.length, device=DEVICE) < lengths[:, None]).long()
        inputs |= {"logits_to_keep": 1} if self.last_token else {}
        return model.train(self.training), inputs


class Step:
    def __init__(self, row, variant, compiler=None, dynamic=False):
        self.model, self.inputs = row.build(variant)
        self.forward = (
            torch.compile(self.model, backend=compiler, dynamic=dynamic, fullgraph=True) if compiler else self.model
        )

    def __call__(self):
        with torch.set_grad_enabled(self.model.training):
            output = self.forward(**self.inputs)
        if self.model.training:
            self.model.zero_grad()
            output.loss.backward()
        return output

    def result(self):
        """Some logits of the last example, or the loss and the gradient's norm."""
        output = self()
        if not self.model.training:
            return output.logits[-1:, ..., :4096].cpu()
        gradients = [each.grad for each in self.model.parameters() if each.grad is not None]
        return torch.stack([output.loss.detach().float(), torch.nn.utils.get_total_norm(gradients).float()]).cpu()

    def turn(self, calls):
        return timing.device_ms(self, calls)

    def kernel_ms(self):
        """One step's time in each kernel."""
        with profile(activities=[ProfilerActivity.CUDA]) as trace:
            self()
            torch.cuda.synchronize()
        times = collections.Counter()
        for event in trace.events():
            times[event.name] += event.device_time / 1000
        return +times

    def rest(self):
        self.model.zero_grad()
        torch.cuda.empty_cache()


def _last_example(tensor):
    return tensor[-1:].double() if tensor.is_floating_point() else tensor[-1:]


def references(row, lock_path):
    """Eager's result and, for inference, that of the last example in float64."""
    eager = Step(row, "eager")
    with FileLock(lock_path):
        results = [eager.result()]
        if not row.training:
            eager.model.double()
            eager.inputs = {
                key: _last_example(each) if torch.is_tensor(each) else each for key, each in eager.inputs.items()
            }
            results.append(eager.result())
        del eager
        torch.cuda.empty_cache()
    return results


def prepare(row, variant, lock_path):
    """Compile, and run once. Whatever uses the GPU holds the lock, since compilers tune by timing."""
    global step
    gpu = FileLock(lock_path)
    torch._inductor.config.compile_threads = 1
    torch._functorch.config.force_non_lazy_backward_lowering = True
    backend, measured = torch._dynamo.lookup_backend("bufops" if variant == "bufops" else "inductor"), cache.measured

    def measured_alone(key, device, measure, subject):
        def alone():
            with gpu:
                try:
                    return measure()
                finally:
                    torch.cuda.empty_cache()

        return measured(key, device, alone, subject)

    def timed_alone(*args, timer=benchmarker.benchmark_gpu, **kwargs):
        with gpu:
            return timer(*args, **kwargs)

    def compile_then_lock(module, inputs):
        with (
            mock.patch.object(cache, "measured", measured_alone),
            mock.patch.object(benchmarker, "benchmark_gpu", timed_alone),
        ):
            program = backend(module, inputs)
        gpu.acquire()
        return program

    step = Step(row, variant, None if variant == "eager" else compile_then_lock)
    try:
        if variant == "eager":
            gpu.acquire()
        step()
        step.model.zero_grad()
        torch.cuda.reset_peak_memory_stats()
        facts = {"result": step.result(), "peak_mb": torch.cuda.max_memory_allocated() >> 20}
        step.rest()
    finally:
        gpu.release(force=True)
    return facts


def call(method, *arguments):
    return getattr(step, method)(*arguments)
