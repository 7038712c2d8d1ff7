"""Could a plain Triton kernel's loads run ahead of its matmuls, in a warp of their own?

That warp would repeat the kernel's loops and address arithmetic, and issue each load as soon as a buffer is free.
So a load must not need anything that the rest of the kernel, or another block, has yet to do.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ..toolchain.compiler import compile_kernel
from . import ir
from .dataflow import Dataflow
from .ir import Op, Value
from .source import Stack, authors_frame

_MATMULS = ("tt.dot", "tt.dot_scaled")
_LOADS = ("tt.load", "tt.descriptor_load", "tt.descriptor_gather")
_ATOMIC_UPDATES = ("tt.atomic_rmw", "tt.atomic_cas")
_ATOMICS = (*_ATOMIC_UPDATES, "tt.atomic_load", "tt.atomic_poll")  # all that read
_DESCRIPTOR_WRITES = ("tt.descriptor_store", "tt.descriptor_reduce", "tt.descriptor_scatter")
_WRITES = ("tt.store", "tt.atomic_store", *_ATOMIC_UPDATES, *_DESCRIPTOR_WRITES)

Refusals = Iterator[tuple[str, Stack]]


@dataclass(frozen=True)
class Verdict:
    """A refusal has a reason, and the place in the kernel that it is about."""

    ok: bool
    reason: str | None = None
    file: str | None = None
    line: int | None = None

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return "warp-specializable" if self.ok else f"{self.file}:{self.line}: {self.reason}"


def warp_specializable(kernel: Any, /, *args: Any, **kwargs: Any) -> Verdict:
    """Judge a `@triton.jit` kernel as compiled for these example arguments, which are assumed not to alias."""
    if kernel.is_gluon():
        raise TypeError(f"{kernel.__name__} is a Gluon kernel, which sets its own warp roles; check it with simulate")
    binary, _ = compile_kernel(kernel, *args, **kwargs)
    for reason, stack in _Analysis(ir.parse(binary.text("ttir"))).refusals():
        frame = authors_frame(stack)
        return Verdict(False, reason, frame.file, frame.line) if frame else Verdict(False, reason)
    return Verdict(True)


class _Analysis:
    def __init__(self, function: ir.Function) -> None:
        self.function = function
        self.flow = flow = Dataflow(function)
        self.loads = [op for op in flow.ops if op.name in _LOADS]
        self.matmuls = [op for op in flow.ops if op.name in _MATMULS]
        self.looped_matmuls = [op for op in self.matmuls if flow.loops_around(op)]
        self.operand_loads = [
            load for op in self.looped_matmuls for factor in _factors(op) for load in self.loads_of(op, factor)
        ]
        # The loading warp must also fetch whatever those loads need: gather indices, loop bounds.
        needed = flow.slice(value for load in self.operand_loads for value in load.operands + flow.conditions(load))
        self.early_loads = {*self.operand_loads, *(op for op in flow.definitions(needed) if op.name in _LOADS)}

    def refusals(self) -> Refusals:
        """The most basic first."""
        yield from self.hidden_effects()
        yield from self.nothing_to_overlap()
        yield from self.waits_for_other_blocks()
        yield from self.loads_that_need_a_result()
        yield from self.loads_after_stores()
        yield from self.mixed_operands()

    def hidden_effects(self) -> Refusals:
        for op in self.flow.ops:
            if op.name == "tt.call":
                yield "a call that is not inlined hides its loads and stores", op.stack
            elif op.attribute("pure") == "false" and any(self.is_address(value) for value in op.operands):
                yield "impure assembly or an external function is given a pointer, and may write through it", op.stack

    def nothing_to_overlap(self) -> Refusals:
        if not self.looped_matmuls:
            place = self.matmuls[0] if self.matmuls else self.function
            yield "there is no matmul in a loop, so there is nothing for loads to run ahead of", place.stack
        elif not self.operand_loads:
            yield (
                "no operand of the matmul is loaded in its loop, so nothing can run ahead",
                self.looped_matmuls[0].stack,
            )

    def waits_for_other_blocks(self) -> Refusals:
        reason = "this polls memory that other blocks change, and no load may run ahead of that"
        for wait in self.flow.ops:
            if wait.name == "tt.atomic_poll":
                yield reason, wait.stack
            elif wait.name == "scf.while":
                body = [op for region in wait.regions for op in region.walk()]
                for op in self.sources(self.flow.conditions(body[0])):
                    if _sees_other_blocks(op) and op in body:
                        yield reason, op.stack

    def loads_that_need_a_result(self) -> Refusals:
        for load in self.loads:
            needs = [("the address or mask of this load", _address(load))]
            if load in self.early_loads:
                needs.append(("whether this load runs", self.flow.conditions(load)))
            for subject, values in needs:
                for op in self.sources(values):
                    if op.name in _MATMULS:
                        yield f"{subject} depends on the result of the matmul on line {_line(op)}", load.stack
            for op in self.sources(_address(load) + self.flow.conditions(load)):
                if _sees_other_blocks(op):
                    yield f"this load depends on what line {_line(op)} sees of other blocks' progress", load.stack

    def loads_after_stores(self) -> Refusals:
        writes = [(op, self.tensors(op.operands[0])) for op in self.flow.ops if op.name in _WRITES]
        for load in self.loads:
            loaded = self.tensors(load.operands[0])
            for write, written in writes:
                if loaded & written and (self.flow.may_precede(write, load) or self.reads_earlier_lap(load, write)):
                    name = min(loaded & written)
                    yield f"{name} is stored on line {_line(write)} and then loaded again, in that order", load.stack

    def mixed_operands(self) -> Refusals:
        for matmul in self.looped_matmuls:
            per_factor = [self.loads_of(matmul, factor) for factor in _factors(matmul)]
            loads = [load for loads in per_factor for load in loads]
            by_pointer = [load for load in loads if load.name == "tt.load"]
            if sum(map(bool, per_factor)) > 1 and 0 < len(by_pointer) < len(loads):
                reason = (
                    f"the matmul on line {_line(matmul)} has one operand loaded by descriptor and this one by "
                    "pointers; a loading warp uses one kind of copy, so load both the same way"
                )
                yield reason, by_pointer[0].stack

    def reads_earlier_lap(self, load: Op, write: Op) -> bool:
        """Whether a load that comes first in a loop may see what a previous iteration wrote."""
        loops = self.flow.common_loops(load, write)
        if not loops:
            return False
        if load in self.early_loads or _place(load) != _place(write):
            return True
        # Each iteration updates a tile of its own, if the place moves with every loop. Were it to come back to a
        # tile, no harm is done: no matmul waits for this load, so it can stay beside the store.
        moving = self.flow.slice(_place(load))
        return not all(any(moving.intersection(region.entry.arguments) for region in loop.regions) for loop in loops)

    def sources(self, values: list[Value]) -> list[Op]:
        return self.flow.definitions(self.flow.slice(values))

    def loads_of(self, matmul: Op, factor: Value) -> list[Op]:
        """The loads, in a loop with the matmul, whose data makes up one of its factors."""
        data = self.flow.slice([factor], lambda op: [] if op.name in _LOADS + _MATMULS else op.operands)
        return [op for op in self.flow.definitions(data) if op.name in _LOADS and self.flow.common_loops(op, matmul)]

    def origins(self, address: Value) -> set[Value]:
        return self.flow.slice([address], _address_operands)

    def is_address(self, value: Value) -> bool:
        return any(self.is_tensor_parameter(origin) for origin in self.origins(value))

    def is_tensor_parameter(self, value: Value) -> bool:
        parameter = self.flow.parameters.get(value)
        return parameter is not None and (parameter.type.element.startswith("ptr<") or bool(parameter.type.shape))

    def tensors(self, address: Value, seen: frozenset[Op] = frozenset()) -> set[str]:
        """Names for the tensors that a pointer or a descriptor may lead into."""
        origins = self.origins(address)
        names = {self.flow.parameters[value].name for value in origins if self.is_tensor_parameter(value)}
        for table in self.flow.definitions(origins):  # as in a grouped GEMM, which loads its operands' addresses
            if table.name in _LOADS and table not in seen:
                names |= {f"a tensor listed in {name}" for name in self.tensors(table.operands[0], seen | {table})}
        return names or {"a tensor given by a raw address"}


def _factors(matmul: Op) -> list[Value]:
    return matmul.operands[:-1]  # the last is the accumulator


def _address(load: Op) -> list[Value]:
    return load.operands[:2] if load.name == "tt.load" else load.operands  # a third would only fill masked lanes


def _place(access: Op) -> list[Value]:
    """The pointers, or the descriptor and its coordinates."""
    if not access.name.startswith("tt.descriptor"):
        return access.operands[:1]
    return access.operands if access.name in _LOADS else access.operands[:-1]


def _address_operands(op: Op) -> list[Value]:
    """The operands that an op's result may point into, as opposed to offsets and conditions."""
    if op.name in ("tt.addptr", "tt.make_tensor_descriptor"):
        return op.operands[:1]
    if op.name == "arith.select":
        return op.operands[1:]
    return [] if op.name in _LOADS + _ATOMICS else op.operands


def _sees_other_blocks(op: Op) -> bool:
    is_opaque_read = op.attribute("pure") == "false" and bool(op.operands)
    return op.name in _ATOMICS or op.attribute("isVolatile") == "true" or is_opaque_read


def _line(op: Op) -> int | None:
    frame = authors_frame(op.stack)
    return frame.line if frame else None
