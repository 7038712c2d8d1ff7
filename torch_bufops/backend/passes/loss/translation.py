"""A loss's steps as a program over rows, and drafts of the matrices and vectors that it reads.

It goes back from the results. A cut of the tokens or the classes is carried along, and applied to what is read.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from ....epilogue import builder
from ....epilogue.aten import Term
from ....epilogue.builder import Unsupported
from ....epilogue.calls import translate_call
from ....epilogue.rows import Port, RowBuilder, RowProgram
from ....ops.losses.likelihoods import cross_entropy, negative_likelihood
from ....ops.losses.programs import bias_of
from ....toolchain.sizes import hint_of
from ...dynamo import Rewrite, Step, Value
from ...dynamo.steps import comparable, hints
from ..attention.found import number
from .formulas import FORMULAS
from .regions import (
    CUTS,
    PERMUTATIONS,
    REDUCTIONS,
    RESHAPES,
    SOFTMAXES,
    Loss,
    cuts_nothing,
    has_rows_of_classes,
    layer_operands,
    one_class,
)

aten = torch.ops.aten

MAX_CLASSES = 2**24  # an argmax is returned as a float
_FILLS = {"zeros_like": 0, "ones_like": 1, "new_zeros": 0, "new_ones": 1}

Cuts = tuple[Any, ...]  # the steps that follow a value, in order; first an Iteration, if the value is inside a loop


class Iteration(NamedTuple):
    """Of a loop over the first axis, whose results are stacked. All iterations must give the same program."""

    place: int
    iterations: int

    def starts_with(self, step: Step) -> bool:
        is_select = step.name == "select" and not step.obstacle and step["dim"] % step.source.rank == 0
        return is_select and (step["index"], step.source.shape[0]) == self


class Translation:
    """It passes over the `skipped` cuts of the tokens. The losses after them then read `labels` for all tokens."""

    def __init__(
        self,
        draft: Rewrite,
        loss: Loss,
        steps: Collection[Step],
        skipped: Collection[Step] = (),
        labels: Mapping[Step, Value] | None = None,
    ) -> None:
        self._skipped, self._all_labels = skipped, labels or {}
        self.build = RowBuilder()
        self._draft, self._loss, self._steps = draft, loss, steps
        self._operands: dict[str, list[Value]] = {}
        self._names: dict[Any, str] = {}
        self.of = cache(self._of)

    def program(self, outputs: dict[str, builder.Value]) -> RowProgram:
        for name, value in outputs.items():
            self.build.write(name, "t", self.build.cast(value, torch.float32))
        return self.build.program("loss")

    def reached_from(self, results: list[builder.Value]) -> set[Port]:
        """The inputs that a gradient of `results` reaches."""
        reached = map(self.build.instruction, self.build.behind(*results, follows=self.build.passes_gradient))
        ports = {self.build.ports[int(step.literal or 0)] for step in reached if step.op == "input"}
        return {port for port in ports if any(each.requires_grad for each in self._operands.get(port.name, ()))}

    def finish(
        self, outputs: dict[str, builder.Value], differentiated: list[builder.Value]
    ) -> tuple[RowProgram, list[Value]]:
        """The program that writes `outputs`, and its operands. Those that no gradient reaches are detached."""
        draft = self._draft
        program = self.program(outputs)
        trained = self.reached_from(differentiated)
        operands = []
        for port in program.inputs:
            own = self._operands[port.name]
            if port in trained and port.axes == "tn" and own[0].requires_grad:
                raise Unsupported("they meet another tensor of their size that needs a gradient")
            operands += [
                draft(aten.detach.default, each) if each.requires_grad and port not in trained else each for each in own
            ]
        heads = [self._operands[port.name] for port in program.inputs if port.axes == "mn"]
        if len({(hints(x.example)[0], weight.shape[0], x.dtype) for x, weight in heads}) != 1:
            raise Unsupported("its heads differ in their tokens, classes or type")
        if not 0 < hint_of(heads[0][1].example.shape[0]) <= MAX_CLASSES or any(0 in x.shape[1:] for x, _ in heads):
            raise Unsupported(f"a head is empty, or has more than {MAX_CLASSES} classes")
        return program, operands

    def _of(self, value: Value, tokens: Cuts = (), classes: Cuts = ()) -> builder.Value:
        step = value.step
        if value.requires_grad and not any(each.requires_grad for each in step.inputs):
            raise Unsupported(f"`{step.node.name}` reads a tensor that was changed in place, unseen by autograd")
        result = self._translated(value, tokens, classes)
        stops = not value.requires_grad and any(each.requires_grad for each in step.inputs)
        return self.build.detached(result) if stops else result

    def _translated(self, value: Value, tokens: Cuts, classes: Cuts) -> builder.Value:
        build, step = self.build, value.step
        if step.name == "stack":
            iterations = {
                self.of(each, (Iteration(place, len(step.operands)), *tokens))
                for place, each in enumerate(step.operands)
            }
            if len(iterations) > 1:
                raise Unsupported("the iterations of a loop over them differ")
            return iterations.pop()
        if (iteration := _iteration_in(tokens)) and iteration.starts_with(step):
            return self.of(step.source, tokens[1:], classes)
        if step in self._loss.layers:
            return self._head(step, tokens, classes)
        if step.name in RESHAPES | PERMUTATIONS or cuts_nothing(step) or step in self._skipped:
            return self.of(step.source, tokens, classes)
        if step.name in CUTS:
            is_of_classes = value in self._loss.class_axes and step["dim"] % step.source.rank == step.source.rank - 1
            return (
                self.of(step.source, tokens, (step, *classes))
                if is_of_classes
                else self.of(step.source, (step, *tokens), classes)
            )
        if step.name in SOFTMAXES:
            if classes:
                raise Unsupported("classes are cut off after their softmax")
            scores = self._scores(step, tokens)
            return build.softmax(scores) if step.name == "_softmax" else build.log_softmax(scores)
        if step.name in REDUCTIONS:
            return self._reduction(value, tokens)
        terms = {
            name: Term(self._operand(each, value, tokens, classes), each.example)
            if isinstance(each, Value)
            else number(each)
            for name, each in step.arguments.items()
        }
        if step.name in FORMULAS:
            return FORMULAS[step.name](build, **{name: self._as_float(each) for name, each in terms.items()})
        return translate_call(build, step.name, terms, value.dtype)

    def _as_float(self, argument: Any) -> Any:
        if isinstance(argument, Term):
            return self.build.cast(argument.value, torch.float32)
        return argument if isinstance(argument, str) else self.build.constant(argument, torch.float32)

    def _scores(self, step: Step, tokens: Cuts) -> builder.Value:
        if step.source not in self._loss.class_axes:  # only the probabilities beside them come from a head
            return self._operand(step.source, step["target"], tokens, ())
        return self.build.cast(self.of(step.source, tokens), torch.float32)

    def _reduction(self, value: Value, tokens: Cuts) -> builder.Value:
        build, step = self.build, value.step
        scores = self._scores(step, tokens)
        if not build.is_wide(scores) or (step.name == "sum" and not step.source.dtype.is_floating_point):
            raise Unsupported(f"`{step.name}` does not reduce floats that vary with the class")
        match step.name:
            case "logsumexp":
                return build.logsumexp(scores)
            case "sum" | "mean":
                total = build.reduce("row_sum", scores)
                return total if step.name == "sum" else build("div", total, build.width(scores))
            case "var":
                width = build.width(scores)
                centred = build("sub", scores, build("div", build.reduce("row_sum", scores), width))
                freedom = build("sub", width, 1 if step["correction"] is None else number(step["correction"]))
                return build("div", build.reduce("row_sum", build("mul", centred, centred)), freedom)
            case "linalg_vector_norm" if step["ord"] == 2:
                squares = build.reduce("row_sum", build("mul", scores, scores))
                is_zero = build("eq", squares, 0)  # where eager's gradient is zero too
                return build("where", is_zero, 0, build("sqrt", build("where", is_zero, 1, squares)))
            case "linalg_vector_norm":
                raise Unsupported("its norm is not the Euclidean one")
            case "amax" | "amin":
                return build.reduce(f"row_{step.name[1:]}", scores)
            case "argmax" | "max":
                column = build.argmax(build.rounded(scores, step.source.dtype))
                return build.pick(scores, column) if value is step.result and step.name == "max" else column
            case "gather":
                return build.pick(scores, self._labels(step["index"], tokens))
            case "index":
                labels = self._labels(step["indices"][1], tokens)
                classes = build.constant(number(step.source.example.shape[1]), labels.dtype)
                return build.pick(scores, build("where", build("lt", labels, 0), build("add", labels, classes), labels))
        return self._likelihood(step, scores, tokens)

    def _likelihood(self, step: Step, scores: builder.Value, tokens: Cuts) -> builder.Value:
        build, target, smoothing = self.build, step["target"], number(step.arguments.get("label_smoothing", 0.0))
        weights = step["weight"] and self._read(step["weight"], "n", (), ())
        if target.dtype.is_floating_point:
            like = step.source if step.source in self._loss.class_axes else target
            shares = build.cast(self._operand(target, like, tokens, ()), torch.float32)
            shares = (
                build("add", build("mul", shares, 1 - smoothing), build("div", smoothing, build.width(scores)))
                if smoothing
                else shares
            )
            terms = build("mul", build.log_softmax(scores), build("mul", shares, weights) if weights else shares)
            return build("mul", build.reduce("row_sum", terms), -1)
        labels = self._labels(self._all_labels.get(step, target), tokens), number(step["ignore_index"])
        if step.name == "nll_loss_nd":
            return negative_likelihood(build, scores, *labels, weights)
        return cross_entropy(build, scores, *labels, smoothing, weights)

    def _labels(self, labels: Value, tokens: Cuts) -> builder.Value:
        if labels.dtype != torch.int64:
            raise Unsupported("its targets are not int64 class indices")
        return self._read(labels, "t", tokens, ())

    def _head(self, layer: Step, tokens: Cuts, classes: Cuts) -> builder.Value:
        draft, (x, weight, bias) = self._draft, layer_operands(layer)
        if layer.name == "addmm" and (layer["alpha"], layer["beta"]) != (1, 1):
            raise Unsupported("its addmm is scaled")
        if any(key[0] is layer and key != (layer, _key(tokens), _key(classes)) for key in self._names):
            raise Unsupported("its terms are over different tokens or classes")
        name, is_new = self._name("logits", layer, tokens, classes)
        if is_new:
            weight = (
                draft.in_time(weight) if has_rows_of_classes(layer) else draft(aten.t.default, draft.in_time(weight))
            )
            self._operands[name] = [
                cut_tokens(self._draft, self._loss, draft.in_time(x), tokens, x.example.shape[-1:]),
                self._of_classes(weight, 0, classes),
            ]
        logits = self.build.read(name, "mn")
        if bias and bias.shape == layer.result.shape[-1:]:
            self._operands[bias_of(name)] = [self._of_classes(draft.in_time(bias), 0, classes)]
            return self.build("add", logits, self.build.read(bias_of(name), "n"))
        return self.build("add", logits, self._side(bias, layer.result, tokens, classes)) if bias else logits

    def _operand(self, operand: Value, result: Value, tokens: Cuts, classes: Cuts) -> builder.Value:
        """As it broadcasts against `result`."""
        axis = self._loss.class_axes.get(result)
        if operand.step not in self._steps:
            return self._side(operand, result, tokens, classes)
        if operand in self._loss.class_axes:
            if self._loss.class_axes[operand] != axis:
                raise Unsupported("its heads' classes lie along different axes")
            return self.of(operand, tokens, classes)
        if axis and (1,) * (result.rank - operand.rank) + operand.shape != comparable(one_class(result, axis)):
            raise Unsupported(f"`{result.step.node.name}` mixes the tokens")
        return self.of(operand, tokens)

    def _side(self, side: Value, result: Value, tokens: Cuts, classes: Cuts) -> builder.Value:
        draft, axis, step = self._draft, self._loss.class_axes.get(result), side.step
        if step.name in (*_FILLS, "full_like", "new_full") and not (step.obstacle or side.requires_grad):
            fill = _FILLS[step.name] if step.name in _FILLS else number(step["fill_value"])
            return self.build.rounded(self.build.constant(fill, builder.working_dtype(side.dtype)), side.dtype)
        sizes, tensor = (1,) * (result.rank - side.rank) + side.shape, draft.in_time(side)
        if tensor.example.device != result.example.device:
            tensor = draft(aten._to_copy.default, tensor, device=result.example.device)
        if axis is None or sizes[axis] == 1:
            axes, shape = "t", one_class(result, axis) if axis else list(result.example.shape)
        elif all(size == 1 for place, size in enumerate(sizes, -len(sizes)) if place != axis):
            return self._read(draft(aten.reshape.default, tensor, [-1]), "n", (), classes, side)
        else:
            axes, shape = "tn", list(result.example.shape)
        tensor = draft(aten.expand.default, tensor, shape)
        tensor = draft(aten.movedim.int, tensor, axis, -1) if axes == "tn" else tensor
        return self._read(tensor, axes, tokens, classes, (side, result.shape))

    def _read(self, tensor: Value, axes: str, tokens: Cuts, classes: Cuts, key: Any = None) -> builder.Value:
        if (iteration := _iteration_in(tokens)) and axes == "t" and iteration.starts_with(_regrouped(tensor).step):
            tensor, tokens = _regrouped(tensor).step.source, tokens[1:]
        name, is_new = self._name("side", (key or _regrouped(tensor), axes), tokens, classes if axes != "t" else ())
        if is_new:
            own = self._draft.in_time(tensor)
            own = (
                own
                if axes == "n"
                else cut_tokens(self._draft, self._loss, own, tokens, own.example.shape[-1:] if axes == "tn" else ())
            )
            self._operands[name] = [own if axes == "t" else self._of_classes(own, -1, classes)]
        return self.build.read(name, axes, tensor.dtype)

    def _name(self, kind: str, source: Any, tokens: Cuts, classes: Cuts) -> tuple[str, bool]:
        is_new = (key := (source, _key(tokens), _key(classes))) not in self._names
        return self._names.setdefault(key, f"{kind}{len(self._names)}"), is_new

    def _of_classes(self, tensor: Value, axis: int, cuts: Cuts) -> Value:
        for cut in cuts:
            tensor = self._draft(cut.op, **cut.arguments | {"self": tensor, "dim": axis})
        return tensor


def cut_tokens(draft: Rewrite, loss: Loss, tensor: Value, cuts: Sequence[Step], rest: Any) -> Value:
    """With one axis for the tokens that the cuts leave, followed by the `rest` of its sizes."""
    for cut in cuts:
        sizes = cut.source.example.shape[: -1 if cut.source in loss.class_axes else None]
        tensor = draft(aten.reshape.default, tensor, [*sizes, *rest])
        tensor = draft(cut.op, **cut.arguments | {"self": tensor, "dim": cut["dim"] % cut.source.rank})
    sizes = tensor.example.shape[: tensor.rank - len(rest)]
    return draft(aten.reshape.default, tensor, [math.prod(sizes), *rest])


def _iteration_in(tokens: Cuts) -> Iteration | None:
    return tokens[0] if tokens and isinstance(tokens[0], Iteration) else None


def _regrouped(labels: Value) -> Value:
    """What they are a reshaped form of, so that one tensor of labels is read once."""
    while (
        labels.step.name in RESHAPES - {"expand"}
        and not labels.step.obstacle
        and labels.dtype == labels.step.source.dtype
    ):
        labels = labels.step.source
    return labels


def _key(cuts: Cuts) -> tuple[Any, ...]:
    """Equal for the same cuts, written twice."""
    if any(isinstance(each, Iteration) for each in cuts):
        raise Unsupported("a loop over them reads more than its own part of them and of the labels")
    return tuple(
        (
            cut.name,
            cut.source.shape,
            cut["dim"] % cut.source.rank,
            *(str(each) for name, each in cut.arguments.items() if name not in ("self", "dim")),
        )
        for cut in cuts
    )
