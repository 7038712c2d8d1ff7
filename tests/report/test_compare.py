"""`torch_bufops.compare`, and its command."""

import copy
import runpy
import sys

import pytest
import torch
from support import models
from support.kernels import kernels_run, random
from torch import nn

import torch_bufops
from torch_bufops.backend.report import timing


@pytest.fixture(autouse=True)
def one_round(monkeypatch):
    monkeypatch.setattr(timing, "ROUNDS", 1)


class Regression(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 32), nn.ReLU(), nn.Dropout(dropout))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return {"loss": self.layers(x.mul_(1.5)).float().square().mean()}


def test_it_measures_a_training_step_and_leaves_everything_as_it_was(device, capsys):
    model, x = Regression().to(device, torch.bfloat16), random(16, 32, device=device)
    model.layers[0].weight.grad = torch.ones_like(model.layers[0].weight)
    before = copy.deepcopy((model.state_dict(), x, torch.get_rng_state()))
    if device == "cpu":
        with kernels_run(device) as names:
            comparison = torch_bufops.compare(model, x)
        assert "bufops_addmm" in "".join(names)
    else:
        comparison = torch_bufops.compare(model, x)
        assert comparison.remaining_kernels and all(each.peak_bytes for each in comparison.figures.values())
    torch.testing.assert_close((model.state_dict(), x, torch.get_rng_state()), before, rtol=0, atol=0)
    assert model.layers[0].weight.grad.eq(1).all() and model.layers[0].bias.grad is None
    assert list(comparison.figures) == ["eager", "inductor", "bufops"] and comparison.has_backward
    assert all(0 < each.error < 0.02 and each.step_ms > 0 for each in comparison.figures.values())
    assert "against float64" in str(comparison) and "first call under bufops" in capsys.readouterr().err


@pytest.mark.slow
def test_a_step_that_draws_random_numbers_has_no_error(device):
    model = Regression(dropout=0.5).to(device, torch.bfloat16)
    comparison = torch_bufops.compare(lambda x: model(x)["loss"], random(16, 32, device=device))
    assert comparison.has_backward and comparison.figures["bufops"].error is None and "model.eval()" in str(comparison)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "flags"), [("llama", ["--train"]), ("vit", [])])
def test_the_command_takes_a_models_folder(family, flags, tmp_path, monkeypatch, capsys):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    own = {"vocab_size": 64, "num_key_value_heads": 2} if family == "llama" else {"image_size": 32}
    models.build(family, "cpu", **sizes, **own).save_pretrained(tmp_path)
    monkeypatch.setattr(sys, "argv", ["", "compare", str(tmp_path), "--batch=2", "--length=8", *flags])
    runpy.run_module("torch_bufops", run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.startswith("Forward and backward on" if flags else "Forward on") and "against float64" in printed
