"""Linear, then cross-entropy, as people write it."""

import pytest
import torch
import torch.nn.functional as F
from support import judge
from support.graphs import rewritten, run_dynamo_passes
from support.kernels import check_fused, kernels_run, random

import torch_bufops
from torch_bufops.backend.options import Options
from torch_bufops.epilogue.rows import parse_rows
from torch_bufops.ops.losses.row_results import row_results

CLASSES = 203


def widen(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def shifted(x, w, bias, labels):
    logits = widen(F.linear(x, w))[..., :-1, :].contiguous()
    return F.cross_entropy(logits.view(-1, logits.size(-1)), labels[:, 1:].reshape(-1))


def capped(x, w, bias, labels):
    logits = 5 * torch.tanh(widen(x @ w.T + bias) / 5)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.1, reduction="sum")


def classes_second(x, w, bias, labels):
    return torch.nn.CrossEntropyLoss(ignore_index=-100)(F.linear(x, w, bias).transpose(1, 2), labels)


def token_weights(x, w, bias, labels):
    losses = F.cross_entropy(widen(F.linear(x, w)).view(-1, CLASSES), labels.view(-1), reduction="none")
    return (losses * torch.arange(len(losses), device=x.device)).sum()


def gathered(x, w, bias, labels):
    return widen(F.linear(x, w)).log_softmax(-1).gather(-1, labels.clamp_min(0).unsqueeze(-1)).squeeze(-1)


def negative_log_likelihood(x, w, bias, labels):
    flat = F.linear(x.flatten(0, 1), w)
    return F.nll_loss(
        F.log_softmax(flat.view(2, -1, CLASSES)[:, 1:].reshape(-1, CLASSES), dim=1), labels[:, 1:].flatten()
    )


def changed_in_between(x, w, bias, labels):
    hidden, targets = x.detach() * 1, labels.flatten().clone()
    logits = F.linear(hidden, w.detach(), bias).flatten(0, 1)
    hidden.mul_(2)
    targets[:3] = -100
    return F.cross_entropy(widen(logits), targets) + hidden.sum() * 0 + (x.sum() + w.sum()) * 0


def tied(x, w, bias, labels):
    return F.cross_entropy(widen(F.linear(x + w[labels.clamp_min(0)], w)).flatten(0, 1), labels.flatten())


def builtin(x, w, bias, labels):
    return F.linear_cross_entropy(x.flatten(0, 1), w, labels.flatten())


FORMS = [shifted, capped, classes_second, token_weights, gathered, negative_log_likelihood, changed_in_between, tied]
FORMS += [builtin] * hasattr(F, "linear_cross_entropy")
USE_BIAS = (capped, classes_second, changed_in_between)


def arguments(fn, device="cpu", dtype=torch.bfloat16):
    labels = torch.randint(CLASSES, (2, 35), device=device)
    labels[:, ::5] = -100
    x, w = (
        random(2, 35, 32, device=device, dtype=dtype, grad=True),
        random(CLASSES, 32, scale=0.3, device=device, dtype=dtype, grad=True),
    )
    return x, w, random(CLASSES, device=device, dtype=dtype, grad=fn in USE_BIAS), labels


def rewriting_only(calls):
    """A backend that applies the rewrite and runs the result eagerly, with the operator going through ATen."""

    def backend(module, inputs):
        run_dynamo_passes(module, Options(simulate=True, force=True))
        calls.extend(module.graph.find_nodes(op="call_function", target=row_results))
        return module

    return backend


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("fn", FORMS)
def test_spellings(fn, dynamic):
    judge.check(rewriting_only(calls := []), fn, arguments(fn), dynamic=dynamic, backward_passes=2)
    assert len(calls) == 1


def test_a_smoothing_that_changes_is_followed():
    def smoothed(x, w, labels, smoothing):
        return F.cross_entropy(widen(F.linear(x, w)).flatten(0, 1), labels.flatten(), label_smoothing=smoothing)

    x, w, _, labels = arguments(None)
    judge.check(rewriting_only(calls := []), smoothed, (x, w, labels, 0.1), (x, w, labels, 0.6), dynamic=True)
    assert [parse_rows(call.args[2]).numbers[-1] for call in calls] == [0.1, 0.6]


@pytest.mark.parametrize("fn", [shifted, capped, token_weights])
def test_on_the_kernels(device, fn):
    assert "bufops_cross_entropy_logits" in check_fused(fn, arguments(fn, device), backward_passes=2)


def test_scaled_fp16_loss_under_autocast(device):
    def scaled(x, w, bias, labels):
        return F.cross_entropy(F.linear(x, w).flatten(0, 1), labels.flatten()) * 4096

    assert check_fused(scaled, arguments(scaled, device, torch.float32), autocast=torch.float16)


def with_logits(x, w, bias, labels):
    logits = F.linear(x, w, bias)
    return F.cross_entropy(widen(logits).view(-1, CLASSES), labels.view(-1)), logits


def with_logits_and_more(x, w, bias, labels):
    logits = x @ w.T
    loss = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum") / len(x)
    loss += bias.square().mean()
    return loss, logits


def with_logits_by_token(x, w, bias, labels):
    logits = F.linear(x.flatten(0, 1), w, bias)
    return F.cross_entropy(widen(logits), labels.flatten(), reduction="none"), logits


@pytest.mark.parametrize(
    ("fn", "dtype", "options"),
    [
        (with_logits, torch.bfloat16, {"backward_passes": 2}),
        pytest.param(with_logits_and_more, torch.bfloat16, {}, marks=pytest.mark.slow),
        pytest.param(with_logits_by_token, torch.bfloat16, {"dynamic": True}, marks=pytest.mark.slow),
        pytest.param(with_logits, torch.float32, {"autocast": torch.float16}, marks=pytest.mark.slow),
    ],
)
def test_returned_logits_pass_their_gradient_on(device, fn, dtype, options):
    names = check_fused(fn, arguments(capped, device, dtype), **options)
    assert {"bufops_loss_rows", "bufops_cross_entropy_mm"} <= set(names)


@pytest.mark.parametrize("used", [0, 1], ids=["loss", "logits"])
@pytest.mark.parametrize("ignored", [False, True], ids=["labels", "no_labels"])
def test_only_one_of_loss_and_logits_is_differentiated(device, used, ignored):
    x, w, bias, labels = arguments(capped, device)
    args, compiled = (x, w, bias, labels * 0 - 100 if ignored else labels), judge.compile_fresh(with_logits, "bufops")
    with kernels_run(device) as names:
        got = judge.execute(lambda *args: compiled(*args)[used], args)
    judge.verdict("with_logits", got, lambda *args: with_logits(*args)[used], args)
    assert "bufops_cross_entropy_mm" in names


@pytest.mark.parametrize("results", [1, 2], ids=["loss", "loss_and_logits"])
def test_a_weight_stored_by_classes_gets_eagers_layout(device, results):
    def head(x, w, labels):
        logits = x @ w
        return (F.cross_entropy(widen(logits).flatten(0, 1), labels.flatten()), logits)[:results]

    x, w, _, labels = arguments(None, device)
    assert "bufops_cross_entropy_mm" in check_fused(head, (x, w.detach().T.contiguous().requires_grad_(), labels))


@pytest.mark.parametrize("label", [-5, CLASSES])
def test_a_label_out_of_range_fails_beside_returned_logits(label, monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    *tensors, labels = arguments(None)
    with pytest.raises(IndexError, match=f"target {label} is out of bounds"):
        judge.compile_fresh(with_logits, "bufops")(*tensors, labels.index_fill(1, torch.tensor(1), label))


def test_an_operand_that_changes_after_the_layer_is_read_as_it_was(device):
    def reused(x, w, bias, labels):
        hidden = x * 2
        results = with_logits(hidden.to(w.dtype, copy=hidden.dtype == torch.float64), w, bias, labels)
        return *results, hidden.add_(1)

    args = arguments(None, device, torch.float32)  # eager then saves a bfloat16 copy, so the change is legal
    assert "bufops_cross_entropy_mm" in check_fused(reused, args, autocast=torch.bfloat16)


def test_option_reaches_the_operator_and_the_report_lists_its_matmuls():
    args = arguments(shifted)
    report = torch_bufops.explain_with(shifted, {"options": {"bufops.simulate": True}}, *args)
    assert [(site.shape, site.fused) for site in report.sites] == [
        ((68, CLASSES, 32), True),
        ((68, 32, CLASSES), True),
        ((CLASSES, 32, 68), True),
    ]


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (lambda y, t: (F.cross_entropy(y, t), y), "used elsewhere too"),
        (lambda y, t: F.cross_entropy(y, t) + y.topk(2).values.sum(), "`topk` needs them"),
        (lambda y, t: F.cross_entropy(y, t) + y[1:].logsumexp(-1).sum(), "over different tokens"),
        (lambda y, t: F.cross_entropy(y, t) + y.view(CLASSES, -1).sum(), "`view` needs them"),
        (lambda y, t: F.cross_entropy(y, t) + y.log_softmax(0).sum(), "`_log_softmax` needs them"),
        (lambda y, t: F.cross_entropy(y.double(), t), "float64"),
    ],
)
def test_other_forms_get_a_reason(loss, reason):
    x, w, _, labels = arguments(None)
    with torch.no_grad():
        report, _ = rewritten(lambda x, w, t: loss(F.linear(x, w), t), x.flatten(0, 1), w, labels.flatten())
    (site,) = report.sites
    assert "the loss keeps its logits" in site.reason and reason in site.reason
