"""The jobs of `jobs.py` under our backend, against their peers. Select fewer with -k on a smaller machine."""

from dataclasses import replace

import gpu_lock
import pytest
import torch
from jobs import JOBS, MAIN_JOBS, DecodingStep, DenoisingStep, FineTuningStep
from model_worker import Worker, all_prepared, measure_workers, selected_cases
from support import judge

TARGETS = {
    **{name: {"inductor": 1.0} for name in JOBS if JOBS[name].step is not FineTuningStep},
    **{name: {"unmasked": 1.0} for name in JOBS if "_body" in name},
    **{name: {"inductor": 1.12} for name, job in JOBS.items() if job.step is DenoisingStep},
    "flux:infer": {"inductor": 1.11},
    "packed:train": {"inductor": 1.3},
    "llama8b_body:infer": {"unmasked": 1.08},
    "llama8b_body:train": {"unmasked": 1.06},
    "moe_body:infer": {"unmasked": 1.4},
    "moe_body:train": {"unmasked": 1.3},
    "moe:decode1": {"inductor": 2.0},
    **{name: {"inductor": 1.0, "unmasked": 1.05} for name in MAIN_JOBS},
    **{name: {"inductor": 1.0, "unmasked": 1.22} for name in ("gpt2:train", "bert:train")},
    **{name: {"inductor": 1.0, "eager": 1.0} for name in ("bert:padded", "llama1b:padded")},
    **{name: {"inductor": 1.3} for name in ("gemma2:infer", "gemma2:prefill")},
}
OTHER_TRITON = "other_triton"


def start(name, contender, triton_folder):
    job = JOBS[name]
    match contender:
        case "unmasked":
            return Worker(replace(job, attention="unmasked"), "inductor")
        case "eager":
            return Worker(job, None)
        case "other_triton":
            return Worker(job, "bufops", triton_folder=triton_folder)
    return Worker(job, contender)


def references(job):
    """Eager's result and, where it can be held to the numerics rule, that of the last example in float64."""
    eager = job.start()
    with gpu_lock.alone():
        results = [eager.result()]
        if not (job.trains or job.step in (DecodingStep, DenoisingStep) or job.family == "qwen3_moe"):
            eager.model.double()
            eager.inputs = {key: last_example(each) for key, each in eager.inputs.items()}
            results.append(eager.result())
        del eager
        torch.cuda.empty_cache()
    return results


def last_example(value):
    if not torch.is_tensor(value):
        return value
    return value[-1:].double() if value.is_floating_point() else value[-1:]


@pytest.fixture(scope="module")
def prepared(request):
    """The workers of the selected tests, by job and contender; and each job's references."""
    folder = request.config.getoption("--other-triton")
    cases = [(case["name"], case.get("peer", OTHER_TRITON)) for case in selected_cases(request)]
    wanted = [(name, who) for name, peer in cases if folder or peer != OTHER_TRITON for who in ("bufops", peer)]
    workers = {key: start(*key, folder) for key in dict.fromkeys(wanted)}
    expected = {name: references(JOBS[name]) for name, who in workers if who == "bufops"}
    with all_prepared(workers.values()):
        yield workers, expected


def measure_and_check(contest, name, workers, target, expected, **details):
    kernel_ms = measure_workers(contest, workers, target, **details)["bufops"]
    ours = sum(ms for kernel, ms in kernel_ms.items() if kernel.startswith("bufops_"))
    others = [f"{ms:.2f} {kernel[:60]}" for kernel, ms in kernel_ms.most_common() if not kernel.startswith("bufops_")]
    contest.note(
        f"{ours:.1f} of {kernel_ms.total():.1f} ms in our kernels; the largest others: {'; '.join(others[:5])}"
    )
    assert ours or JOBS[name].step is DecodingStep, "no kernel of ours ran"  # so few rows may all stay with cuBLAS
    result = workers["bufops"].facts["result"]
    if JOBS[name].trains:
        # Each compiler draws its own dropout masks. The tests judge every gradient, without dropout.
        torch.testing.assert_close(result, expected[0], rtol=0.05, atol=0)
    elif len(expected) == 1:
        assert torch.dist(result.float(), expected[0].float()) <= 0.1 * expected[0].float().norm()
    else:
        judge.compare(name, result, *expected)


@pytest.mark.parametrize(("name", "peer"), [(name, peer) for name, peers in TARGETS.items() for peer in peers])
def test_model(contest, prepared, name, peer):
    workers, expected = prepared
    pair = {who: workers[name, who] for who in ("bufops", peer)}
    measure_and_check(contest, name, pair, TARGETS[name][peer], expected[name])
    if JOBS[name].attention == "flex":  # Inductor's kernel holds no float32 sums, so ours may only below the peak
        assert pair["bufops"].facts["peak_mb"] <= pair[peer].facts["peak_mb"]


@pytest.mark.skipif("not config.getoption('--other-triton')", reason="needs --other-triton")
@pytest.mark.parametrize("name", ["llama1b:train", "gpt2:train"])
def test_other_triton(contest, prepared, name):
    """Our backend on that release, against our backend on the installed one."""
    workers, expected = prepared
    pair = {"bufops": workers[name, OTHER_TRITON], "installed": workers[name, "bufops"]}
    versions = {who: worker.facts["triton"] for who, worker in pair.items()}
    assert len(set(versions.values())) == 2, versions
    measure_and_check(contest, name, pair, 0.98, expected[name], triton=versions)
