"""`torch.ops.bufops.gemm_softmax` and `torch.ops.bufops.linear_cross_entropy`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import judge
from support.kernels import check_fused, kernels_run, random

from torch_bufops.ops.losses import chunks

gemm_softmax, linear_cross_entropy = torch.ops.bufops.gemm_softmax, torch.ops.bufops.linear_cross_entropy


def softmax_by_hand(a, b, bias=None, *, scale=1.0, log=False):
    return (torch.log_softmax if log else torch.softmax)(scale * (a @ b) + (0 if bias is None else bias), -1)


def loss_by_hand(x, weight, target, bias=None, *, softcap=None, **options):
    logits = F.linear(x, weight, bias).to(torch.promote_types(x.dtype, torch.float32))
    logits = softcap * (logits / softcap).tanh() if softcap else logits
    losses = F.cross_entropy(logits.flatten(0, -2), target.flatten(), **options)
    return losses.view(target.shape) if losses.dim() else losses


def judge_op(op, by_hand, args, **options):
    with kernels_run(args[0].device) as names:
        got = judge.execute(partial(op, **options), args, backward_passes=2)
    judge.verdict(op.__name__, got, partial(by_hand, **options), args, backward_passes=2)
    return names


def classifier(device, tokens=(2, 35), classes=203, grad=True, dtype=torch.bfloat16):
    make = partial(random, device=device, grad=grad, dtype=dtype)
    target = torch.randint(classes, tokens, device=device)
    target[..., ::4] = -100
    return [make(*tokens, 32), make(classes, 32, scale=0.3), target, make(classes)]


@pytest.mark.parametrize(("columns", "log"), [(40, False), (200, True), (301, False), (520, True)])
def test_gemm_softmax(device, columns, log):
    args = [random(*shape, device=device, grad=True) for shape in ((2, 35, 32), (2, 32, columns), (columns,))]
    names = judge_op(gemm_softmax, softmax_by_hand, args, scale=0.25, log=log)
    assert names[0].startswith("bufops_gemm_log_softmax" if log else "bufops_gemm_softmax")
    assert names[0].endswith("_statistics") == (columns > 256)


@pytest.mark.parametrize("columns", [40, 301])
def test_gemm_softmax_at_extremes(device, columns):
    a, b, bias = (
        random(35, 32, device=device).round(),
        random(32, columns, device=device).round(),
        random(35, columns, device=device),
    )
    bias[0], bias[1, :-1], bias[2] = -torch.inf, -torch.inf, torch.finfo(bias.dtype).min
    assert judge_op(gemm_softmax, softmax_by_hand, [a, b, bias])
    assert judge_op(gemm_softmax, softmax_by_hand, [a, b], scale=-3e12)


def test_backend_fuses_gemm_softmax_like_plain_code(device):
    names = check_fused(
        lambda a, b: gemm_softmax(a, b, scale=0.5) * 2, (random(35, 32, device=device), random(32, 40, device=device))
    )
    assert any(name.startswith("bufops_mm") and "softmax" in name for name in names)


@pytest.mark.parametrize(
    "options",
    [{}, {"reduction": "none"}, {"reduction": "sum", "label_smoothing": 0.1, "softcap": 5.0}],
    ids=str,
)
def test_loss_over_several_chunks(device, options, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_TOKENS", 64)
    monkeypatch.setattr(chunks, "CHUNK_CLASSES", 1)
    names = judge_op(linear_cross_entropy, loss_by_hand, classifier(device, (2, 95)), **options)
    assert names.count("bufops_cross_entropy_logits") == (9 if options.get("reduction") == "none" else 3)
    assert "bufops_cross_entropy_mm_add" in names


# The ways of the operator: tokens, reduction, and how often it computes the logits for two backward passes.
WAYS = {
    "gradients in forward": ((2, 35), "mean", 1),
    "logits again": ((2, 35), "none", 3),
    "kept logits": ((2, 8), "mean", 1),
    "kept logits by token": ((2, 8), "none", 1),
}


@pytest.fixture(params=WAYS)
def way(request):
    return WAYS[request.param]


def assert_way(names, launches):
    assert {"bufops_loss_factors", "bufops_cross_entropy_mm"} <= set(names)
    assert names.count("bufops_cross_entropy_logits") == launches


@pytest.mark.parametrize(("cap", "spread"), [(15.0, 10), (3.0, 40), (1e30, 3)])
def test_a_cap_is_applied_in_float32(device, way, cap, spread):
    """The labels are likely ones, whose logits a cap squeezes together. Rounding them again would show."""
    tokens, reduction, launches = way
    x, _, _, bias = classifier(device, tokens)
    weight = random(203, 32, scale=spread / 32**0.5, device=device, grad=True)
    args = x, weight, F.linear(x, weight).topk(2).indices[..., 1].clone(), bias
    assert_way(judge_op(linear_cross_entropy, loss_by_hand, args, softcap=cap, reduction=reduction), launches)


@pytest.mark.parametrize("extreme", [torch.inf, torch.nan, 2.0**120])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_an_extreme_upstream_gradient_spoils_only_eagers_rows(device, way, dtype, extreme):
    tokens, reduction, _ = way
    if dtype == torch.float16 and extreme == 2.0**120:
        extreme = -torch.inf  # fp32 may avoid an overflow of eager's
    args, upstream = classifier(device, tokens, dtype=dtype), torch.ones(tokens, device=device)
    upstream[1, 3] = extreme

    def gradients(loss, dtype):
        leaves = [each.detach().to(dtype).requires_grad_() for each in args[:2]]
        result = loss(*leaves, args[2], args[3].detach().to(dtype), reduction=reduction)
        of_x, of_weight = torch.autograd.grad(result, leaves, (upstream if result.dim() else upstream[1, 3]).to(result))
        return *of_x.flatten(0, 1), of_weight

    with kernels_run(device) as names:
        got = gradients(linear_cross_entropy, dtype)
    for ours, eager, exact in zip(
        got, gradients(loss_by_hand, dtype), gradients(loss_by_hand, torch.float64), strict=True
    ):
        assert torch.equal(ours.isfinite(), eager.isfinite())
        if reduction == "none":
            judge.compare("a row of the gradients", ours, eager, exact)
    assert "bufops_cross_entropy_logits" in names


def test_loss_with_nothing_to_count(device, way):
    args = classifier(device, way[0])
    args[2].fill_(-100)
    assert judge_op(linear_cross_entropy, loss_by_hand, args)
    judge_op(linear_cross_entropy, loss_by_hand, classifier(device, tokens=(0,)), reduction="sum")


def test_loss_with_classes_ruled_out_by_the_bias(device):
    x, weight, target, bias = classifier(device, grad=False)
    bias[:130] = -torch.inf
    assert judge_op(linear_cross_entropy, loss_by_hand, [x, weight, target, bias], reduction="none")


@pytest.mark.parametrize("label", [203, 205, -1])
def test_label_out_of_range(label, monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    args = classifier("cpu")
    args[2][1, 1] = label
    with pytest.raises(IndexError, match=f"target {label} is out of bounds"):
        linear_cross_entropy(*args)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("width", [2, 32], ids=["gradients are smaller", "logits are smaller"])
def test_gradients_through_aten(reduction, width):
    x, weight, target, bias = classifier("cpu", (2, 3), 5, dtype=torch.float64)
    x, weight = x[..., :width], weight[:, :width]
    options = {"reduction": reduction, "label_smoothing": 0.2, "softcap": 2.0}
    assert torch.autograd.gradcheck(lambda x, w, b: linear_cross_entropy(x, w, target, b, **options), (x, weight, bias))
    assert torch.autograd.gradgradcheck(partial(gemm_softmax, scale=0.5, log=reduction == "none"), (x, weight.T, bias))


def test_opcheck():
    x, weight, target, bias = classifier("cpu")
    cases = [(gemm_softmax, (x, weight.T.detach().requires_grad_(), bias), {"scale": 0.5})]
    cases += [(linear_cross_entropy, (x, weight, target, bias), {"reduction": each}) for each in ("mean", "none")]
    cases += [(linear_cross_entropy, classifier("cpu", (2, 8)), {})]
    for op, args, options in cases:
        assert set(torch.library.opcheck(op.default, args, options).values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("position", "value", "message"),
    [
        (1, random(203, 31), r"input has shape \[2, 35, 32\], linear_weight \[203, 31\]"),
        (2, torch.zeros(2, 35), "target is torch.float32; pass class indices"),
        (2, torch.zeros(70).long(), r"target \[70\]; pass them as"),
        (3, random(7), "one number for each of the 203 classes"),
        ("reduction", "average", "unknown reduction 'average'; use mean"),
        ("label_smoothing", 1.5, "label_smoothing is 1.5; use a number from 0 to 1"),
        ("softcap", 0.0, "softcap is 0; use a finite, positive number"),
    ],
)
def test_bad_loss_input(position, value, message):
    given = dict(enumerate(classifier("cpu"))) | {position: value}
    tensors = [given.pop(index) for index in range(4)]
    with pytest.raises(RuntimeError, match=message):
        linear_cross_entropy(*tensors, **given)


@pytest.mark.parametrize("spread", [15, 300])
def test_labels_far_below_the_largest_logit(device, way, spread):
    """Their exponentials overflow at first, and the device does the chunk again."""
    tokens, reduction, _ = way
    x, weight, target, bias = classifier(device, tokens)
    args = x, (weight.detach() * spread).requires_grad_(), target, bias
    assert "bufops_loss_repair" in judge_op(linear_cross_entropy, loss_by_hand, args, reduction=reduction)


def test_a_nan_in_an_ignored_token_shows_as_in_eager(device):
    x, weight, target, bias = classifier(device, (1, 200))
    target[:, 10:] = -100
    x.detach()[0, 190, 3] = torch.nan
    assert judge_op(linear_cross_entropy, loss_by_hand, [x, weight, target, bias])
