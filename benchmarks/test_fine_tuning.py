"""Fine-tuning and reinforcement learning against Inductor: whole steps, and losses with their backward pass."""

import pytest
import torch
import torch.nn.functional as F
from compiling import compiled, ours, peak_mb, random, weight, with_backward
from jobs import JOBS
from model_worker import Worker, all_prepared, measure_workers, selected_cases
from support import judge

TARGETS = {"finetune": 1.20, "lora": 1.25}
SAVED_MB = 4 * 1024
SEQUENCES, LENGTH, WIDTH, CLASSES = 16, 1024, 2048, 128256


@pytest.fixture(scope="module")
def workers(request):
    """By job and contender."""
    contenders = {"inductor": ("inductor", None), "bufops": ("bufops", None)}
    contenders["discarding"] = "bufops", {"bufops.discard_logits": True}
    jobs = dict.fromkeys(case["job"] for case in selected_cases(request) if "job" in case)
    started = {(job, name): Worker(JOBS[f"llama1b:{job}"], *each) for job in jobs for name, each in contenders.items()}
    with all_prepared(started.values()):
        yield started


def measure_steps(contest, worker, peers, target):
    """Returns our peak memory, and the peer's."""
    (peer,), kernel_ms = peers.values(), measure_workers(contest, {"bufops": worker, **peers}, target)["bufops"]
    contest.note("; ".join(f"{ms:.2f} ms {kernel[:50]}" for kernel, ms in kernel_ms.most_common(24)))
    assert "bufops_cross_entropy_mm" in kernel_ms
    torch.testing.assert_close(worker.facts["result"], peer.facts["result"], rtol=0.02, atol=0)
    return worker.facts["peak_mb"], peer.facts["peak_mb"]


@pytest.mark.parametrize("job", TARGETS)
def test_step(contest, workers, job):
    mine, theirs = measure_steps(contest, workers[job, "bufops"], {"inductor": workers[job, "inductor"]}, TARGETS[job])
    assert mine <= theirs


@pytest.mark.parametrize("job", TARGETS)
def test_step_without_logits(contest, workers, job):
    """Against our own default."""
    mine, default = measure_steps(contest, workers[job, "discarding"], {"default": workers[job, "bufops"]}, 1.0)
    assert mine <= default - SAVED_MB


def logits_of(x, w):
    logits = F.linear(x, w)
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def grpo(x, w, tokens, old, advantages, mask):
    logarithms = (logits_of(x, w) / 0.7).log_softmax(-1)
    entropy = -(logarithms.exp() * logarithms).sum(-1)
    ratio = (logarithms.gather(-1, tokens[..., None]).squeeze(-1) - old).exp()
    gain = torch.min(ratio * advantages[:, None], ratio.clamp(0.8, 1.2) * advantages[:, None]) + 0.01 * entropy
    return -((gain * mask).sum(-1) / mask.sum(-1).clamp(min=1)).mean()


def z_loss(x, w, tokens):
    logits = logits_of(x, w).flatten(0, 1)
    return F.cross_entropy(logits, tokens.flatten()) + 1e-4 * logits.logsumexp(-1).square().mean()


def distillation(x, w, teacher_x, teacher_w):
    student, teacher = ((logits_of(*each) / 2).flatten(0, 1) for each in ((x, w), (teacher_x, teacher_w)))
    return 4 * F.kl_div(student.log_softmax(-1), teacher.log_softmax(-1), reduction="batchmean", log_target=True)


def arguments(fn, sequences=SEQUENCES):
    """No token is masked, so every row costs its matmuls."""
    head = random(sequences, LENGTH, WIDTH, grad=True), weight(CLASSES, WIDTH, grad=True)
    tokens = torch.randint(CLASSES, (sequences, LENGTH), device="cuda")
    if fn is grpo:
        old = random(sequences, LENGTH).float() - 13
        return *head, tokens, old, random(sequences).float(), torch.ones_like(tokens)
    return (*head, tokens) if fn is z_loss else (*head, random(sequences, LENGTH, WIDTH), weight(CLASSES, WIDTH))


@pytest.mark.parametrize("fn", [grpo, z_loss, distillation])
def test_loss_of_statistics(contest, fn):
    ours(fn, *arguments(fn, sequences=4))  # the float64 reference of all tokens would not fit the card
    args = arguments(fn)
    calls = {name: compiled(fn, *args, backend=name) for name in ("bufops", "inductor")}
    steps = {name: with_backward(call) for name, call in calls.items()}
    for got, theirs in zip(*(judge.execute(step.func, args).results.values() for step in calls.values()), strict=True):
        assert torch.dist(got.float(), theirs.float()) <= 0.01 * theirs.float().norm()
    memory = {name: round(peak_mb(step)) for name, step in steps.items()}
    contest(steps["bufops"], {"inductor": steps["inductor"]}, 1.0, repeats=1, details={"peak_mb": memory})
    assert memory["bufops"] <= 0.3 * memory["inductor"]
