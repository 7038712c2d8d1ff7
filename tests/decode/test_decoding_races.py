"""By default the kernels for token generation run only where they pass the tuner's check and win its timing."""

import pytest
import torch
from support import judge
from support.kernels import kernels_run, random

from torch_bufops.kernels.decode.attention_plan import DECODING_KERNEL
from torch_bufops.runtime import cache, timing

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("unforced")]


@pytest.fixture(params=[True, False], ids=["wins", "loses"])
def wins(request, monkeypatch, tmp_path):
    """Runs every contender once, and makes the baseline the slowest or the fastest."""

    def timer(calls):
        for call in calls.values():
            call()
        return {name: (20.0 if request.param else 5.0) if name == "baseline" else 10.0 for name in calls}

    monkeypatch.setenv("BUFOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "_entries", {})
    monkeypatch.setattr(timing, "timer_for", lambda device: timer)
    with torch._inductor.config.patch(fx_graph_cache=False), torch._functorch.config.patch(enable_autograd_cache=False):
        yield request.param


def launches_once_tuned(fn, *args):
    compiled = judge.compile_fresh(fn, "bufops")
    judge.verdict(fn.__name__, judge.execute(compiled, args), fn, args)
    with kernels_run("cpu") as names:
        judge.execute(compiled, args)
    return names


def called(q, k, v, mask):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask).flatten()


def capped(q, k, v, mask):
    return ((q @ k.mT * 0.01).tanh().masked_fill(~mask, -torch.inf).softmax(-1) @ v).flatten()


@pytest.mark.parametrize("fn", [called, capped])
def test_attention(wins, fn):
    mask = (torch.arange(1000) < 700).view(1, 1, 1, -1)
    names = launches_once_tuned(fn, random(1, 2, 1, 64), random(1, 2, 1000, 64), random(1, 2, 1000, 64), mask)
    assert (DECODING_KERNEL in names) == wins


def normalized_projection(x, gain, w, cache, positions):
    cache[:, positions] = torch.nn.functional.rms_norm(x, (512,), gain, 1e-6) @ w.T
    return cache.sum(1)


def test_matmul(wins):
    weights, positions = (random(512), random(512, 512, scale=0.05)), torch.tensor([2])
    names = launches_once_tuned(normalized_projection, random(3, 1, 512), *weights, random(3, 4, 512), positions)
    assert names == ["bufops_mm_few_rows"] * wins
