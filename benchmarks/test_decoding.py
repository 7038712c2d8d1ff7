"""Token generation against the memory's floor, against Inductor with coordinate descent, and with the host included.

The floor is a copy that moves as many bytes as a step must read: its weights, and the filled part of its cache.
"""

import importlib
import time
from functools import partial
from pathlib import Path

import pytest
import timing
import torch
import transformers
from compiling import random
from jobs import JOBS, Job, LongContextStep
from model_worker import Worker, all_prepared, measure_workers, selected_cases
from support import judge, models
from support.kernels import kernels_run

from torch_bufops.kernels.decode.attention_plan import DECODING_KERNEL
from torch_bufops.kernels.gemm.trial import plain_pass

sdpa = partial(torch.nn.functional.scaled_dot_product_attention, enable_gqa=True)
SHARES_OF_THE_FLOOR = {
    "llama1b:decode1": 0.73,
    "llama1b:decode32": 0.70,
    "llama8b:decode1": 0.85,
    "llama8b:decode32": 0.80,
}
OTHER_MODELS = {
    "qwen3": {"num_hidden_layers": 4, "hidden_size": 2560, "intermediate_size": 9728, "num_key_value_heads": 8},
    "phi3": {"num_hidden_layers": 4},
}
PROMPT, NEW_TOKENS = 128, 128


def copy_of(moved_bytes):
    source, target = torch.empty(2, moved_bytes // 32 * 4, dtype=torch.int32, device="cuda")
    return partial(target.copy_, source)


@pytest.mark.parametrize("name", SHARES_OF_THE_FLOOR)
def test_step_against_the_floor(contest, name):
    expected = JOBS[name].start().result().float()  # first, so that only one model is in memory at a time
    step = JOBS[name].start("bufops")
    result = step.result().float()
    assert torch.dist(result, expected) <= 0.1 * expected.norm()
    with kernels_run("cuda") as names:
        step()
    assert DECODING_KERNEL in names and any(each.endswith("_few_rows") for each in names)
    contest.note(f"{len(names) / step.model.config.num_hidden_layers:.1f} launches of ours for each layer")
    weights = [each.weight for each in step.model.modules() if isinstance(each, torch.nn.Linear)]
    caches = [each for layer in step.inputs["past_key_values"].layers for each in (layer.keys, layer.values)]
    moved = sum(each.nbytes for each in weights) + sum(each.nbytes for each in caches) // 2
    # The driver's copy can run far below the memory's rate, so a kernel moves the same bytes, and the faster counts.
    floors = {"floor": copy_of(moved), "floor_by_kernel": plain_pass(moved, torch.device("cuda"))}
    graphs = {peer: timing.graphed(each) for peer, each in floors.items()}
    contest.measure({"bufops": step.timed_form(), **graphs}, SHARES_OF_THE_FLOOR[name])


@pytest.fixture(scope="module")
def workers(request):
    """By family, batch and context."""
    started = {}
    for case in filter(lambda case: "family" in case, selected_cases(request)):
        family, batch, context = key = case["family"], case["batch"], case["context"]
        job = Job(family, batch, context, OTHER_MODELS[family], step=LongContextStep)
        peer = Worker(job, "inductor", {"coordinate_descent_tuning": True})
        started[key] = {"bufops": Worker(job, "bufops"), "coordinate_descent": peer}
    with all_prepared([worker for pair in started.values() for worker in pair.values()]):
        yield started


@pytest.mark.parametrize(("batch", "context"), [(4, 128), (4, 32768), (16, 4096), (64, 128), (64, 1024)])
@pytest.mark.parametrize("family", OTHER_MODELS)
def test_step_against_coordinate_descent(contest, workers, family, batch, context):
    pair = workers[family, batch, context]
    kernel_ms = measure_workers(contest, pair, 1.0)["bufops"]
    assert any(kernel.startswith("bufops_") for kernel in kernel_ms), "no kernel of ours ran"
    ours, theirs = (worker.facts["result"].float() for worker in pair.values())
    assert torch.dist(ours, theirs) <= 0.1 * theirs.norm()


@pytest.mark.parametrize(
    ("batch", "heads", "key_heads", "queries", "filled", "size"),
    [
        (32, 32, 8, 1, 4096, 64),
        (32, 32, 8, 1, 4096, 128),
        (1, 32, 8, 1, 65536, 128),
        (5, 32, 32, 1, 4096, 128),
        (16, 32, 8, 8, 4096, 128),
        (16, 8, 4, 1, 4096, 256),
    ],
)
def test_attention_against_the_floor(contest, batch, heads, key_heads, queries, filled, size):
    """Over a half-filled cache. Our time includes the mask's summary."""
    q, (k, v) = random(batch, heads, queries, size), (random(batch, key_heads, 2 * filled, size) for _ in "kv")
    mask = torch.arange(2 * filled, device="cuda") < torch.arange(filled - queries, filled, device="cuda")[:, None] + 1
    call = partial(torch.ops.bufops.attention, q, k, v, mask)
    last = q[-1:], k[-1:, :, :filled], v[-1:, :, :filled]
    exact = sdpa(*(each.double() for each in last), mask[:, :filled])
    judge.compare("attention", *(each.flatten() for each in (call()[-1:], sdpa(*last, mask[:, :filled]), exact)))
    with kernels_run("cuda") as names:
        call()
    assert DECODING_KERNEL in names
    contest(call, {"floor": copy_of((k.nbytes + v.nbytes) // 2)}, 0.85)


def synchronized_ms(fn, calls):
    """Wall time, the host's work included."""
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        fn()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) * 1000 / calls


def llama_and_prompt():
    model = models.build("llama", "cuda").eval()
    return model, models.inputs_for(model, 1, PROMPT, training=False)["input_ids"]


def test_generate_with_the_host(contest):
    def generating(backend):
        model, prompt = llama_and_prompt()
        settings = {"cache_implementation": "static", "compile_config": transformers.CompileConfig(backend=backend)}
        settings |= {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "pad_token_id": 0, "use_cache": True}
        call = partial(model.generate, prompt, attention_mask=torch.ones_like(prompt), **settings)
        for _ in range(3):  # the first compiles, and the second records CUDA graphs
            call()
        return call

    calls = {backend: generating(backend) for backend in ("bufops", "inductor")}
    with kernels_run("cuda") as names:
        calls["bufops"]()
    assert names, "no kernel of ours ran"
    contest.measure(calls, 1.35, repeats=NEW_TOKENS, clock=synchronized_ms)


def test_the_example_keeps_the_host_out_of_the_way(contest, monkeypatch):
    """Its loop against one CUDA graph of all the same steps."""
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    model, prompt = llama_and_prompt()
    generator = importlib.import_module("generate").Generator(model, prompt.shape, NEW_TOKENS, "bufops")
    generator.prepare(prompt)
    counters = [generator.count, *(layer.cumulative_length for layer in generator.cache.layers)]
    rewind = partial(torch._foreach_copy_, counters, [each.clone() for each in counters])

    @torch.no_grad()
    def all_steps():
        rewind()
        for _ in range(NEW_TOKENS - 1):
            generator.compiled(generator.last)

    contenders = {"bufops": lambda: (rewind(), generator.finish()), "device": timing.graphed(all_steps)}
    contest.measure(contenders, 1 / 1.15, repeats=NEW_TOKENS - 1, clock=synchronized_ms)
