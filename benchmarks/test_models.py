"""Whole, unmodified models: one step, with no CUDA graphs and no optimizer.

Every contender lives in a process of its own: about 3 GB of host memory and 4 GB of GPU memory each. Select fewer
rows with -k on a smaller machine.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, wait
from functools import partial

import model_worker
import pytest
import torch
from model_worker import Row, Step
from support import judge

SIZES = {"llama": (4, 2048), "gpt2": (16, 1024), "bert": (32, 512), "vit": (128, 197)}
STEPS = {"inference": False, "training": True}
# The row, the peers that its target counts against, and the target.
ROWS = {
    **{
        f"{family}-{step}": (Row(family, *size, training), ["inductor", "unmasked"], 1.05)
        for family, size in SIZES.items()
        for step, training in STEPS.items()
    },
    **{
        f"{family}-padded": (Row(family, *SIZES[family], training=False, padded=True), ["inductor", "eager"], 1.0)
        for family in ("bert", "llama")
    },
    "gemma2-eager-attention": (Row("gemma2", 4, 2048, False, attention="eager", layers=2), ["inductor"], 1.3),
}


@pytest.fixture(scope="module")
def workers(request, tmp_path_factory):
    """For each selected row and compiler, its process and what `prepare` found."""
    lock, found = tmp_path_factory.mktemp("gpu") / "lock", {}
    context = multiprocessing.get_context("spawn")
    for name in (item.callspec.params["name"] for item in request.session.items if item.module is request.module):
        row, peers, _ = ROWS[name]
        for variant in (each for each in ("bufops", *peers) if each != "eager"):
            pool = ProcessPoolExecutor(1, context)
            found.setdefault(name, {})[variant] = pool, pool.submit(model_worker.prepare, row, variant, lock)
    wait([facts for row in found.values() for _, facts in row.values()])
    yield found
    for pool, _ in (worker for row in found.values() for worker in row.values()):
        pool.shutdown()


def remote(pool, *arguments):
    return pool.submit(model_worker.call, *arguments).result()


def check(name, row, eager, result):
    if row.training:
        # Each compiler draws its own dropout masks. The tests judge every gradient, without dropout.
        torch.testing.assert_close(result, eager.result(), rtol=0.05, atol=0)
    else:
        exact = Step(row, "eager")
        exact.model.double()
        exact.inputs = {
            key: each[-1:].double() if each.is_floating_point() else each[-1:] for key, each in exact.inputs.items()
        }
        judge.compare(name, result, eager.result(), exact.result())


@pytest.mark.parametrize("name", ROWS)
def test_model(contest, workers, name):
    row, peers, target = ROWS[name]
    pools = {variant: pool for variant, (pool, _) in workers[name].items()}
    facts = {variant: future.result() for variant, (_, future) in workers[name].items()}
    eager = Step(row, "eager")
    contenders = {variant: partial(remote, pool, "turn") for variant, pool in pools.items()}
    contenders |= {"eager": eager.turn} if "eager" in peers else {}
    details = {fact: {variant: facts[variant][fact] for variant in facts} for fact in ("peak_mb", "compile_s")}
    try:
        details["launches"] = len(remote(pools["bufops"], "kernels"))
        for turn in contenders.values():
            turn(1)  # refills the allocator
        method = {"clock": lambda turn, calls: turn(calls), "turn_ms": 60}
        contest.race(contenders, target, races=1, against=peers, details=details, **method)
    finally:
        for pool in pools.values():
            remote(pool, "rest")
    assert details["launches"], "no kernel of ours ran"
    check(name, row, eager, facts["bufops"]["result"])
    eager.rest()
