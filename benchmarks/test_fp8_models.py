"""Whole models in FP8: `bufops.precision="fp8"` against bf16, and torchao's models under our backend and Inductor."""

from dataclasses import replace

import pytest
import torch
from fp8_jobs import FLUX, under_torchao
from jobs import JOBS
from model_worker import Worker, all_prepared, race_workers, selected_cases

FP8 = {"bufops.precision": "fp8"}


def over_unmasked(name):
    return (JOBS[name], "bufops", FP8), (replace(JOBS[name], attention="unmasked"), "inductor")


def over_inductor(name):
    return (under_torchao(name), "bufops"), (under_torchao(name), "inductor")


# Our contender, its peer, and the target.
CASES = {
    "llama8b_body:infer": (*over_unmasked("llama8b_body:infer"), 1.6),
    "llama8b_body:train": (*over_unmasked("llama8b_body:train"), 1.5),
    "flux:infer": ((FLUX, "bufops", FP8), (FLUX, "inductor"), 1.4),
    **{
        name: ((JOBS[name], "bufops", FP8), (JOBS[name], "bufops"), 1.15)
        for name in ("llama1b:train", "moe_body:train")
    },
    "torchao:infer": (*over_inductor("llama8b_body:infer"), 1.1),
    "torchao:train": (*over_inductor("llama8b_body:train"), 1.25),
    "torchao:decode1": (*over_inductor("llama8b:decode1"), 2.0),
}


@pytest.fixture(scope="module")
def workers(request):
    names = [case["name"] for case in selected_cases(request)]
    started = {name: {"bufops": Worker(*CASES[name][0]), "peer": Worker(*CASES[name][1])} for name in names}
    with all_prepared([worker for pair in started.values() for worker in pair.values()]):
        yield started


@pytest.mark.parametrize("name", CASES)
def test_fp8_model(contest, workers, name):
    pair = workers[name]
    kernel_ms = race_workers(contest, pair, CASES[name][2])["bufops"]
    ours, theirs = (worker.facts["result"].float() for worker in pair.values())
    difference = float(torch.dist(ours, theirs) / theirs.norm())
    largest = "; ".join(f"{ms:.2f} {kernel[:60]}" for kernel, ms in kernel_ms.most_common(32))
    contest.note(f"results differ by {difference:.1%}; of {kernel_ms.total():.1f} ms in kernels: {largest}")
    assert any(kernel.startswith("bufops_scaled_mm") for kernel in kernel_ms), "no FP8 kernel of ours ran"
    assert difference < 0.25  # each matmul adds 4%, and random weights let that pile up; the tests judge each one
    if name == "llama8b_body:train":
        assert pair["bufops"].facts["peak_mb"] < pair["peer"].facts["peak_mb"]
