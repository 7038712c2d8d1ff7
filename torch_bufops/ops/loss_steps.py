"""The steps of a cross-entropy on one chunk of tokens, through our kernels or through ATen.

Logits are stored as eager's linear layer rounds them, before any cap. The cap is applied in fp32 by whoever reads them.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from ..epilogue.builder import Builder, Value
from ..epilogue.spec import Spec
from ..kernels.gemm.call import kernel_for
from ..runtime.tuning import Policy
from ..runtime.views import round_up
from .fused import run_epilogue
from .statistics import join_exponential_sums

Tensor = torch.Tensor
LOGIT_PADDING = 64


@dataclass(frozen=True)
class Form:
    dtype: torch.dtype
    classes: int
    has_bias: bool = False
    smoothing: float = 0.0
    softcap: float | None = None

    @property
    def wide(self) -> torch.dtype:
        return torch.promote_types(self.dtype, torch.float32)

    def scores(self, logits: Tensor) -> Tensor:
        """What the softmax sees of stored logits."""
        logits = logits.to(self.wide)
        return (logits / self.softcap).tanh() * self.softcap if self.softcap else logits


def padded_logits(like: Tensor, classes: int) -> Tensor:
    """Padded rows let TMA address any vocabulary. What lands in the padding is never read as a class."""
    return like.new_empty(len(like), round_up(classes, LOGIT_PADDING))


class ThroughAten:
    def __init__(self, form: Form) -> None:
        self.form = form

    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None, padded: Tensor) -> tuple[Tensor, Tensor, Any]:
        """Fills `padded`. Returns each row's top score, its sum of exponentials and, for smoothing, its plain sum."""
        scores = self.form.scores(padded[:, : len(weight)].copy_(torch.nn.functional.linear(x, weight, bias)))
        top = scores.amax(-1)
        return top, (scores - top[:, None]).exp().sum(-1), scores.sum(-1)

    def slopes(self, logits: Tensor, top: Tensor, total: Tensor, labels: Tensor, weights: Tensor) -> Tensor:
        form, scores, weights = self.form, self.form.scores(logits), weights[:, None]
        slopes = (scores - top[:, None]).exp() * (weights / total[:, None])
        slopes = slopes - weights * form.smoothing / form.classes if form.smoothing else slopes
        is_label = torch.arange(logits.shape[1], device=labels.device) == labels[:, None]
        slopes = torch.where(is_label, slopes - weights * (1 - form.smoothing), slopes)
        return (slopes * (1 - (scores / form.softcap) ** 2) if form.softcap else slopes).to(form.dtype)

    def differentiate(self, padded: Tensor, *rows: Tensor, out: Tensor) -> None:
        """The logits' gradient, from each row's top score, sum of exponentials, label and weight."""
        out.copy_(self.slopes(padded, *rows))

    def multiply(self, a: Tensor, b: Tensor, scale: Tensor, result: Tensor, add: bool) -> None:
        product = a.to(self.form.wide) @ b.to(self.form.wide) * scale
        result.copy_(result + product if add else product)


class ThroughKernels:
    def __init__(self, form: Form, policy: Policy) -> None:
        self.form, self.policy = form, policy

    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None, padded: Tensor) -> tuple[Tensor, Tensor, Any]:
        spec = _logits_spec(self.form)
        groups = [x.new_empty(spec.shape_of(each, x.shape, len(weight)), dtype=each.dtype) for each in spec.outputs[1:]]
        kernel_for(spec, self.policy)(x, weight.T, *([] if bias is None else [bias]), padded, *groups)
        return *join_exponential_sums(groups[0], groups[1]), groups[2].sum(0) if self.form.smoothing else None

    def differentiate(self, padded: Tensor, *rows: Tensor, out: Tensor) -> None:
        top, total, labels, weights = rows
        run_epilogue(gradient_spec(self.form), self.policy, padded, top, weights / total, weights, labels.int(), out)

    def multiply(self, a: Tensor, b: Tensor, scale: Tensor, result: Tensor, add: bool) -> None:
        kernel_for(product_spec(a.dtype, result.dtype, add), self.policy)(a, b, scale, *[result] * (1 + add))


def _capped(build: Builder, logits: Value, softcap: float) -> tuple[Value, Value]:
    """`tanh(logits / softcap) * softcap` and its slope.

    The GPU's tanh has 11 good bits. That is too few where the cap saturates, and eager's scores are nearly exact.
    """
    twice = build.scaled(logits, 2 / softcap)
    gate = build("sigmoid", twice)
    scores = build.scaled(build("sub", build("mul", gate, 2), 1), softcap)
    is_linear = build("lt", build("abs", twice), 2.0**-6)  # the subtraction would cancel
    return build("where", is_linear, logits, scores), build("mul", build("mul", gate, 4), build("sub", 1, gate))


@lru_cache
def _logits_spec(form: Form) -> Spec:
    build = Builder()
    logits = build("add", build.accumulator(), build.input(form.dtype, "n")) if form.has_bias else build.accumulator()
    stored = build.rounded(logits, form.dtype)  # the statistics must be of the numbers that are read back
    scores = _capped(build, stored, form.softcap)[0] if form.softcap else stored
    statistics = [*build.exponential_sum(scores), *([build.reduce("row_sum", scores)] if form.smoothing else [])]
    outputs = [(form.dtype, "mn", [logits]), *((torch.float32, "gm", [each]) for each in statistics)]
    return build.finish("cross_entropy_logits", form.dtype, outputs)


@lru_cache
def gradient_spec(form: Form, has_addend: bool = False) -> Spec:
    build = Builder()
    logits = build.input(form.dtype, "mn")
    scores, cap_slope = _capped(build, logits, form.softcap) if form.softcap else (logits, 1)
    top, weight_over_total, weight = (build.input(torch.float32, "m") for _ in range(3))
    is_label = build("eq", build.index("column"), build.input(torch.int32, "m"))
    if form.smoothing:
        others = build.scaled(weight, form.smoothing / form.classes)
        expected = build("where", is_label, build("add", others, build.scaled(weight, 1 - form.smoothing)), others)
    else:
        expected = build("where", is_label, weight, 0)  # an infinite weight times 0 would be NaN
    slope = build("sub", build("mul", build("exp_flushed", build("sub", scores, top)), weight_over_total), expected)
    slope = build("mul", slope, cap_slope)
    slope = build("add", slope, build.input(form.dtype, "mn")) if has_addend else slope
    return build.finish("cross_entropy_gradient", form.dtype, [(form.dtype, "mn", [slope])])


@lru_cache
def product_spec(dtype: torch.dtype, result: torch.dtype, add: bool) -> Spec:
    build = Builder()
    product = build("mul", build.accumulator(), build.input(torch.float32, ""))
    product = build("add", product, build.input(torch.float32, "mn")) if add else product
    return build.finish("cross_entropy_mm" + "_add" * add, dtype, [(result, "mn", [product])])
