"""`bufops::_token_losses`: each token's cross-entropy and the gradients of their weighted sum, by chunks of tokens.

Only one chunk's logits exist at once. They become their own gradient in place, so nothing is computed twice.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch

from ..epilogue.builder import Builder
from ..epilogue.spec import Spec
from ..runtime.call import kernel_for
from ..runtime.native import operators
from ..runtime.views import round_up
from .fused import library, run_epilogue
from .products import policy, runs_kernels
from .statistics import join_exponential_sums

Tensor = torch.Tensor
token_losses = operators._token_losses.default

CHUNK_TOKENS = 4096  # enough K for the weight gradient to hide the traffic of its fp32 sum
PEAK_WEIGHT = 2.0**14  # lifts small probabilities out of fp16's subnormals while a gradient is in 16 bits


@dataclass(frozen=True)
class Form:
    dtype: torch.dtype
    classes: int
    has_bias: bool
    smoothing: float
    softcap: float | None


class _ThroughAten:
    def __init__(self, form: Form, tokens: int) -> None:
        self.form, self.wide = form, torch.promote_types(form.dtype, torch.float32)

    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Any]:
        """The logits; each row's maximum and sum of exponentials; and, for label smoothing, its plain sum."""
        logits, cap = torch.nn.functional.linear(x, weight, bias), self.form.softcap
        logits = ((logits.to(self.wide) / cap).tanh() * cap).to(x.dtype) if cap else logits
        top = logits.amax(-1).to(self.wide)
        return logits, top, (logits - top[:, None]).exp().sum(-1), logits.sum(-1, dtype=self.wide)

    def differentiate(self, logits: Tensor, top: Tensor, total: Tensor, labels: Tensor, weights: Tensor) -> None:
        form = self.form
        slope = (logits - top[:, None]).exp() / total[:, None] - form.smoothing / form.classes
        slope[torch.arange(len(labels), device=labels.device), labels] -= 1 - form.smoothing
        slope = slope * (1 - (logits.to(self.wide) / form.softcap) ** 2) if form.softcap else slope
        logits.copy_(slope * weights[:, None])

    def multiply(self, a: Tensor, b: Tensor, scale: Tensor, result: Tensor, add: bool) -> None:
        product = a.to(self.wide) @ b.to(self.wide) * scale
        result.copy_(result + product if add else product)


class _ThroughKernels:
    def __init__(self, form: Form, tokens: int) -> None:
        # Whole chunks recur exactly, and are tuned for their size; the last one's size varies with the batch.
        self.form, self.policy = form, policy("" if tokens == CHUNK_TOKENS else "mk")

    def logits(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor, Any]:
        spec, classes = _logits_spec(self.form), self.form.classes
        # Padded rows let TMA address any vocabulary. What lands in the padding is never read as a class.
        self.padded = x.new_empty(len(x), round_up(classes, 64))
        groups = [x.new_empty(spec.shape_of(each, x.shape, classes), dtype=each.dtype) for each in spec.outputs[1:]]
        kernel_for(spec, self.policy)(x, weight.T, *([] if bias is None else [bias]), self.padded, *groups)
        top, total = join_exponential_sums(groups[0], groups[1])
        return self.padded[:, :classes], top, total, groups[2].sum(0) if self.form.smoothing else None

    def differentiate(self, logits: Tensor, top: Tensor, total: Tensor, labels: Tensor, weights: Tensor) -> None:
        rows = top, weights / total, weights, labels.int()
        run_epilogue(gradient_spec(self.form), self.policy, self.padded, *rows, self.padded)

    def multiply(self, a: Tensor, b: Tensor, scale: Tensor, result: Tensor, add: bool) -> None:
        kernel_for(product_spec(a.dtype, result.dtype, add), self.policy)(a, b, scale, *[result] * (1 + add))


def _run(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None,
    token_weights: Tensor | None,
    wanted: list[bool],
    ignore_index: int,
    smoothing: float,
    softcap: float | None,
    *,
    simulate: bool = False,
) -> tuple[Tensor, ...]:
    form, wide = (
        Form(x.dtype, len(weight), bias is not None, smoothing, softcap),
        torch.promote_types(x.dtype, torch.float32),
    )
    steps = _ThroughKernels if runs_kernels("linear_cross_entropy", x, simulate) and weight.numel() else _ThroughAten
    losses = x.new_empty(len(x), dtype=wide)
    shapes: Any = [
        shape if wants else 0 for shape, wants in zip((x.shape, weight.shape, len(weight)), wanted, strict=True)
    ]
    # bfloat16 has the range to wait for its scale, and this gradient is the one that grows with the tokens.
    of_x, of_weight, of_bias = (
        x.new_empty(shapes[0], dtype=x.dtype if x.dtype == torch.bfloat16 else wide),
        x.new_empty(shapes[1], dtype=wide),
        x.new_zeros(shapes[2], dtype=wide),
    )
    if not len(x):
        return losses, of_x, of_weight.zero_(), of_bias
    counts = target != ignore_index
    # A negative label must fail as one that is too large does, and not count from the end.
    labels = torch.where(counts, target.masked_fill(target < 0, form.classes), 0)
    weights = counts.to(wide) if token_weights is None else torch.where(counts, token_weights.to(wide), 0)
    unit = weights.abs().amax().clamp_min(2.0**-100) / PEAK_WEIGHT
    weights /= unit
    with torch.autocast(x.device.type, enabled=False):
        for start in range(0, len(x), CHUNK_TOKENS):
            rows = slice(start, start + CHUNK_TOKENS)
            step = steps(form, len(x[rows]))
            logits, top, total, logit_sum = step.logits(x[rows], weight, bias)
            gap = top - logits[torch.arange(len(logits), device=x.device), labels[rows]]
            gap = (1 - smoothing) * gap + smoothing * (top - logit_sum / form.classes) if smoothing else gap
            torch.add(gap, total.log(), out=losses[rows])
            if any(wanted):
                step.differentiate(logits, top, total, labels[rows], weights[rows])
            if wanted[0]:
                step.multiply(logits, weight, unit, of_x[rows], add=False)
            if wanted[1]:
                step.multiply(logits.T, x[rows], unit, of_weight, add=start > 0)
            if wanted[2]:
                of_bias += logits.sum(0, dtype=wide) * unit
            del step, logits  # before the next chunk's are allocated
    return losses.masked_fill_(~counts, 0), of_x, of_weight, of_bias


def is_column_major(weight: Tensor) -> bool:
    return weight.stride(0) == 1 and weight.stride(1) != 1


def by_columns(gradient: Tensor, wanted: bool) -> Tensor:
    """Eager lays the gradient of a column-major weight out like the weight."""
    return gradient.T.contiguous().T if wanted and gradient.dim() == 2 else gradient


@lru_cache
def _logits_spec(form: Form) -> Spec:
    build = Builder()
    logits = build("add", build.accumulator(), build.input(form.dtype, "n")) if form.has_bias else build.accumulator()
    if form.softcap:
        logits = build("mul", build("tanh", build("div", logits, form.softcap)), form.softcap)
    stored = build.rounded(logits, form.dtype)  # the statistics must be of the numbers that are read back
    statistics = [*build.exponential_sum(stored), *([build.reduce("row_sum", stored)] if form.smoothing else [])]
    outputs = [(form.dtype, "mn", [logits]), *((torch.float32, "gm", [each]) for each in statistics)]
    return build.finish("cross_entropy_logits", form.dtype, outputs)


@lru_cache
def gradient_spec(form: Form, has_addend: bool = False) -> Spec:
    build = Builder()
    logits = build.input(form.dtype, "mn")
    top, weight_over_total, weight = (build.input(torch.float32, "m") for _ in range(3))
    is_label = build("eq", build.index("column"), build.input(torch.int32, "m"))
    others = build("mul", weight, form.smoothing / form.classes)
    expected = build("where", is_label, build("add", others, build("mul", weight, 1 - form.smoothing)), others)
    slope = build("sub", build("mul", build("exp_flushed", build("sub", logits, top)), weight_over_total), expected)
    slope = build("add", slope, build.input(form.dtype, "mn")) if has_addend else slope
    if form.softcap:
        ratio = build("div", logits, form.softcap)
        slope = build("mul", slope, build("sub", 1, build("mul", ratio, ratio)))
    return build.finish("cross_entropy_gradient", form.dtype, [(form.dtype, "mn", [slope])])


@lru_cache
def product_spec(dtype: torch.dtype, result: torch.dtype, add: bool) -> Spec:
    build = Builder()
    product = build("mul", build.accumulator(), build.input(torch.float32, ""))
    product = build("add", product, build.input(torch.float32, "mn")) if add else product
    return build.finish("cross_entropy_mm" + "_add" * add, dtype, [(result, "mn", [product])])


library.impl("_token_losses", _run, "CompositeExplicitAutograd")
