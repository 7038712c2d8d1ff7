"""However a loss is cut into chunks, a training step's peak memory is no higher than Inductor's."""

import contextlib
import itertools
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import judge, memory
from support.graphs import default_decisions
from support.kernels import kernels_run, random
from torch.utils.checkpoint import checkpoint

import torch_bufops
from torch_bufops.backend.passes.loss import chunking, regions
from torch_bufops.ops.losses import chunks

slow = pytest.mark.slow


def peak_bytes(step, device):
    no_check = mock.patch.object(chunks, "check_labels", lambda labels, _: labels.zero_())  # no kernel wrote them
    with no_check if device == "cpu" else contextlib.nullcontext():
        return memory.peak_bytes(step, device)


def chunked(reduction, checkpointed):
    def part(x, weight, labels):
        logits = F.linear(x, weight).to(torch.promote_types(x.dtype, torch.float32))
        losses = F.cross_entropy(logits, labels, reduction=reduction)
        return losses if reduction == "sum" else losses.square().sum()

    def run(*arguments):
        return checkpoint(part, *arguments, use_reentrant=False) if checkpointed else part(*arguments)

    return lambda x, weight, labels: sum(map(run, x.chunk(6), [weight] * 6, labels.chunk(6)))


@pytest.mark.parametrize(
    ("tokens_per_width", "reduction", "checkpointed"),
    [
        pytest.param(*each, marks=[slow] * (each != (1.5, "sum", True)))
        for each in itertools.product([0.25, 1.5, 4], ["sum", "none"], [False, True])
    ],
)
def test_peak_is_no_higher_than_inductors(device, tokens_per_width, reduction, checkpointed, monkeypatch):
    width, classes = (2048, 32000) if device == "cuda" else (32, 512)
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 2 * width)
    monkeypatch.setattr(chunks, "CHUNK_CLASSES", 1)
    tokens, loss = int(6 * tokens_per_width * width), chunked(reduction, checkpointed)
    x, weight = random(tokens, width, device=device, grad=True), random(classes, width, device=device, scale=0.1)
    args, peaks = (x, weight.requires_grad_(), torch.randint(classes, (tokens,), device=device)), {}
    for backend in ("inductor", "bufops"):
        compiled = judge.compile_fresh(loss, backend)
        with kernels_run(device) as names:
            got = judge.execute(compiled, args)
        peaks[backend] = peak_bytes(lambda run=compiled: torch.autograd.grad(run(*args), args[:2]), device)
    assert "bufops_cross_entropy_logits" in names
    judge.verdict("loss", got, loss, args)
    # The margin is for each row's statistics, and for the hidden states of one chunk.
    assert peaks["bufops"] <= 1.1 * peaks["inductor"], peaks


def loss(x, weight, labels):
    return F.cross_entropy(F.linear(x, weight).to(torch.promote_types(x.dtype, torch.float32)), labels)


@pytest.mark.parametrize(
    ("tokens", "is_split", "tiling"),
    [
        (600, False, "logits kept"),
        pytest.param(600, True, "logits kept", marks=slow),
        pytest.param(1400, True, "chunks of 700 tokens", marks=slow),
    ],
)
def test_a_wide_head_takes_fewer_chunks_within_inductors_memory(device, tokens, is_split, tiling, monkeypatch):
    width, classes = 128, 8192 if device == "cpu" else 2**18  # on a GPU, the weight outgrows split-K's workspace
    monkeypatch.setattr(regions, "MIN_LOGITS", 0)
    monkeypatch.setattr(chunking, "WIDE_HEAD", 64)
    monkeypatch.setattr(chunking, "WIDE_CHUNK_TOKENS", 1024)
    monkeypatch.setattr(chunks, "CHUNK_CLASSES", 1)
    monkeypatch.setattr(chunks, "FULL_WAVES", 2 * is_split)
    labels = torch.randint(classes, (tokens,), device=device)
    labels[torch.rand(tokens) < 0.3] = -100
    x, weight = random(tokens, width, device=device, grad=True), random(classes, width, device=device, scale=0.1)
    args, peaks = (x, weight.requires_grad_(), labels), {}
    with default_decisions():
        assert {each.tiling for each in torch_bufops.explain(loss, *args).sites} == {tiling}
        for backend in ("inductor", "bufops"):
            compiled = judge.compile_fresh(loss, backend)
            got = judge.execute(compiled, args)
            peaks[backend] = peak_bytes(lambda run=compiled: torch.autograd.grad(run(*args), args[:2]), device)
    judge.verdict("loss", got, loss, args)
    margin = 64 * tokens + 2**21 * (device == "cuda")  # the tokens' statistics, and the allocator's rounding
    assert peaks["bufops"] <= peaks["inductor"] + margin + is_split * x.nbytes, peaks


@slow
def test_discarding_the_logits_halves_a_chunk(device, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 256)
    monkeypatch.setattr(chunks, "CHUNK_CLASSES", 1)
    x, weight = random(512, 64, device=device, grad=True), random(2048, 64, device=device, scale=0.1, grad=True)
    args, peaks = (x, weight, torch.randint(2048, (512,), device=device)), {}
    for discards in (False, True):
        torch.compiler.reset()
        compiled = torch.compile(loss, backend="bufops", options={"bufops.discard_logits": discards})
        judge.verdict("loss", judge.execute(compiled, args), loss, args)
        peaks[discards] = peak_bytes(lambda run=compiled: torch.autograd.grad(run(*args), args[:2]), device)
    assert peaks[True] <= peaks[False] - 128 * 2048 * x.itemsize
