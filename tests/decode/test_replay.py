"""Under `mode="reduce-overhead"`, a decoding step is replayed as a plain CUDA graph."""

import weakref
from unittest import mock

import pytest
import torch
import transformers
from support import models
from support.graphs import kernels_by_definition, rewrites_only
from support.kernels import random

from torch_bufops.backend import replay

SMALL = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 1, "pad_token_id": 0}
SMALL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}


@pytest.fixture
def captures(device, monkeypatch):
    """Counts the recordings. On the CPU, a replay calls the step again on the tensors that it was recorded with."""

    def called_again(call, device):
        results = []
        return lambda: results.__setitem__(slice(None), call()), results

    monkeypatch.setattr(replay, "_captured", mock.Mock(wraps=called_again if device == "cpu" else replay._captured))
    if device == "cuda":
        yield replay._captured
        return
    monkeypatch.setattr(replay, "_stream_for", lambda device: "the only stream")
    with rewrites_only(), kernels_by_definition():
        yield replay._captured


def graphed(fn, **options):
    torch.compiler.reset()
    return torch.compile(fn, backend="bufops", options={"triton.cudagraphs": True, **options}, dynamic=False)


def step(cache, position, x):
    cache.index_copy_(0, position, x * 2)
    return cache.sum(0)


def test_steps_see_new_inputs_and_new_caches(device, captures):
    compiled, results, wanted = graphed(step), [], []
    caches = torch.zeros(2, 2, 6, 8, device=device)
    for position in range(6):
        for ours, eagers in zip(*caches, strict=True):
            at, x = torch.tensor([position], device=device), torch.randn(9, 3, device=device)[1:, 1][None]
            version = ours._version
            results.append(compiled(ours, at, x))
            assert ours._version > version
            wanted.append(step(eagers, at, x))
    torch.testing.assert_close([results, caches[0]], [wanted, caches[1]])
    assert captures.call_count == 2


def test_random_numbers_differ_between_steps(device, captures):
    compiled = graphed(lambda count: torch.rand(64, device=count.device) * count.add_(1).sign())
    count = torch.zeros(1, device=device)
    with torch.inference_mode():
        draws = [tuple(compiled(count).tolist()) for _ in range(5)]
    assert len(set(draws)) == 5 and count == 5 and captures.call_count == 1


@pytest.mark.gpu
def test_a_recording_keeps_no_cache_alive_and_fits_in_the_callers_own():
    compiled, at, x = graphed(step), torch.tensor([0], device="cuda"), torch.ones(1, 8, device="cuda")
    cache, outer = torch.zeros(6, 8, device="cuda"), torch.cuda.CUDAGraph()
    for _ in range(3):
        compiled(cache, at, x)
    with torch.cuda.graph(outer):
        total = compiled(cache, at, x)
    at += 1
    outer.replay()
    assert total.tolist() == [4] * 8
    cache = weakref.ref(cache)
    assert cache() is None


def writes_nothing(cache, x):
    return cache * x


def returns_its_cache(cache, x):
    return cache.add_(x)[0]


def returns_two_views(cache, x):
    return (y := cache.add_(x) * 2), y[0]


def selects_by_mask(cache, x):
    cache[x[:, 0] > 0] = x[0]
    return cache * 2


@pytest.mark.parametrize("fn", [writes_nothing, returns_its_cache, returns_two_views, selects_by_mask])
def test_other_graphs_stay_with_inductor(device, captures, fn):
    compiled, (cache, x) = graphed(fn), random(2, 4, 8, device=device).unbind()
    cache, eagers = cache.clone(), cache.clone()
    for _ in range(3):
        torch.testing.assert_close(compiled(cache, x), fn(eagers, x))
    assert not captures.called


def test_a_step_with_gradients_stays_with_inductor(device, captures):
    compiled, count = graphed(lambda count, w: w * count.add_(1).sign()), torch.zeros(4, device=device)
    w = torch.ones(4, device=device, requires_grad=True)
    for _ in range(3):
        assert torch.autograd.grad(compiled(count, w).sum(), w)[0].tolist() == [1] * 4
    assert not captures.called


@pytest.mark.parametrize(
    ("family", "sizes"),
    [("llama", {}), pytest.param("qwen3_moe", {"num_experts": 8, "num_experts_per_tok": 2}, marks=pytest.mark.slow)],
)
def test_generate(device, captures, family, sizes):
    model, tokens = models.build(family, device, **SMALL, **sizes).eval(), {}
    prompt = models.inputs_for(model, 2, 8, training=False)["input_ids"]
    settings = {"cache_implementation": "static", "use_cache": True, "min_new_tokens": 8, "max_new_tokens": 8}
    for skip in ("", "replay_decoding_steps"):
        torch.compiler.reset()
        options = {"triton.cudagraphs": True, "bufops.skip": skip}
        config = transformers.CompileConfig(backend="bufops", mode=None, options=options)
        config._compile_all_devices = True
        tokens[skip] = model.generate(prompt, attention_mask=torch.ones_like(prompt), compile_config=config, **settings)
        assert captures.call_count == 1
    assert torch.equal(*tokens.values())
