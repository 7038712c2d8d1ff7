"""Softmax epilogues and the language-model loss, with default settings, against Inductor."""

import gpu_lock
import pytest
import timing
import torch
import torch.nn.functional as F
from compiling import compiled, ours, peak_mb, random, weight, with_backward
from support.kernels import kernels_run

from torch_bufops.backend.passes.loss.regions import MIN_LOGITS

MODELS = {"gpt2": (16384, 50257, 768), "llama": (8192, 128256, 2048)}


def softmax_narrow(x, w):
    return F.linear(x, w).softmax(-1)


def softmax_wide(x, w):
    return F.linear(x, w).log_softmax(-1)


def loss(x, w, labels):
    logits = F.linear(x, w)
    return F.cross_entropy(logits.to(torch.promote_types(logits.dtype, torch.float32)), labels)


def classifier(tokens, classes, width):
    return (
        random(tokens, width, grad=True),
        weight(classes, width, grad=True),
        torch.randint(classes, (tokens,), device="cuda"),
    )


@pytest.mark.parametrize(
    ("fn", "sizes", "target"),
    [(softmax_narrow, (65536, 256, 512), 1.5), (softmax_wide, (8192, 32768, 1024), 1.12)],
    ids=["narrow", "wide"],
)
def test_softmax(contest, fn, sizes, target):
    m, n, k = sizes
    args = random(m, k), weight(n, k)
    contest(ours(fn, *args), {"inductor": compiled(fn, *args)}, target)


@pytest.mark.parametrize(
    ("model", "ignored", "target"),
    [("gpt2", 0, 1.30), ("llama", 0, 1.08), ("llama", 0.5, 1.8)],
    ids=[*MODELS, "llama_half_ignored"],
)
def test_loss(contest, model, ignored, target):
    args = classifier(*MODELS[model])
    labels = args[2]
    labels[torch.randperm(len(labels))[: int(ignored * len(labels))]] = -100
    steps = {"bufops": with_backward(ours(loss, *args)), "inductor": with_backward(compiled(loss, *args))}
    memory = {name: round(peak_mb(step)) for name, step in steps.items()}
    contest(steps["bufops"], {"inductor": steps["inductor"]}, target, repeats=1, details={"peak_mb": memory})


@pytest.mark.parametrize(
    "sizes",
    [(8192, 128256, 4096), (20000, 151936, 3584), (32768, 128256, 4096), (4096, 128256, 2048), (700, 32000, 1024)],
    ids=lambda sizes: "x".join(map(str, sizes)),
)
def test_loss_where_chunks_gain_least(contest, sizes):
    """Wide heads and few tokens, none of them ignored. The float64 logits of the numerics rule would not fit."""
    args = classifier(*sizes)
    calls = {name: compiled(loss, *args, backend=name) for name in ("bufops", "inductor")}
    steps = {name: lambda call=call: torch.autograd.grad(call(), args[:2]) for name, call in calls.items()}
    for got, wanted in zip(*(step() for step in steps.values()), strict=True):
        assert torch.dist(got, wanted) <= 0.02 * wanted.norm()
    del got, wanted
    with kernels_run("cuda") as names:
        steps["bufops"]()
    assert ("bufops_cross_entropy_logits" in names) == (sizes[0] * sizes[1] >= MIN_LOGITS)
    with gpu_lock.alone():
        memory = {name: round(peak_mb(step)) for name, step in steps.items()}
        contest(steps["bufops"], {"inductor": steps["inductor"]}, 1.0, repeats=1, details={"peak_mb": memory})
    assert memory["bufops"] <= memory["inductor"] + 1 + args[0].nbytes / 2**20  # a copy of the hidden states at most


@pytest.mark.parametrize(("model", "tokens"), [("gpt2", 16384), ("llama", 32768)])
def test_loss_memory(contest, model, tokens):
    args = classifier(tokens, *MODELS[model][1:])
    fused, inductor = (peak_mb(with_backward(compiled(loss, *args, backend=name))) for name in ("bufops", "inductor"))
    contest.note(f"{fused:.0f} MB against Inductor's {inductor:.0f} MB: {fused / inductor:.1%} (target 30%)")
    assert fused <= 0.3 * inductor


@pytest.mark.parametrize("model", MODELS)
def test_loss_at_ten_times_the_tokens(contest, model):
    tokens, *sizes = MODELS[model]
    times, working = [], []
    for factor in (1, 10):
        args = classifier(factor * tokens, *sizes)
        step = with_backward(compiled(loss, *args, backend="bufops"))
        working.append(peak_mb(step) - args[0].nbytes / 2**20)
        with gpu_lock.alone():
            times.append(timing.device_ms(step, 40 // factor))
    contest.note(
        f"time {times[1] / times[0]:.2f}x (target 11), working memory {working[1] / working[0]:.2f}x (target 1.2)"
    )
    assert times[1] <= 11 * times[0] and working[1] <= 1.2 * working[0]
