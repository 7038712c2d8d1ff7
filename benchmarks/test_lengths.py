"""Fifty sequence lengths through one model with `dynamic=True`: graphs, tuning and speed beside Inductor's."""

from dataclasses import replace
from functools import partial
from random import Random

import pytest
import torch
from jobs import JOBS, Step
from support import models
from support.kernels import kernels_run
from torch._dynamo.utils import counters

from torch_bufops.runtime import cache

BATCH = 16
LENGTHS = Random(0).sample(range(33, 513), 50)
FIRST_OF_EACH_BUCKET = set({(length - 1).bit_length(): length for length in reversed(LENGTHS)}.values())
TIMED_LENGTHS = 10


def run_at(step, batches):
    for inputs in batches:
        step.inputs = inputs
        step()


def graphs_made():
    return counters["stats"]["unique_graphs"]


@pytest.mark.parametrize("name", ["llama1b:infer", "llama1b:train", "bert:infer", "bert:train"])
def test_fifty_lengths(contest, name, monkeypatch, tmp_path):
    job = replace(JOBS[name].resized(num_hidden_layers=2), batch=BATCH)
    ours, theirs = (Step(job, backend, dynamic=True) for backend in ("bufops", "inductor"))
    batches = {length: models.inputs_for(ours.model, BATCH, length, job.trains) for length in LENGTHS}
    tuned_at, shared = set(), []
    monkeypatch.setenv("BUFOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_entries", {})
    monkeypatch.setattr(cache, "write_entry", lambda key, value: tuned_at.add(length))
    counters.clear()
    for length in LENGTHS:
        run_at(ours, [batches[length]])
    our_graphs = graphs_made()
    counters.clear()
    for length in LENGTHS:
        run_at(theirs, [batches[length]])
        shared.append(batches[length])
        if graphs_made() > our_graphs:
            break  # it may want one for each length, until Dynamo gives up
    graphs = {"bufops": our_graphs, "inductor": graphs_made()}
    assert graphs["bufops"] <= graphs["inductor"], graphs

    ours.inputs = theirs.inputs
    with kernels_run("cuda") as names:
        result = ours.result().float()
    assert names, "no kernel of ours ran"
    expected = theirs.result().float()
    assert torch.dist(result, expected) <= 0.05 * expected.norm()  # each compiler draws its own dropout masks

    timed = shared[:TIMED_LENGTHS]
    details = {"graphs": graphs, "inductor_lengths": len(shared), "tuned_at": sorted(tuned_at)}
    contenders = {"bufops": partial(run_at, ours, timed), "inductor": partial(run_at, theirs, timed)}
    contest.measure(contenders, 1.0, details=details)
    assert tuned_at and tuned_at <= FIRST_OF_EACH_BUCKET
