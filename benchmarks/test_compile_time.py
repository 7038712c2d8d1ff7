"""Seconds from a fresh process to the end of the first step, and how our own passes grow with a model's depth."""

import multiprocessing
import shutil
import statistics
import time
from concurrent.futures import ProcessPoolExecutor, wait
from unittest import mock

import pytest
import torch
from jobs import JOBS, MAIN_JOBS
from support import models
from support.graphs import rewrites_only, specs_of

from torch_bufops import backend
from torch_bufops.runtime.native import library_path


class Compiled(BaseException):
    """Ends a step before it runs."""


def import_this_module():
    """A new process does that to find this function."""


def first_step_seconds(job, compiler):
    step = job.start(compiler)
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


@pytest.mark.parametrize("name", MAIN_JOBS)
def test_cold_and_warm_start(contest, name, monkeypatch, tmp_path):
    def starts(count):
        """Each compiler's seconds in each. The processes import side by side, untimed, and then run one at a time."""
        processes, imported, seconds = [], [], {compiler: [] for compiler in compilers}
        for compiler in compilers * count:
            for cache in ("TORCHINDUCTOR", "TRITON"):
                monkeypatch.setenv(f"{cache}_CACHE_DIR", str(tmp_path / compiler / cache))
            processes.append(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
            imported.append(processes[-1].submit(import_this_module))
        wait(imported)
        for compiler, process in zip(compilers * count, processes, strict=True):
            with process:  # one that is still exiting would slow the next
                seconds[compiler].append(process.submit(first_step_seconds, JOBS[name], compiler).result())
        return seconds["bufops"], seconds["inductor"]

    # Who goes first differs between jobs, so that jobs that run side by side do not all autotune at once.
    compilers = ("bufops", "inductor") if list(MAIN_JOBS).index(name) % 4 < 2 else ("inductor", "bufops")
    shutil.copytree(library_path().parent, tmp_path / "native")  # built once, on first import
    monkeypatch.setenv("BUFOPS_CACHE_DIR", str(tmp_path))
    cold, warm = zip(*starts(2), strict=True)
    assert any(tmp_path.glob("tuning/*")), "no kernel of ours was tried"
    if warm[0] > 1.2 * warm[1]:  # as in a comparison, a miss is run again
        warm = [statistics.median([first, *more]) for first, more in zip(warm, starts(contest.runs - 1), strict=True)]
    for kind, (ours, theirs), target in (("cold", cold, 1.3), ("warm", warm, 1.2)):
        verdict = f"{ours / theirs:.2f}x (target {target}, {'met' if ours <= target * theirs else 'MISSED'})"
        contest.note(f"{kind}: {ours:.1f} s against Inductor's {theirs:.1f} s: {verdict}")
    assert cold[0] <= 2 * cold[1] and warm[0] <= 1.2 * warm[1]


def seconds_in_our_passes(layers):
    """For a training step of a narrow Llama; also its distinct specs."""
    sizes = {"hidden_size": 512, "intermediate_size": 256, "vocab_size": 512, "num_attention_heads": 8}
    model = models.build("llama", "cpu", num_hidden_layers=layers, **sizes).train()
    spent = []

    def timed(function):
        def run(*args, **kwargs):
            start = time.process_time()
            result = function(*args, **kwargs)
            spent.append(time.process_time() - start)
            return result

        return run

    def compile_only(module, inputs):
        backend.bufops(module, inputs, options={"bufops.simulate": True})
        raise Compiled

    with (
        rewrites_only() as graphs,
        backend.inductor.every_pass_runs(),
        mock.patch.object(backend.Editor, "finish", timed(backend.Editor.finish)),
        mock.patch.multiple(backend, Editor=timed(backend.Editor), run_stage=timed(backend.run_stage)),
        pytest.raises(Compiled),
    ):
        torch.compiler.reset()
        torch.compile(model, backend=compile_only, fullgraph=True)(**models.inputs_for(model, 1, 16, training=True))
    return sum(spent), {spec for graph in graphs for spec in specs_of(graph).split("\n\n")}


def test_ten_times_the_layers(record_property):
    """This needs no GPU."""
    seconds_in_our_passes(1)  # imports, and compiles attention
    # Three times each, as a comparison is run: a full garbage collection may fall inside a pass.
    runs = [[seconds_in_our_passes(layers) for layers in (4, 40)] for _ in range(3)]
    few, many = (statistics.median(seconds for seconds, _ in depth) for depth in zip(*runs, strict=True))
    (_, few_specs), (_, many_specs) = runs[0]
    record_property("note", f"{few:.2f} s for 4 layers, {many:.2f} s for 40: {many / few:.1f}x (target 12)")
    assert many_specs == few_specs and len(few_specs) > 4
    assert many <= 12 * few
