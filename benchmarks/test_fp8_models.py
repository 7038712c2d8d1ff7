"""Whole models in FP8: `bufops.precision="fp8"` against bf16, and torchao's models under our backend and Inductor."""

from dataclasses import replace

import pytest
import torch
from fp8_jobs import WIDE_EXPERTS, under_torchao
from jobs import JOBS
from model_worker import Worker, all_prepared, measure_workers, selected_cases

FP8 = {"bufops.precision": "fp8"}


def over_unmasked(name):
    return (JOBS[name], "bufops", FP8), (replace(JOBS[name], attention="unmasked"), "inductor")


def over_bf16(job, **options):
    return (job, "bufops", FP8 | options), (job, "bufops", options)


def over_inductor(name):
    return (under_torchao(name), "bufops"), (under_torchao(name), "inductor")


# Our contender, its peer, and the target.
CASES = {
    "llama8b_body:infer": (*over_unmasked("llama8b_body:infer"), 1.6),
    "llama8b_body:train": (*over_unmasked("llama8b_body:train"), 1.5),
    "flux:infer": ((JOBS["flux:infer"], "bufops", FP8), (JOBS["flux:infer"], "inductor"), 1.4),
    **{name: (*over_bf16(JOBS[name]), 1.15) for name in ("llama1b:train", "moe_body:train")},
    # Unless they are forced, these experts count as too small to gain. This shows whether that is right.
    "moe_body:forced": (*over_bf16(JOBS["moe_body:train"], **{"bufops.force": True}), 1.15),
    "wide_experts:train": (*over_bf16(WIDE_EXPERTS), 1.15),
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
    kernel_ms = measure_workers(contest, pair, CASES[name][2])["bufops"]
    ours, theirs = (worker.facts["result"].float() for worker in pair.values())
    difference = float(torch.dist(ours, theirs) / theirs.norm())
    largest = "; ".join(f"{ms:.2f} {kernel[:60]}" for kernel, ms in kernel_ms.most_common(32))
    contest.note(f"results differ by {difference:.1%}; of {kernel_ms.total():.1f} ms in kernels: {largest}")
    assert any(kernel.startswith("bufops_scaled_mm") for kernel in kernel_ms), "no FP8 kernel of ours ran"
    assert ("bufops_fp8_groups" in kernel_ms) == (name in ("moe_body:forced", "wide_experts:train"))
    assert difference < 0.25  # each matmul adds 4%, and random weights let that pile up; the tests judge each one
    if name == "llama8b_body:train":
        assert pair["bufops"].facts["peak_mb"] < pair["peer"].facts["peak_mb"]
