"""`torch_bufops.compare` agrees with the benchmarks, on a shallow model for each of docs/recipes.md."""

from dataclasses import replace
from unittest import mock

import gpu_lock
import pytest
import torch
from harness import NOISE
from jobs import JOBS

import torch_bufops

LLAMA = {"num_hidden_layers": 2, "vocab_size": 16032}
RECIPES = {
    "trainer": JOBS["llama1b:finetune"].resized(**LLAMA),
    "lightning": JOBS["gpt2:train"].resized(num_hidden_layers=2),
    "generate": replace(JOBS["llama1b:infer"].resized(**LLAMA), output="last_logits"),
    "diffusers": JOBS["flux:infer"].resized(num_layers=1, num_single_layers=1),
    "sentence_transformers": replace(JOBS["bert:padded"].resized(num_hidden_layers=6), batch=128, output="hidden"),
    "fsdp2": JOBS["llama1b:train"].resized(**LLAMA),
    "fp8": JOBS["llama1b:infer"].resized(**LLAMA),
}


@pytest.mark.parametrize("recipe", RECIPES)
def test_compare(contest, recipe, monkeypatch):
    monkeypatch.setenv("BUFOPS_PRECISION", "fp8" if recipe == "fp8" else "same")
    steps = {backend: RECIPES[recipe].start(backend) for backend in ("bufops", "inductor")}
    for step in steps.values():
        step.optimizer = mock.Mock()  # `compare` times no optimizer
        step()  # `compare` then finds the kernels in the caches, and holds the card only to time them
    model, inputs = steps["bufops"].model, steps["bufops"].inputs
    with gpu_lock.alone():
        ratio = contest.measure(steps, 1.0)
        with torch.set_grad_enabled(RECIPES[recipe].trains):
            figures = torch_bufops.compare(model, **inputs).figures
    reported = figures["inductor"].step_ms / figures["bufops"].step_ms
    contest.note(f"compare gives {reported:.3f}")
    assert reported == pytest.approx(ratio, rel=NOISE)
