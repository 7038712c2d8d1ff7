"""Logits that a model returns through a cast or a slice, and the option that discards them."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import judge
from support.graphs import kernels_by_definition, outline, rewrites_only
from support.kernels import check_fused, kernels_run, random

CLASSES = 72


def widen(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def loss_of(logits, labels, **options):
    return F.cross_entropy(widen(logits).flatten(0, 1), labels.flatten(), **options)


def as_accelerate(x, w, labels):
    with torch.autocast(x.device.type, torch.bfloat16):
        logits = F.linear(x, w)
        loss = loss_of(logits, labels, reduction="sum") / (labels >= 0).sum()
    return loss, widen(logits)


def widened_first(x, w, labels):
    logits = widen(F.linear(x, w))
    return loss_of(logits, labels), logits


def sliced(x, w, labels):
    logits = F.linear(x, w)
    return loss_of(logits, labels), logits[:, -1]


def capped(x, w, labels):
    logits = torch.tanh(F.linear(x, w) / 4) * 4
    return loss_of(logits, labels), widen(logits)


def shifted(x, w, labels):
    logits = widen(F.linear(x, w))
    return loss_of(logits[:, :-1].contiguous(), labels[:, 1:]), logits


def smoothed(x, w, labels):
    logits = F.linear(x, w) / 2
    return loss_of(logits, labels, label_smoothing=0.1), logits


def shifted_with_z_loss(x, w, labels):
    logits = widen(F.linear(x, w))
    with torch.no_grad():
        spread = logits.amax(-1) - logits.mean(-1)
    return loss_of(logits[:, :-1], labels[:, 1:]) + 0.1 * logits.logsumexp(-1).square().mean(), logits, spread


def by_token(x, w, labels):
    logits = F.linear(x, w)
    return widen(logits).log_softmax(-1).gather(-1, labels[..., None]), logits


FORMS = [as_accelerate, widened_first, sliced, capped, shifted, smoothed, shifted_with_z_loss, by_token]


def arguments(device="cpu"):
    x, w = random(2, 35, 32, device=device, grad=True), random(CLASSES, 32, scale=0.3, device=device, grad=True)
    return x, w, torch.randint(CLASSES, (2, 35), device=device)


@pytest.mark.parametrize("fn", [as_accelerate, *(pytest.param(fn, marks=pytest.mark.slow) for fn in FORMS[1:])])
def test_the_layers_backward_runs_on_our_kernels(device, fn):
    assert "bufops_cross_entropy_mm" in check_fused(fn, arguments(device))


@pytest.mark.parametrize("fn", FORMS)
@pytest.mark.parametrize("used", [1, 2], ids=["loss", "loss_and_logits"])
def test_backward_is_handed_no_gradient_of_the_logits(fn, used, monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    args, compiled = arguments(), judge.compile_fresh(fn, "bufops", dynamic=fn is shifted and used == 1)
    with rewrites_only() as graphs, kernels_by_definition():
        got = judge.execute(lambda *args: compiled(*args)[:used], args)
    judge.verdict(fn.__name__, got, lambda *args: fn(*args)[:used], args)
    assert len(graphs) == 1  # the forward graph


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_frozen_head_keeps_no_hidden_states(device, dynamic):
    def model(x, w, labels):
        return widened_first(x.tanh(), w, labels)

    x, w, labels = arguments(device)
    args = x, w.detach(), labels
    assert "bufops_cross_entropy_mm" in check_fused(model, args, dynamic=dynamic)
    loss, _ = torch.compile(model, backend="bufops", dynamic=dynamic)(*args)
    states = loss.grad_fn.saved_tensors[0]
    assert states.shape == x.shape and not any(states.stride())


def as_they_are(x, w, labels):
    logits = F.linear(x[:, 0:], w)
    return loss_of(logits, labels), logits


@pytest.mark.parametrize("writes", [False, True])
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_frozen_head_offloads_hidden_states_that_it_is_given(device, dynamic, writes):
    x, w, labels = arguments(device)
    compiled = judge.compile_fresh(as_they_are, "bufops", dynamic=dynamic)

    def step(head, x, w, labels):
        states = x.tanh() * 2
        loss, logits = head(states, w, labels)
        if head is compiled:
            assert not any(loss.grad_fn.saved_tensors[0].stride()) and loss.grad_fn.offloaded.is_cpu
        with torch.no_grad():
            states.zero_()
            logits.mul_(0) if writes else None
        return loss

    args = x, w.detach(), labels
    with kernels_run(x.device) as names:
        got = judge.execute(partial(step, compiled), args)
    assert "bufops_cross_entropy_mm" in names
    judge.verdict("as_they_are", got, partial(step, as_they_are), args)


def discarding(fn, **settings):
    torch.compiler.reset()
    return torch.compile(
        fn, backend="bufops", options={"bufops.simulate": True, "bufops.discard_logits": True}, **settings
    )


@pytest.mark.parametrize(("fn", "dynamic"), [(as_accelerate, False), (capped, True)])
def test_discarded_logits_are_never_made(fn, dynamic):
    args, compiled = arguments(), discarding(fn, dynamic=dynamic)
    with rewrites_only() as graphs, kernels_by_definition():
        got = judge.execute(lambda *args: compiled(*args)[0], args)
        logits = compiled(*args)[1]
    judge.verdict(fn.__name__, got, lambda *args: fn(*args)[0], args)
    assert "_token_losses" in outline(graphs[0]) and "_fused_gemm" not in outline(graphs[0])
    assert (logits.shape, logits.dtype, logits.requires_grad) == ((2, 35, CLASSES), torch.float32, False)
    assert "DiscardedLogits" in repr(logits.detach().half().cpu())
    for read in (torch.argmax, lambda each: each.tolist(), lambda each: each[0], lambda each: each.numpy()):
        with pytest.raises(RuntimeError, match=r"bufops\.discard_logits"):
            read(logits)


def test_evaluation_gets_real_logits(monkeypatch):
    monkeypatch.setenv("BUFOPS_DISCARD_LOGITS", "1")
    args = arguments()
    with rewrites_only(), torch.no_grad():
        torch.testing.assert_close(discarding(capped)(*args), capped(*args), atol=0.05, rtol=0.02)


def test_a_routers_scores_are_not_discarded():
    def routed(x, w):
        scores = widen(F.linear(x, w))
        return scores.softmax(-1).topk(2).values.sum() + scores.logsumexp(-1).square().mean(), scores

    x, w, _ = arguments()
    with rewrites_only():
        torch.testing.assert_close(discarding(routed)(x, w)[1], routed(x, w)[1], atol=0.05, rtol=0.02)
