"""Whole, unmodified models: one step, with no CUDA graphs and no optimizer.

Every contender lives in a process of its own: about 3 GB of host memory and 4 GB of GPU memory each. Select fewer
rows or peers with -k on a smaller machine.
"""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, wait
from functools import partial
from typing import NamedTuple

import model_worker
import pytest
import torch
from model_worker import Row
from support import judge

SIZES = {"llama": (4, 2048), "gpt2": (16, 1024), "bert": (32, 512), "vit": (128, 197)}
STEPS = {"inference": False, "training": True}
# Each row, and its target against each peer.
ROWS = {
    **{
        f"{family}-{step}": (Row(family, *size, training), {"inductor": 1.0, "unmasked": 1.05})
        for step, training in STEPS.items()
        for family, size in SIZES.items()
    },
    **{
        f"{family}-padded": (Row(family, *SIZES[family], training=False, padded=True), {"inductor": 1.0, "eager": 1.0})
        for family in ("bert", "llama")
    },
    **{
        name: (Row("gemma2", 4, 2048, False, attention="eager", layers=2, last_token=last), {"inductor": 1.3})
        for name, last in (("gemma2-written-out", False), ("gemma2-last-token", True))
    },
}


class Worker(NamedTuple):
    pool: ProcessPoolExecutor
    prepared: object  # the future of `prepare`

    def call(self, *arguments):
        return self.pool.submit(model_worker.call, *arguments).result()


@pytest.fixture(scope="module")
def field(request, tmp_path_factory):
    """The workers, by row and variant, for the selected tests; and each row's references."""
    lock, context = tmp_path_factory.mktemp("gpu") / "lock", multiprocessing.get_context("spawn")
    selected = [item.callspec.params for item in request.session.items if item.module is request.module]
    workers = {}
    for name, variant in dict.fromkeys((each["name"], who) for each in selected for who in ("bufops", each["peer"])):
        pool = ProcessPoolExecutor(1, context)
        workers[name, variant] = Worker(pool, pool.submit(model_worker.prepare, ROWS[name][0], variant, lock))
    references = {name: model_worker.references(ROWS[name][0], lock) for name, who in workers if who == "bufops"}
    wait([worker.prepared for worker in workers.values()])
    yield workers, references
    for worker in workers.values():
        worker.pool.shutdown(wait=False)


@pytest.mark.parametrize(("name", "peer"), [(name, peer) for name, (_, peers) in ROWS.items() for peer in peers])
def test_model(contest, field, name, peer):
    (row, targets), (workers, references) = ROWS[name], field
    pair = {variant: workers[name, variant] for variant in ("bufops", peer)}
    facts = {variant: worker.prepared.result() for variant, worker in pair.items()}
    turns = {variant: partial(worker.call, "turn") for variant, worker in pair.items()}
    try:
        for turn in turns.values():
            turn(1)  # refills the allocator
        details = {"peak_mb": {variant: each["peak_mb"] for variant, each in facts.items()}}
        contest.race(turns, targets[peer], races=1, details=details, clock=lambda turn, calls: turn(calls), turn_ms=60)
        kernel_ms = pair["bufops"].call("kernel_ms")
    finally:
        for worker in pair.values():
            worker.call("rest")
    ours = sum(ms for kernel, ms in kernel_ms.items() if kernel.startswith("bufops_"))
    others = [f"{ms:.2f} {kernel[:60]}" for kernel, ms in kernel_ms.most_common() if not kernel.startswith("bufops_")]
    contest.note(
        f"{ours:.1f} of {kernel_ms.total():.1f} ms in our kernels; the largest others: {'; '.join(others[:5])}"
    )
    assert ours, "no kernel of ours ran"
    if row.training:
        # Each compiler draws its own dropout masks. The tests judge every gradient, without dropout.
        torch.testing.assert_close(facts["bufops"]["result"], references[name][0], rtol=0.05, atol=0)
    else:
        judge.compare(name, facts["bufops"]["result"], *references[name])
