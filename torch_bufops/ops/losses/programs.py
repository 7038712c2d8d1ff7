"""A loss as a program over rows, and the program that computes it and its gradients from stored logits.

A loss reads each head's logits as an "mn" input, and side tensors as "t", "n" or "tn". It writes "t" results.
A layer's own bias has the name that `bias_of` gives. Stored logits include it, so that they are rounded as in eager.
"""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property, lru_cache

import torch

from ...epilogue.builder import Value
from ...epilogue.row_gradients import RowGradients
from ...epilogue.rows import ROW_REDUCTIONS, Port, RowBuilder, RowProgram


def bias_of(head: str) -> str:
    return f"bias_{head}"


def gradient_of(port: Port) -> str:
    return f"of_{port.name}"


def result_name(index: int, differentiated: bool) -> str:
    return f"{'result' if differentiated else 'metric'}{index}"


def is_differentiated(result: Port) -> bool:
    return result.name.startswith("result")


@dataclass(frozen=True)
class TrainedLoss:
    """`trained` are the inputs whose gradients are wanted. That of a class vector is written for each token."""

    program: RowProgram
    trained: tuple[Port, ...] = ()
    precise: tuple[Port, ...] = ()  # trained class vectors whose gradient needs more bits than the logits have

    @property
    def heads(self) -> list[Port]:
        return [port for port in self.program.inputs if port.axes == "mn"]

    @property
    def stored(self) -> list[Port]:
        return [port for port in self.trained if holders(self)[port] == port]


class Derivation:
    """A loss's instructions in a new builder, to derive one program from. Without `detaches` it has no gradients."""

    def __init__(self, loss: TrainedLoss, detaches: bool = True) -> None:
        self.loss, self.build, program = loss, RowBuilder(), loss.program
        values = self.build.include(program, lambda step, given: None if detaches or step.op != "detach" else given[0])
        pairs = zip(program.program, values, strict=True)
        self.inputs = {program.inputs[int(step.literal or 0)]: value for step, value in pairs if step.op == "input"}
        self.outputs = {each.port: values[each.value] for each in program.outputs}
        self.results = list(self.outputs.values())

    @cached_property
    def gradients(self) -> RowGradients:
        trained = ((port, value) for port, value in self.outputs.items() if is_differentiated(port))
        upstream = [(value, self.build.read(gradient_of(port), "t")) for port, value in trained]
        return RowGradients(self.build, upstream, [self.inputs[port] for port in self.loss.trained])

    @cached_property
    def labels(self) -> list[Value]:
        """The picked columns that side tensors name, unlike those of an argmax."""
        columns = dict.fromkeys(self.build.operands(each)[1] for each in self.made_by("pick"))
        return [each for each in columns if self.build.ops_behind(each).isdisjoint({*ROW_REDUCTIONS, "pick"})]

    def made_by(self, *ops: str) -> list[Value]:
        return [each for each in self.build.behind(*self.results) if self.build.instruction(each).op in ops]

    def picks_from(self, inputs: Collection[Value], values: list[Value]) -> list[Value]:
        picks = (each for each in self.build.behind(*values) if self.build.instruction(each).op == "pick")
        return [each for each in picks if self.build.operands(each)[0] in inputs]

    def from_stored(self, values: list[Value]) -> list[Value]:
        """`values`, for logits that hold their layers' biases already."""
        biases = {value for port, value in self.inputs.items() if port.name.startswith(bias_of(""))}
        gone = (*biases, *self.picks_from(biases, values))
        return self.build.substituted(values, dict.fromkeys(gone, self.build.constant(-0.0, torch.float32)))

    def with_given_statistics(self, values: list[Value]) -> list[Value]:
        """`values`, reading the shift and the total of the loss's only softmax."""
        names = {"shift": "shift", "exp_sum": "total"}
        given = {each: self.build.read(name, "t") for op, name in names.items() for each in self.made_by(op)}
        return self.build.substituted(values, given)


@lru_cache(maxsize=1024)
def holders(loss: TrainedLoss) -> dict[Port, Port]:
    """For each trained input, the one whose written gradient is its own too. A bias has that of its logits."""
    own = Derivation(loss)
    gradients = {port: own.gradients.of(own.inputs[port]) for port in loss.trained}
    heads = {gradient: port for port, gradient in gradients.items() if port.axes == "mn"}
    sharing = {port for port in loss.trained if port.axes == "n" and port not in loss.precise}
    return {port: heads.get(gradient, port) if port in sharing else port for port, gradient in gradients.items()}


@lru_cache(maxsize=1024)
def from_logits(loss: TrainedLoss, writes_results: bool, reads_statistics: bool = False) -> RowProgram:
    """Writes the gradients, and perhaps the results. Raises Unsupported if a step has no derivative."""
    own = Derivation(loss)
    written: dict[Port, Value] = {}
    for port in loss.stored:
        name, gradient = gradient_of(port), own.gradients.of(own.inputs[port])
        parts = {name: gradient}
        if port in loss.precise:  # two parts that 16 bits can hold
            upper = own.build.rounded(gradient, torch.bfloat16)
            parts = {name: upper, f"{name}_rest": own.build("sub", gradient, upper)}
        written |= {Port(each, "t" if port.axes == "t" else "mn"): part for each, part in parts.items()}
    written |= own.outputs if writes_results else {}
    values = own.with_given_statistics(list(written.values())) if reads_statistics else list(written.values())
    for port, value in zip(written, own.from_stored(values), strict=True):
        own.build.write(*port, value)
    return own.build.runnable("loss_rows")
