"""The steps of a loss whose gradient factors: a number for each row, times slopes that the head's epilogue writes.

The other two matmuls apply the rows' factors, so no pass reads the logits. A softmax needs a shift near each row's
maximum, which is not known before the matmul. The label's score serves, and a repair follows if that overflows.
"""

import math
from functools import lru_cache, reduce

import torch

from ...epilogue.builder import Builder, Value
from ...epilogue.rows import ROW_REDUCTIONS, Port, RowBuilder, RowProgram
from ...epilogue.spec import Spec
from .programs import Derivation, TrainedLoss, bias_of, gradient_of

LARGEST_TOTAL = 2.0**60  # leaves bfloat16 the range for a weight over the total, times a hidden state

_cached = lru_cache(maxsize=1024)


@_cached
def is_factored(loss: TrainedLoss) -> bool:
    """That takes one head, one softmax and one picked column, and nothing else that reads the whole row."""
    plain, own = Derivation(loss, detaches=False), Derivation(loss)
    ops = sorted(plain.build.instruction(each).op for each in plain.made_by(*ROW_REDUCTIONS))
    has_plain_sides = len(loss.heads) == 1 and all(port.axes != "tn" for port in loss.program.inputs)
    if ops != ["exp_sum", "shift"] or not has_plain_sides or len(plain.labels) != 1:
        return False
    in_scores = own.build.behind(_scores(own))
    if any(own.build.instruction(each).op in ("pick", "width") for each in in_scores):
        return False
    others = [port for port in loss.stored if port.axes == "n" or (port.axes == "t" and own.inputs[port] in in_scores)]
    return not others and len(own.gradients.spread[_logits(own)]) == _trains_head(loss)


@_cached
def preparation(loss: TrainedLoss) -> RowProgram:
    """Gathers the hidden states, and computes each label's logit and score."""
    own = Derivation(loss, detaches=False)
    build, (label,) = own.build, own.labels
    x, is_needed = build.read("x", "tn"), build.read("needed", "t", torch.bool)
    logit = build.reduce("row_sum", build("mul", x, build.read("label_weights", "mn")))
    if (bias := Port(bias_of(loss.heads[0].name), "n")) in own.inputs:
        logit = build("add", logit, build.pick(own.inputs[bias], label))
    (shift,) = _at_label(own, [build.pick(_scores(own), label)], logit)
    build.write("rows", "mn", x)
    build.write("label_logit", "t", logit)
    build.write("shift", "t", shift)
    build.write("row_shift", "m", build("where", is_needed, shift, math.inf))
    build.write("row_label", "m", label)
    return build.runnable("loss_preparation")


@_cached
def exponentials(loss: TrainedLoss) -> RowProgram:
    """What the head's epilogue computes: the softmax's terms but the label's, and their slopes."""
    own = Derivation(loss)
    build, shift = own.build, own.build.read("row_shift", "m")
    is_label = build("eq", build.index("column"), build.read("row_label", "m", torch.int32))
    terms = build("where", is_label, 0, build("exp_flushed", build("sub", _scores(own), shift)))
    build.write("sums", "m", build.reduce("row_sum", terms))
    if _trains_head(loss):
        _, slope = _factor_and_slope(own)
        own_terms = (each for each in build.behind(slope) if _is_softmax_term(build, each))
        build.write("slopes", "mn", build.substituted([slope], dict.fromkeys(own_terms, terms))[0])
    return build.runnable("cross_entropy_logits")


@_cached
def epilogue_of(program: RowProgram, dtype: torch.dtype, dtypes: tuple[torch.dtype, ...]) -> Spec:
    """`program` as the epilogue of its one head, limited to a count. `dtypes` are those of its other inputs."""
    build, kinds = Builder(), iter(dtypes)
    build.input(torch.int32, "")
    inputs = [
        build.accumulator() if axes == "mn" else build.input(next(kinds), axes.replace("t", "m"))
        for _, axes in program.inputs
    ]
    values: list[Value] = []
    for step in program.program:
        operands = [values[each] for each in step.operands]
        values.append(inputs[int(step.literal or 0)] if step.op == "input" else build.remade(step, operands))
    stores = sorted(program.outputs, key=lambda each: each.port.axes == "m")
    outputs = [
        (dtype, "mn", [values[value]]) if port.axes == "mn" else (torch.float32, "gm", [values[value]])
        for port, value, _ in stores
    ]
    return build.finish(program.name, dtype, outputs)


@_cached
def inspection() -> RowProgram:
    """Adds the label's term to the total. If that is too large in any row, it gives the repair its count of rows."""
    build = RowBuilder()
    total, is_needed = build("add", build.read("sums", "m"), 1), build.read("needed", "t", torch.bool)
    is_sound = build("lt", build("add", total, build("mul", build.read("shift", "t"), 0)), LARGEST_TOTAL)
    is_wrong = build("and", is_needed, build("xor", is_sound, True))
    build.write("total", "t", total)
    column = build("where", is_wrong, build.constant(0, torch.int32), -1)
    build.write("repairs", "mn", build.read("counts", "m", torch.int32), column)
    return build.runnable("loss_inspection")


@_cached
def repair(loss: TrainedLoss) -> RowProgram:
    """From stored logits, what the steps before it give, with each row's maximum for its shift."""
    own = Derivation(loss)
    build = own.build
    shift, total = own.from_stored(list(build.softmax_statistics(_scores(own))))
    build.write("shift", "t", shift)
    build.write("total", "t", total)
    build.write("label_logit", "t", build.pick(_logits(own), own.labels[0]))
    if _trains_head(loss):
        (slope,) = own.from_stored([_factor_and_slope(own)[1]])
        build.write("slopes", "mn", build("where", build.read("needed", "t", torch.bool), slope, 0))
    return build.runnable("loss_repair")


@_cached
def from_statistics(loss: TrainedLoss, writes_results: bool, writes_gradients: bool, scales_rows: bool) -> RowProgram:
    """Writes the results, or the label's slope and the factors that make the slopes into the gradient, or both."""
    own = Derivation(loss)
    build, label, is_needed = own.build, own.labels[0], own.build.read("needed", "t", torch.bool)
    written = {port.name: value for port, value in own.outputs.items() if writes_results}
    if writes_gradients:
        written |= {gradient_of(port): own.gradients.of(own.inputs[port]) for port in loss.trained if port.axes == "t"}
    if writes_gradients and _trains_head(loss):
        written["factor"], slope = _factor_and_slope(own)
        picked = (number for number, _ in own.gradients.picked[_logits(own)])
        spread = build("mul", written["factor"], build.pick(slope, label))
        written["at_label"] = reduce(lambda one, other: build("add", one, other), picked, spread)
    values = _at_label(own, own.with_given_statistics(list(written.values())), build.read("label_logit", "t"))
    written = {name: build("where", is_needed, value, 0) for name, value in zip(written, values, strict=True)}
    if "factor" in written:
        slope, factor = _as_product(build, written.pop("at_label"), written.pop("factor"), build.read("total", "t"))
        build.write("slopes", "mn", slope, label)
        build.write("factors", "m", factor)
        if any(port.axes == "n" for port in loss.trained):
            build.write("bias_rows", "m", factor)
        if scales_rows:
            build.write("rows", "mn", build("mul", build.read("x", "tn"), factor))
    for name, value in written.items():
        build.write(name, "t", value)
    return build.runnable("loss_factors")


def _trains_head(loss: TrainedLoss) -> bool:
    return loss.heads[0] in loss.trained


def _logits(own: Derivation) -> Value:
    return own.inputs[own.loss.heads[0]]


def _scores(own: Derivation) -> Value:
    return own.build.operands(own.made_by("exp_sum")[0])[0]


def _factor_and_slope(own: Derivation) -> tuple[Value, Value]:
    return own.gradients.spread[_logits(own)][0]


def _at_label(own: Derivation, values: list[Value], logit: Value) -> list[Value]:
    """`values`, with `logit` wherever they pick from the logits, which are not stored."""
    values = own.from_stored(values)
    return own.build.substituted(values, dict.fromkeys(own.picks_from({_logits(own)}, values), logit))


def _is_softmax_term(build: RowBuilder, value: Value) -> bool:
    below = build.operands(build.operands(value)[0]) if build.instruction(value).op == "exp_flushed" else []
    return len(below) == 2 and build.instruction(below[1]).op == "shift"


def _as_product(build: RowBuilder, at_label: Value, factor: Value, total: Value) -> tuple[Value, Value]:
    """A bfloat16 slope and a factor whose product is `at_label`, where the factor is nearly the one given.

    The label's term is by far the largest, so the slope's rounding is passed on to the other terms. A factor near zero
    is raised, by too little to show in them.
    """
    least = build("div", build("mul", build("abs", at_label), 2.0**-24), total)
    factor = build("where", build("lt", build("abs", factor), least), least, factor)
    slope = build("where", build("eq", factor, 0), at_label, build("div_exact", at_label, factor))
    slope = build.rounded(slope, torch.bfloat16)
    is_usable = build("and", build("gt", build("abs", slope), 2.0**-100), build("lt", build("abs", slope), math.inf))
    return slope, build("where", is_usable, build("div_exact", at_label, slope), factor)
