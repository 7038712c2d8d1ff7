"""Losses other than a plain cross-entropy: any steps on the logits, and any use of a row's statistics."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import judge
from support.graphs import kernels_by_definition, run_dynamo_passes
from support.kernels import check_fused, random

from torch_bufops.backend.options import Options
from torch_bufops.ops.linear_cross_entropy import _as_program as as_program
from torch_bufops.ops.losses import chunks
from torch_bufops.ops.losses.rehearsal import templates_of
from torch_bufops.ops.losses.row_results import row_results
from torch_bufops.ops.losses.token_losses import Stage, evaluate
from torch_bufops.runtime import launch, tuning
from torch_bufops.toolchain.origin import note_on

BATCH, LENGTH, WIDTH, CLASSES = 2, 45, 32, 203
slow = pytest.mark.slow


def widen(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def likelihood(logits, labels, **options):
    return F.cross_entropy(widen(logits).flatten(0, 1), labels.flatten(), **options)


def picked(values, tokens):
    return values.gather(-1, tokens[..., None]).squeeze(-1)


def temperature(x, w, labels):
    return likelihood(F.linear(x, w).div_(0.7), labels)


def sigmoid_cap(x, w, labels):
    return likelihood(30 * torch.sigmoid(widen(F.linear(x, w)) / 7.5), labels)


def cut_vocabulary(x, w, bias, labels):
    return likelihood((F.linear(x, w) + bias)[:, :-1, :150], labels[:, 1:].clamp(max=149))


def masked_classes(x, w, tokens):
    is_banned = torch.arange(CLASSES, device=x.device) % 7 == 3
    return likelihood(F.linear(x, w).masked_fill(is_banned, -torch.inf), tokens - (tokens % 7 == 3).long())


def mask_for_each_token(x, w, tokens, shares):
    is_allowed = (shares > 0.5 / CLASSES).scatter(-1, tokens[..., None], True)
    return likelihood(torch.where(is_allowed, F.linear(x, w), -torch.inf), tokens)


def float32_bias(x, w, wide_bias, labels):
    return likelihood(widen(F.linear(x, w)) + wide_bias, labels)


def learned_temperature(x, w, scale, labels):
    return likelihood(widen(F.linear(x, w)) * scale.exp(), labels)


def class_weights(x, w, labels, shares):
    return likelihood(F.linear(x, w), labels, weight=widen(shares[0, 0]) + 0.01)


def smoothed_class_weights(x, w, labels, shares):
    return likelihood(F.linear(x, w), labels, weight=widen(shares[0, 0]) + 0.01, label_smoothing=0.2)


def probabilities(x, w, shares):
    return F.cross_entropy(widen(F.linear(x, w)).flatten(0, 1), shares.flatten(0, 1), label_smoothing=0.1)


def lora_on_the_head(x, frozen, down, up, labels):
    return likelihood(F.linear(x, frozen) + F.linear(F.linear(x, down), up) * 2, labels)


def z_loss(x, w, labels):
    logits = widen(F.linear(x, w))
    return likelihood(logits, labels) + 0.05 * logits.logsumexp(-1).square().mean()


def by_hand(x, w, tokens, mask):
    logits = widen(x @ w.T)
    shifted = logits - logits.amax(-1, keepdim=True)
    return ((shifted.exp().sum(-1).log() - picked(shifted, tokens)) * mask).sum() / mask.sum()


def indexed(x, w, tokens):
    logarithms = widen(F.linear(x, w)).flatten(0, 1).log_softmax(-1)
    return -logarithms[torch.arange(tokens.numel(), device=x.device), tokens.flatten() - 100].mean()


def margins(x, w, tokens):
    logits = F.hardtanh(widen(F.linear(x, w)), -3, 3)
    gaps = logits.take_along_dim(tokens[..., None], -1)[..., 0] - logits.logsumexp(-1)
    return (F.softplus(gaps + 5, 2) - F.logsigmoid(gaps)).mean()


def jensen_shannon(x, w, frozen):
    student, teacher = (widen(F.linear(x, each)).log_softmax(-1) for each in (w, frozen))
    mixture = torch.logaddexp(student, teacher) - 0.693
    return sum(F.kl_div(mixture, each, reduction="sum", log_target=True) for each in (student, teacher))


def normalized(x, w, labels):
    logits = F.gelu(widen(torch.einsum("btd, vd -> btv", x, w)))
    return likelihood(9 * logits / logits.norm(dim=-1, keepdim=True), labels) + logits.var(-1).mean()


def contracted(x, w, labels):
    return likelihood(F.gelu(torch.einsum("...d,dv->...v", x, w.T), approximate="tanh"), labels)


def looped_totals(x, w, tokens):
    logits = widen(F.linear(x, w))[:, :-1] / 0.7
    return (picked(logits, tokens[:, 1:]) - torch.stack([each.logsumexp(-1) for each in logits])).exp().mean()


def looped(x, w, tokens, mask):
    iterations = zip(F.linear(x, w), tokens, strict=True)
    return (torch.stack([picked(widen(logits).log_softmax(-1), own) for logits, own in iterations]) * mask).sum()


def focal(x, w, tokens):
    chance = picked(widen(F.linear(x, w)).softmax(-1), tokens)
    return (-((1 - chance) ** 2) * chance.log()).mean()


def grpo(x, w, tokens, old, mask):
    logits = widen(F.linear(x, w)) / 0.7
    logarithms = picked(logits, tokens) - logits.logsumexp(-1)
    entropy = -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)
    ratio, advantages = (logarithms - logarithms.detach() + old / 4).exp(), old.mean(-1, keepdim=True).sign()
    drift = old - 5 - logarithms
    losses = -torch.min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages) + 0.04 * (drift.exp() - drift - 1)
    return (((losses - 0.1 * entropy) * mask).sum(-1) / mask.sum(-1).clamp(min=1)).mean()


def logged_metrics(x, w, labels):
    logits = widen(F.linear(x, w))
    with torch.no_grad():
        entropy = torch.distributions.Categorical(logits=logits, validate_args=False).entropy().mean()
    return likelihood(logits, labels), entropy


def accuracy(x, w, labels):
    logits = F.linear(x.round(), (w * 4).round() + (w - w.detach()))  # exact, so that ties fall as in eager
    return likelihood(logits, labels) + (x * 0).sum(), logits.argmax(-1)


def preferences(x, w, frozen, tokens, mask):
    ours = (picked(widen(F.linear(x, w)).log_softmax(-1), tokens) * mask).sum(-1)
    with torch.no_grad():
        theirs = (picked(widen(F.linear(x, frozen)).log_softmax(-1), tokens) * mask).sum(-1)
    return -F.logsigmoid(0.01 * (ours - theirs)).mean()


def frozen_head(x, frozen, tokens):
    return picked(widen(F.linear(x, frozen)).log_softmax(-1), tokens).cumsum(-1)


def distillation(x, w, frozen, labels):
    student = widen(F.linear(x, w))
    with torch.no_grad():
        teacher = widen(F.linear(x[..., :16], frozen[:, :16])).div(2).softmax(-1)
    soft = F.kl_div((student / 2).log_softmax(-1).flatten(0, 1), teacher.flatten(0, 1), reduction="batchmean")
    return 4 * soft + 0.5 * likelihood(student, labels)


def reverse_divergence(x, w, frozen, mask):
    student, teacher = (widen(F.linear(x, each)).log_softmax(-1) for each in (w, frozen))
    return torch.where(mask > 0, (student.exp() * (student - teacher)).sum(-1), 0).sum()


def two_returned_losses(x, w, labels):
    logits = widen(F.linear(x, w))
    return likelihood(logits, labels), logits.logsumexp(-1).square().mean()


EXPECTED = [
    temperature,
    sigmoid_cap,
    cut_vocabulary,
    masked_classes,
    mask_for_each_token,
    float32_bias,
    z_loss,
    by_hand,
]
EXPECTED += [learned_temperature, class_weights, smoothed_class_weights, probabilities, lora_on_the_head, focal, grpo]
EXPECTED += [normalized, contracted, looped_totals, looped]
EXPECTED += [indexed, margins, jensen_shannon, logged_metrics, accuracy, distillation, reverse_divergence]
WAYS = {fn: ["expected"] for fn in EXPECTED}
WAYS |= {preferences: ["kept", "recomputed"], frozen_head: ["by_token"], two_returned_losses: ["kept"]}


def arguments(fn, device="cpu", length=LENGTH):
    def normal(*shape, scale=1.0, grad=True, dtype=torch.bfloat16):
        return random(*shape, scale=scale, device=device, grad=grad, dtype=dtype)

    tokens, mask = (
        torch.randint(CLASSES, (BATCH, length), device=device),
        torch.rand(BATCH, length, device=device) < 0.6,
    )
    known = {"x": normal(BATCH, length, WIDTH), "tokens": tokens, "labels": tokens.masked_fill(~mask, -100)}
    known |= {"w": normal(CLASSES, WIDTH, scale=0.3), "frozen": normal(CLASSES, WIDTH, scale=0.3, grad=False)}
    known |= {"bias": normal(CLASSES), "wide_bias": normal(CLASSES, dtype=torch.float32), "mask": mask.long()}
    known |= {"down": normal(8, WIDTH, scale=0.2), "up": normal(CLASSES, 8, scale=0.2)}
    known |= {"scale": normal(1, scale=0.2, dtype=torch.float32)}
    known |= {"old": normal(BATCH, length, grad=False, dtype=torch.float32)}
    known |= {"shares": normal(BATCH, length, CLASSES, grad=False, dtype=torch.float32).softmax(-1)}
    return [known[name] for name in fn.__code__.co_varnames[: fn.__code__.co_argcount]]


def ways_and_notes(fn, *calls, dynamic=False, **options):
    """Judges `fn` after the rewrite alone, with kernels replaced by their definitions."""
    ways, notes = [], []

    def backend(module, inputs):
        run_dynamo_passes(module, Options(**{"simulate": True, "force": True} | options))
        ways.extend(call.args[3] for call in module.graph.find_nodes(op="call_function", target=row_results))
        notes.extend(filter(None, map(note_on, module.graph.nodes)))
        return module

    with kernels_by_definition():
        judge.check(backend, fn, *calls, dynamic=dynamic, backward_passes=2)
    return ways, notes


@pytest.fixture(autouse=True)
def several_chunks(monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 64)
    monkeypatch.setattr(chunks, "CHUNK_CLASSES", 1)


@pytest.mark.parametrize("fn", WAYS)
def test_no_logits_are_left(fn):
    assert ways_and_notes(fn, arguments(fn)) == (WAYS[fn], [])


@pytest.mark.parametrize("fn", [pytest.param(fn, marks=[slow] * (fn is not grpo)) for fn in WAYS])
def test_lengths_change(fn):
    graphs = 2 if fn in (probabilities, margins) else 1  # PyTorch's own operators fix a size there
    assert ways_and_notes(fn, arguments(fn), arguments(fn, length=39), dynamic=True) == (WAYS[fn] * graphs, [])


@pytest.mark.parametrize("fn", [pytest.param(fn, marks=[slow] * (fn not in (z_loss, grpo))) for fn in WAYS])
def test_on_the_kernels(device, fn):
    assert {"bufops_cross_entropy_logits", "bufops_cross_entropy_mm"} <= set(check_fused(fn, arguments(fn, device)))


@pytest.mark.parametrize("fn", [temperature, z_loss, grpo, distillation])
def test_few_tokens_keep_their_logits(fn):
    assert ways_and_notes(fn, arguments(fn, length=6)) == (["kept"], [])


@pytest.mark.parametrize("fn", [preferences, two_returned_losses])
def test_the_option_spends_a_fourth_matmul(fn):
    assert set(ways_and_notes(fn, arguments(fn), discard_logits=True)[0]) == {"recomputed"}


def test_by_default_no_fourth_matmul_is_spent(monkeypatch):
    def entropies(x, w):
        logarithms = widen(F.linear(x, w)).log_softmax(-1)
        return (logarithms.exp() * logarithms).sum(-1)

    monkeypatch.setattr("torch_bufops.backend.passes.loss.regions.MIN_LOGITS", 1)
    ways, (note,) = ways_and_notes(entropies, arguments(entropies), force=False)
    assert not ways and "bufops.discard_logits" in note


def test_float16_gradients_wait_for_the_loss_scale():
    def scaled(x, w, tokens):
        return (picked(widen(F.linear(x, w)).log_softmax(-1), tokens) * 1000).mean() / 1000

    x, w, tokens = arguments(scaled)
    assert ways_and_notes(scaled, [each.detach().half().requires_grad_() for each in (x, w)] + [tokens])[0] == ["kept"]


def test_a_float32_bias_keeps_its_precision_beside_float16():
    x, w, *rest = arguments(float32_bias)
    assert ways_and_notes(float32_bias, [each.detach().half().requires_grad_() for each in (x, w)] + rest)[0]


@pytest.mark.parametrize(
    "iteration",
    [
        lambda logits, tokens, place: picked(logits[place].log_softmax(-1), tokens[1 - place]),
        lambda logits, tokens, place: picked(logits[1 - place].log_softmax(-1), tokens[place]),
        lambda logits, tokens, place: picked((logits[place] * (place + 1)).log_softmax(-1), tokens[place]),
        lambda logits, tokens, place: picked(logits[place, 5:].log_softmax(-1), tokens[place, :-5]),
        lambda logits, tokens, place: picked(
            (logits[place] * tokens[0, :, None].sign()).log_softmax(-1), tokens[place]
        ),
    ],
)
def test_loops_whose_iterations_differ_keep_their_logits(iteration):
    def stacked(x, w, tokens):
        logits = widen(F.linear(x, w))
        return torch.stack([iteration(logits, tokens, place) for place in range(BATCH)])

    ways, notes = ways_and_notes(stacked, arguments(stacked))
    assert notes and not ways


def test_kernels_are_known_ahead_of_the_call():
    x, w, labels = arguments(z_loss)
    program, operands = as_program(x, w, labels, None, {})
    meta, weights = [each.detach().to("meta") for each in operands], [torch.ones(labels.numel(), device="meta")]
    templates = templates_of(x.device, lambda op: evaluate(program, Stage.WHOLE, meta, [0, 1], weights, op=op))
    foreseen = {each.specialization for template in templates for each in tuning.launches_needed(template)}
    with mock.patch.object(launch, "run", wraps=launch.run) as run:
        torch.ops.bufops.linear_cross_entropy(x, w, labels)
    assert {each.specialization for call in run.call_args_list for each in call.args[1]} <= foreseen
