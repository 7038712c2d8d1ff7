"""Small dropout masks are Inductor's for the same seed. Large ones take four draws from each random number."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import judge, kernels
from support.graphs import outline, rewritten
from support.kernels import kernels_run
from torch.utils.checkpoint import checkpoint


@pytest.fixture
def random(device):
    return partial(kernels.random, device=device)


def two_layers(x, w, stream):
    """Each result is zero just where its mask is. The first dropout makes the seeds of all."""
    first = stream + F.dropout(F.linear(F.dropout(x, 0.1), w).sigmoid() + 1, 0.1)
    return first, F.dropout(F.linear(first, w.T).sigmoid() + 1, 0.5)


def test_results_and_gradients_are_inductors(random):
    args, runs = (random(2, 350, 32, grad=True), random(208, 32, grad=True), random(2, 350, 208) * 0), []
    for backend in ("inductor", "bufops"):
        compiled = judge.compile_fresh(two_layers, backend)
        torch.manual_seed(1)
        with kernels_run(args[0].device) as names:
            runs.append(judge.execute(compiled, args).results)
    assert all("dropout" in name for name in names[:2]) and len(names) > 2
    torch.testing.assert_close(*(run["output 0"] for run in runs), rtol=2**-6, atol=0)
    for label, theirs in runs[0].items():
        ours = runs[1][label]
        assert not label.startswith("output") or (torch.equal(ours == 0, theirs == 0) and (theirs == 0).any()), label
        assert (ours - theirs).float().norm() <= 2**-6 * theirs.float().norm(), label


def dropped(x, w, probability):
    """Zero just where its mask is."""
    return F.dropout(F.linear(x, w).sigmoid() + 1, probability)


def dropped_twice(x, w):
    return dropped(x, w, 0.1), dropped(x, w * 2, 0.1)


def dropped_twice_in_a_checkpoint(x, w):
    return checkpoint(dropped_twice, x, w, use_reentrant=False)


@pytest.mark.parametrize("fn", [dropped_twice, dropped_twice_in_a_checkpoint])
def test_large_masks_are_independent_and_the_same_in_backward(random, fn):
    x, w = random(1024, 32, grad=True), random(1024, 32, scale=0.1)
    compiled = judge.compile_fresh(fn, "bufops")
    torch.manual_seed(1)
    with kernels_run(x.device) as names:
        results = compiled(x, w)
    assert any("dropout" in name for name in names)
    first, second, later = ((each != 0).float() for each in (*results, compiled(x, w)[0]))
    torch.manual_seed(1)
    assert torch.equal(compiled(x, w)[0], results[0])
    torch.testing.assert_close(first.view(-1, 4).mean(0).cpu(), torch.full((4,), 0.9), rtol=0, atol=0.003)
    for other in (second, later, first.roll(1, 0), *(first.roll(shift, 1) for shift in (1, 2, 3, 4))):
        assert (first * other).mean().item() == pytest.approx(0.81, abs=0.003)
    exact = x.detach().double().requires_grad_()
    (dropped(exact, w.double(), 0) * first / 0.9 + dropped(exact, 2 * w.double(), 0) * second / 0.9).sum().backward()
    sum(each.float().sum() for each in results).backward()
    assert torch.dist(x.grad.double(), exact.grad) <= 2**-6 * exact.grad.norm()


@pytest.mark.parametrize(
    ("columns", "probability", "options", "is_packed"),
    [
        (1024, 0.1, {}, True),
        (1024, 1e-4, {}, False),
        (1026, 0.1, {}, False),
        (512, 0.1, {}, False),
        (1024, 0.1, {"fallback_random": True}, False),
        (1024, 0.1, {"bufops.skip": "pack_dropout_draws"}, False),
    ],
)
def test_which_masks_share_their_numbers(columns, probability, options, is_packed):
    x, w = kernels.random(1024, 32, device="cpu", grad=True), kernels.random(columns, 32, device="cpu")
    _, (forward, _) = rewritten(lambda x, w: dropped(x, w, probability), x, w, **options)
    assert ("inductor_randint" in outline(forward)) == is_packed
