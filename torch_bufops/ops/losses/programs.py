"""From a loss's program, the programs of the steps that compute it and its gradients.

A loss reads each head's logits as an "mn" input, and side tensors as "t", "n" or "tn". It writes "t" results.
A layer's own bias has the name that `bias_of` gives. Stored logits include it, so that they are rounded as in eager.
"""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce

import torch

from ...epilogue.builder import Builder, Value
from ...epilogue.row_gradients import RowGradients
from ...epilogue.rows import ROW_REDUCTIONS, Port, RowBuilder, RowProgram
from ...epilogue.spec import Spec

LARGEST_TOTAL = 2.0**60  # leaves bfloat16 the range for a weight over the total, times a hidden state


def negative_likelihood(
    build: RowBuilder, logarithms: Value, target: Value, ignore_index: int, class_weights: Value | None
) -> Value:
    counts = build("ne", target, ignore_index)
    weighted = build("mul", logarithms, class_weights) if class_weights else logarithms
    return build("where", counts, build("mul", build.pick(weighted, build("where", counts, target, 0)), -1), 0)


def cross_entropy(
    build: RowBuilder, scores: Value, target: Value, ignore_index: int, smoothing: float, class_weights: Value | None
) -> Value:
    logarithms = build.log_softmax(scores)
    loss = negative_likelihood(build, logarithms, target, ignore_index, class_weights)
    if not smoothing:
        return loss
    total = build.reduce("row_sum", build("mul", logarithms, class_weights) if class_weights else scores)
    mean = build("div", total, build.width(scores))
    # A sum that does not wait for the softmax takes no sweep of its own.
    mean = mean if class_weights else build("sub", mean, build.logsumexp(scores))
    share = build.number(smoothing)
    loss = build("sub", build("mul", loss, build("sub", 1, share)), build("mul", mean, share))
    return build("where", build("ne", target, ignore_index), loss, 0)


def bias_of(head: str) -> str:
    return f"bias_{head}"


def gradient_of(port: Port) -> str:
    return f"of_{port.name}"


@dataclass(frozen=True)
class LossPrograms:
    """`trained` are the inputs whose gradients are wanted. Those of class vectors are written for each token."""

    loss: RowProgram
    trained: tuple[Port, ...]
    precise: tuple[Port, ...] = ()  # trained class vectors whose gradient needs more bits than the logits have

    @cached_property
    def heads(self) -> list[Port]:
        return [port for port in self.loss.inputs if port.axes == "mn"]

    @cached_property
    def screening(self) -> RowProgram:
        """Writes whether each token is needed, and the columns that the loss picks, ahead of any matmul.

        A token is needed unless side tensors alone make all its results zero. One with a NaN or an infinity among its
        inputs is needed too, so that this shows as in eager.
        """
        build, results, inputs = self._included()
        conditions = [_where_nonzero(build, each, {inputs[port] for port in self.trained}) for each in results]
        needed = [each for each in conditions if each] if all(conditions) else [build.constant(True, torch.bool)]
        if all(conditions):
            state = build.reduce("row_sum", build("mul", build.read(f"x_{self.heads[0].name}", "tn"), 0))
            sides = (each for port, each in inputs.items() if port.axes == "t" and each.dtype.is_floating_point)
            needed += [build("ne", each, 0) for each in (state, *(build("mul", side, 0) for side in sides))]
        build.write("needed", "t", reduce(lambda one, other: build("or", one, other), needed))
        for index, column in enumerate(_given_columns(build, results)):
            build.write(f"labels{index}", "t", column)
        return build.runnable("loss_screening")

    @lru_cache(maxsize=1024)  # noqa: B019  # as many as `programs_for` keeps anyway
    def from_logits(self, writes_results: bool, reads_statistics: bool = False) -> RowProgram:
        """Writes the results, the gradients, or both. It can be given the statistics of its only softmax."""
        build, results, inputs = self._included()
        gradients = self._gradients(build, results, inputs)
        written = {
            (gradient_of(port), "t" if port.axes == "t" else "mn"): gradients.of(inputs[port]) for port in self.stored
        }
        for port in self.precise:  # its rounding errors, to be summed as well
            whole = gradients.of(inputs[port])
            written[f"{gradient_of(port)}_rest", "mn"] = build("sub", whole, build.rounded(whole, torch.bfloat16))
        if writes_results:
            written |= {tuple(each.port): value for each, value in zip(self.loss.outputs, results, strict=True)}  # type: ignore[misc]
        values = list(written.values())
        values = build.substituted(values, _given_statistics(build, results)) if reads_statistics else values
        for port_fields, value in zip(written, _from_stored(build, values), strict=True):
            build.write(*port_fields, value)
        return build.runnable("loss_rows")

    @cached_property
    def stored(self) -> list[Port]:
        """The trained inputs whose gradients are written. A head's bias reads that of its logits."""
        return [port for port in self.trained if self.holder_of[port] == port]

    @cached_property
    def holder_of(self) -> dict[Port, Port]:
        build, results, inputs = self._included()
        gradients = self._gradients(build, results, inputs)
        heads = {gradients.of(inputs[port]): port for port in self.trained if port.axes == "mn"}
        shares = (port for port in self.trained if port.axes == "n" and port not in self.precise)
        return {port: port for port in self.trained} | {
            port: heads.get(gradients.of(inputs[port]), port) for port in shares
        }

    @cached_property
    def is_factored(self) -> bool:
        """Whether the logits' gradient is a factor for each row times numbers that the head's epilogue can write.

        That takes one head, one softmax and one picked column, and nothing else that reads the whole row.
        """
        build, results, _ = self._included(detaches=False)
        steps = [build.instruction(each) for each in build.behind(*results)]
        is_one_softmax = sorted(step.op for step in steps if step.op in ROW_REDUCTIONS) == ["exp_sum", "shift"]
        has_plain_sides = len(self.heads) == 1 and all(port.axes != "tn" for port in self.loss.inputs)
        if not (is_one_softmax and has_plain_sides and len(_given_columns(build, results)) == 1):
            return False
        build, results, inputs = self._included()
        in_scores = build.behind(_scores(build, results))
        if any(build.instruction(each).op in ("pick", "width") for each in in_scores):
            return False
        others = [port for port in self.stored if port.axes == "n" or (port.axes == "t" and inputs[port] in in_scores)]
        spread = self._gradients(build, results, inputs).spread[inputs[self.heads[0]]]
        return not others and len(spread) == self._trains_head

    @cached_property
    def preparation(self) -> RowProgram:
        """Gathers the hidden states, and takes the label's score for the softmax's shift: no maximum is known yet."""
        build, results, _ = self._included(detaches=False)
        (label,), x, is_needed = (
            _given_columns(build, results),
            build.read("x", "tn"),
            build.read("needed", "t", torch.bool),
        )
        logit = build.reduce("row_sum", build("mul", x, build.read("label_weights", "mn")))
        if (bias := Port(bias_of(self.heads[0].name), "n")) in self.loss.inputs:
            logit = build("add", logit, build.pick(build.read(*bias), label))
        (shift,) = self._at_label(build, [build.pick(_scores(build, results), label)], logit)
        build.write("rows", "mn", x)
        build.write("label_logit", "t", logit)
        build.write("shift", "t", shift)
        build.write("row_shift", "m", build("where", is_needed, shift, math.inf))
        build.write("row_label", "m", label)
        return build.runnable("loss_preparation")

    @cached_property
    def exponentials(self) -> RowProgram:
        """What the head's epilogue computes: the softmax's terms but the label's, and their slopes."""
        build, results, inputs = self._included()
        shift, scores = build.read("row_shift", "m"), _scores(build, results)
        is_label = build("eq", build.index("column"), build.read("row_label", "m", torch.int32))
        terms = build("where", is_label, 0, build("exp_flushed", build("sub", scores, shift)))
        build.write("sums", "m", build.reduce("row_sum", terms))
        if self._trains_head:
            slope = self._spread(build, results, inputs)[1]
            own_terms = (each for each in build.behind(slope) if _is_softmax_term(build, each))
            build.write("slopes", "mn", build.substituted([slope], dict.fromkeys(own_terms, terms))[0])
        return build.runnable("cross_entropy_logits")

    @cached_property
    def inspection(self) -> RowProgram:
        """Adds the label's term to the total, and asks for a repair if a label scores too far below the others."""
        build = RowBuilder()
        total, is_needed = build("add", build.read("sums", "m"), 1), build.read("needed", "t", torch.bool)
        is_sound = build("lt", build("add", total, build("mul", build.read("shift", "t"), 0)), LARGEST_TOTAL)
        is_wrong = build("and", is_needed, build("xor", is_sound, True))
        build.write("total", "t", total)
        nowhere = build("where", is_wrong, build.constant(0, torch.int32), -1)
        build.write("repairs", "mn", build.read("counts", "m", torch.int32), nowhere)
        return build.runnable("loss_inspection")

    @cached_property
    def repair(self) -> RowProgram:
        """From stored logits, what the steps before it give, with each row's maximum for its shift."""
        build, results, inputs = self._included()
        shift, total = _from_stored(build, list(build.softmax_statistics(_scores(build, results))))
        build.write("shift", "t", shift)
        build.write("total", "t", total)
        build.write("label_logit", "t", build.pick(inputs[self.heads[0]], _given_columns(build, results)[0]))
        if self._trains_head:
            is_needed = build.read("needed", "t", torch.bool)
            (slope,) = _from_stored(build, [self._spread(build, results, inputs)[1]])
            build.write("slopes", "mn", build("where", is_needed, slope, 0))
        return build.runnable("loss_repair")

    @lru_cache(maxsize=1024)  # noqa: B019
    def from_statistics(self, writes_results: bool, writes_gradients: bool, scales_rows: bool) -> RowProgram:
        """Writes the results, or the label's slope and the factors that make the slopes into the gradient, or both."""
        build, results, inputs = self._included()
        label, gradients = _given_columns(build, results)[0], self._gradients(build, results, inputs)
        is_needed = build.read("needed", "t", torch.bool)
        written: dict[str, Value] = {}
        if writes_results:
            written |= {each.port.name: value for each, value in zip(self.loss.outputs, results, strict=True)}
        if writes_gradients:
            written |= {gradient_of(port): gradients.of(inputs[port]) for port in self.trained if port.axes == "t"}
        if writes_gradients and self._trains_head:
            head = inputs[self.heads[0]]
            factor, slope = self._spread(build, results, inputs)
            at_label = build("mul", factor, build.pick(slope, label))
            written["factor"] = factor
            written["at_label"] = reduce(
                lambda one, other: build("add", one, other[0]), gradients.picked[head], at_label
            )
        values = build.substituted(list(written.values()), _given_statistics(build, results))
        values = self._at_label(build, values, build.read("label_logit", "t"))
        written = {name: build("where", is_needed, value, 0) for name, value in zip(written, values, strict=True)}
        if "factor" in written:
            slope, factor = _as_product(build, written.pop("at_label"), written.pop("factor"), build.read("total", "t"))
            build.write("slopes", "mn", slope, label)
            build.write("factors", "m", factor)
            if any(port.axes == "n" for port in self.trained):
                build.write("bias_rows", "m", factor)
            if scales_rows:
                build.write("rows", "mn", build("mul", build.read("x", "tn"), factor))
        for name, value in written.items():
            build.write(name, "t", value)
        return build.runnable("loss_factors")

    @property
    def _trains_head(self) -> bool:
        return self.heads[0] in self.trained

    def _included(self, detaches: bool = True) -> tuple[RowBuilder, list[Value], dict[Port, Value]]:
        build = RowBuilder()
        values = build.include(self.loss, lambda step, given: None if detaches or step.op != "detach" else given[0])
        pairs = zip(self.loss.program, values, strict=True)
        inputs = {self.loss.inputs[int(step.literal or 0)]: value for step, value in pairs if step.op == "input"}
        return build, [values[each.value] for each in self.loss.outputs], inputs

    def _gradients(self, build: RowBuilder, results: list[Value], inputs: dict[Port, Value]) -> RowGradients:
        pairs = zip(self.loss.outputs, results, strict=True)
        upstream = [
            (value, build.read(gradient_of(each.port), "t")) for each, value in pairs if is_differentiated(each.port)
        ]
        return RowGradients(build, upstream, [inputs[port] for port in self.trained])

    def _spread(self, build: RowBuilder, results: list[Value], inputs: dict[Port, Value]) -> tuple[Value, Value]:
        return self._gradients(build, results, inputs).spread[inputs[self.heads[0]]][0]

    def _at_label(self, build: RowBuilder, values: list[Value], logit: Value) -> list[Value]:
        """`values`, with `logit` wherever they pick from the logits. These are not stored."""
        logits, values = build.read(*self.heads[0]), _from_stored(build, values)
        picks = (each for each in build.behind(*values) if build.instruction(each).op == "pick")
        return build.substituted(values, {each: logit for each in picks if build.operands(each)[0] == logits})


programs_for = lru_cache(maxsize=1024)(LossPrograms)


def result_name(index: int, differentiated: bool) -> str:
    return f"{'result' if differentiated else 'metric'}{index}"


def is_differentiated(result: Port) -> bool:
    return result.name.startswith("result")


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


def _scores(build: RowBuilder, results: list[Value]) -> Value:
    """Those of the first softmax."""
    return next(build.operands(each)[0] for each in build.behind(*results) if build.instruction(each).op == "exp_sum")


def _from_stored(build: RowBuilder, values: list[Value]) -> list[Value]:
    """`values`, for logits that hold their layers' biases already."""
    biases = {build.read(*port) for port in build.ports if port.name.startswith(bias_of(""))}
    picks = (each for each in build.behind(*values) if build.instruction(each).op == "pick")
    gone = (*biases, *(each for each in picks if build.operands(each)[0] in biases))
    return build.substituted(values, dict.fromkeys(gone, build.constant(-0.0, torch.float32)))


def _is_softmax_term(build: RowBuilder, value: Value) -> bool:
    below = build.operands(build.operands(value)[0]) if build.instruction(value).op == "exp_flushed" else []
    return len(below) == 2 and build.instruction(below[1]).op == "shift"


def _given_statistics(build: RowBuilder, results: list[Value]) -> dict[Value, Value]:
    names = {"shift": "shift", "exp_sum": "total"}
    ops = ((each, build.instruction(each).op) for each in build.behind(*results))
    return {each: build.read(names[op], "t") for each, op in ops if op in names}


def _given_columns(build: RowBuilder, results: list[Value]) -> list[Value]:
    """The picked columns that side tensors name, unlike those of an argmax."""
    columns = (build.operands(each)[1] for each in build.behind(*results) if build.instruction(each).op == "pick")
    return [each for each in dict.fromkeys(columns) if build.ops_behind(each).isdisjoint({*ROW_REDUCTIONS, "pick"})]


def _where_nonzero(build: RowBuilder, value: Value, trained: set[Value]) -> Value | None:
    """A condition on side tensors without which `value` and its gradients are zero, if there is one."""

    def is_given(each: Value) -> bool:
        return not any(build.is_wide(source) or source in trained for source in build.behind(each))

    def joined(op: str, parts: list[Value | None]) -> Value | None:
        known = [each for each in parts if each]
        return (
            None
            if not known or (op == "or" and len(known) < len(parts))
            else reduce(lambda *pair: build(op, *pair), known)
        )

    conditions: dict[Value, Value | None] = {}
    for each in build.behind(value, follows=lambda each: not (build.is_wide(each) or is_given(each))):
        op, operands = build.instruction(each).op, build.operands(each)
        own = [conditions.get(operand) for operand in operands]
        if build.literal(each) is not None or op == "number":
            conditions[each] = build.constant(False, torch.bool) if build.literal(each) == 0 else None
        elif is_given(each):
            conditions[each] = each if each.dtype == torch.bool else build("ne", build.cast(each, torch.float32), 0)
        elif op == "where" and is_given(operands[0]):
            sides = [joined("and", [operands[0], own[1]]), joined("and", [build("xor", operands[0], True), own[2]])]
            conditions[each] = joined("or", sides)
        elif op in ("mul", "cast", "detach", "add", "sub", "minimum", "maximum"):
            conditions[each] = joined("and" if op == "mul" else "or", own)
    return conditions.get(value)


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
