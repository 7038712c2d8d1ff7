"""Turn a kernel's IR into closures, once. Control flow runs as generators, so that a role can block anywhere."""

import re
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import elementwise, pipeline_ops, pointer_ops, tiles
from .faults import FaultKind, KernelFault, Site, unsupported
from .formats import format_of
from .intrinsics import Function as Computation
from .ir import Block, Function, Op, Region, Value
from .pipeline_ops import InFlight
from .roles import Role, Run, ThreadBlock, Wait, merge

Step = Callable[[Role, list[Any]], Run | None]  # given the role and its registers; returns a generator if it may block
Body = Callable[[Role, Sequence[Any]], Run]  # given a region's arguments; its generator returns what the region yields

_TERMINATORS = {
    *("scf.yield", "scf.condition", "cf.br", "cf.cond_br", "tt.return", "tt.reduce.return", "tt.scan.return"),
    *("ttg.warp_yield", "ttg.warp_return"),
}
_NO_OPS = {
    *("gpu.barrier", "ttg.barrier", "ttg.local_barrier"),  # a role is one thread here
    "tt.grid_dependency_launch_dependents",  # a launch starts once the one before it has ended
    *("ttg.local_dealloc", "llvm.intr.assume"),  # for the compiler only
}
_PASS_ACCUMULATORS_ON = {"scf.for", "scf.while", "scf.if", "ttng.warp_group_dot", "ttng.warp_group_dot_wait"}


class Program:
    """A kernel, ready to run."""

    def __init__(self, function: Function) -> None:
        self.function = function
        ops = list(function.body.walk())
        used = {value for op in ops for value in op.operands}
        # A kernel that acts on what an atomic returns may order its blocks by it, and that is not tracked.
        self.blocks_synchronize = any(op.name.startswith("tt.atomic") and used.intersection(op.results) for op in ops)
        self.overlaps_previous_kernel = any(map(_waits_for_previous_kernel, ops))
        self._swizzled = any(op.name == "ttg.memdesc_reinterpret" for op in ops)
        self._constants: list[Any] = [None] * function.value_count
        self._maybe_in_flight = _values_maybe_in_flight(function, ops)
        self._role_name = function.name  # of the code being prepared
        self._in_combiner = False
        self._body = self._region(function.body)

    def run(self, block: ThreadBlock, arguments: Sequence[Any]) -> None:
        role = Role(block, self.function.name, self.function.warps, list(self._constants))
        block.start(role, self._body(role, arguments))
        block.run()
        pipeline_ops.check_nothing_in_flight(role)
        for each in block.roles:  # roles form reference cycles, which must not keep tiles and tensors alive
            each.registers.clear()

    def _region(self, region: Region) -> Body:
        if len(region.blocks) == 1:
            return self._block(region.entry)
        blocks = {block.label: (self._block(block), _successors(block.ops[-1])) for block in region.blocks}

        def run(role: Role, values: Sequence[Any]) -> Run:
            body, successors = blocks[region.entry.label]
            while True:
                values = yield from body(role, values)
                if not successors:
                    return values
                label, passed = successors[0 if len(successors) == 1 or values[0] else 1]
                (body, successors), values = blocks[label], values[passed]

        return run

    def _block(self, block: Block) -> Body:
        steps: list[tuple[Op, Step]] = []
        outputs: list[Value] = []
        for op in block.ops:
            if op.name in _TERMINATORS:
                outputs = op.operands
                continue
            try:
                step = self._step(op)
            except KernelFault as fault:
                fault.site = fault.site or Site(self._role_name, op.stack)
                raise
            if step is not None:
                suspects = [value for value in op.operands if value in self._maybe_in_flight]
                if suspects and op.name not in _PASS_ACCUMULATORS_ON:
                    steps.append((op, _read_accumulators(suspects)))
                steps.append((op, step))
        arguments = block.arguments

        def run(role: Role, values: Sequence[Any]) -> Run:
            registers = role.registers
            for argument, value in zip(arguments, values, strict=True):
                registers[argument] = value
            for role.op, step in steps:
                if (rest := step(role, registers)) is not None:
                    yield from rest
            return [registers[output] for output in outputs]

        return run

    def _step(self, op: Op) -> Step | None:
        if _waits_for_previous_kernel(op):
            return lambda role, registers: role.follow_previous_kernel()
        if op.name == "tt.elementwise_inline_asm" and "ld.relaxed." in op.text:
            return _effect(op, pointer_ops.guess)
        if op.name in _NO_OPS:
            return None
        if op.name == "arith.constant":
            with np.errstate(all="ignore"):
                self._constants[op.results[0]] = elementwise.constant(op)
            return None
        if function := elementwise.build(op, self._in_combiner):
            return _computation(op, function)
        if self._in_combiner:
            raise unsupported(f"{op.name} inside a reduction")
        if op.name in tiles.BUILDERS:
            return _computation(op, tiles.BUILDERS[op.name](op))
        if builder := _EFFECTS.get(op.name):
            return _effect(op, builder(op))
        match op.name:
            case "ttg.local_alloc":
                return _effect(op, pipeline_ops.allocate(op, self._swizzled))
            case "ttng.wait_barrier":
                return lambda role, registers: pipeline_ops.wait_barrier(role, *[registers[v] for v in op.operands])
            case "tt.reduce" | "tt.scan":
                return self._reduction(op)
            case "scf.for":
                return _control(op, self._for(op))
            case "scf.while":
                return _control(op, self._while(op))
            case "scf.if":
                return _control(op, self._if(op))
            case "ttg.warp_specialize":
                return _control(op, self._warp_specialize(op))
        raise unsupported(f"the op {op.name}")

    def _reduction(self, op: Op) -> Step:
        self._in_combiner = True
        body = self._region(op.regions[0])
        self._in_combiner = False
        reduction = tiles.reduce if op.name == "tt.reduce" else tiles.scan

        def run(role: Role, *operands: np.ndarray) -> Any:
            results = reduction(op, lambda slices: _finish(body(role, slices)), operands)
            return results[0] if len(results) == 1 else results

        return _effect(op, run)

    def _for(self, op: Op) -> Body:
        body = self._region(op.regions[0])
        # The counter's type is printed last, and not at all for `index`.
        mask = (1 << 8 * format_of(op.types[-1]).size) - 1 if op.keyword == "unsigned" else None

        def run(role: Role, operands: Sequence[Any]) -> Run:
            start, stop, step, *carried = operands
            if mask is not None:
                start, stop, step = start & mask, stop & mask, step & mask
            if step <= 0 and start < stop:
                raise KernelFault(FaultKind.DEADLOCK, f"a loop from {start} to {stop} in steps of {step} never ends")
            for counter in range(start, stop, max(step, 1)):
                signed = counter if mask is None or counter <= mask // 2 else counter - mask - 1
                carried = yield from body(role, (signed, *carried))
            return carried

        return run

    def _while(self, op: Op) -> Body:
        before, after = map(self._region, op.regions)

        def run(role: Role, carried: Sequence[Any]) -> Run:
            block = role.block
            while True:
                changes = block.changes
                proceed, *values = yield from before(role, carried)
                if not proceed:
                    return values
                previous, carried = carried, (yield from after(role, values))
                if block.changes == changes and all(map(_is_same, previous, carried)):
                    role.op = op
                    yield _poll(block)

        return run

    def _if(self, op: Op) -> Body:
        branches = [self._region(region) for region in op.regions]

        def run(role: Role, operands: Sequence[Any]) -> Run:
            taken = 0 if operands[0] else 1
            return (yield from branches[taken](role, ())) if taken < len(branches) else ()

        return run

    def _warp_specialize(self, op: Op) -> Body:
        outer_name, partitions = self._role_name, []
        for number, region in enumerate(op.regions):
            self._role_name = _role_name(op, region, number)
            partitions.append((self._role_name, self._region(region), _warp_count(region)))
        self._role_name = outer_name
        (default_name, default, _), *workers = partitions
        # Producers go first, so that a race is usually reported at the access that the author meant to come second.
        workers.sort(key=lambda worker: worker[2])

        def run(role: Role, captured: Sequence[Any]) -> Run:
            tasks = []
            for name, body, warps in workers:
                worker = Role(role.block, name, warps, list(self._constants), parent=role)
                tasks.append(role.block.start(worker, body(worker, captured)))
            role.tick()
            role.name = default_name
            yield Wait(lambda: True, None)
            results = yield from default(role, ())
            yield Wait(lambda: all(task.is_done for task in tasks), None)
            for task in tasks:
                merge(role.clock, task.role.clock)
                merge(role.inherited, task.role.clock)
            role.name = outer_name
            return results

        return run


def _waits_for_previous_kernel(op: Op) -> bool:
    is_assembly = op.name == "tt.elementwise_inline_asm"
    return op.name == "tt.grid_dependency_wait" or (is_assembly and "griddepcontrol.wait" in op.text)


def _computation(op: Op, function: Computation) -> Step:
    operands, results = op.operands, op.results
    if len(results) != 1:
        return _effect(op, lambda role, *values: function(*values))
    result = results[0]
    if len(operands) == 2:  # the commonest case, spared a list
        left, right = operands

        def binary(role: Role, registers: list[Any]) -> None:
            registers[result] = function(registers[left], registers[right])

        return binary

    def step(role: Role, registers: list[Any]) -> None:
        registers[result] = function(*[registers[operand] for operand in operands])

    return step


def _effect(op: Op, function: Computation) -> Step:
    operands, results = op.operands, op.results

    def step(role: Role, registers: list[Any]) -> None:
        values = function(role, *[registers[operand] for operand in operands])
        if len(results) == 1:
            registers[results[0]] = values
        elif results:
            for result, value in zip(results, values, strict=True):
                registers[result] = value

    return step


def _control(op: Op, body: Body) -> Step:
    def step(role: Role, registers: list[Any]) -> Run:
        values = yield from body(role, [registers[operand] for operand in op.operands])
        for result, value in zip(op.results, values, strict=True):
            registers[result] = value

    return step


def _read_accumulators(values: list[Value]) -> Step:
    def step(role: Role, registers: list[Any]) -> None:
        for value in values:
            if isinstance(registers[value], InFlight):
                registers[value] = registers[value].read()

    return step


def _values_maybe_in_flight(function: Function, ops: list[Op]) -> set[Value]:
    values = {value for block in function.body.blocks[1:] for value in block.arguments}
    for op in ops:
        if op.name in _PASS_ACCUMULATORS_ON or op.name == "ttg.warp_specialize":
            values.update(op.results)
            values.update(value for region in op.regions for block in region.blocks for value in block.arguments)
    return values


def _finish(run: Run) -> Any:
    """The result of a body that cannot block."""
    try:
        next(run)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("a combiner blocked")


def _successors(terminator: Op) -> list[tuple[str, slice]]:
    """Each block that a branch may go to, and which of its operands go with it."""
    successors, position = [], int(terminator.name == "cf.cond_br")
    for label, passed in re.findall(r"(\^\w+)([^^]*)", terminator.text):
        successors.append((label, slice(position, position + passed.count("%"))))
        position += passed.count("%")
    return successors


def _is_same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, int | np.generic | np.ndarray) and np.array_equal(a, b))


def _poll(block: ThreadBlock) -> Wait:
    changes = block.changes
    return Wait(lambda: block.changes != changes, lambda: "polls memory that only a block not yet started could change")


def _warp_count(region: Region) -> int:
    found = re.search(r"num_warps\((\d+)\)", region.header)
    return int(found[1]) if found else 0


def _role_name(op: Op, region: Region, number: int) -> str:
    """Numbered as in the list given to `warp_specialize`, and named after the function that was inlined there."""
    depth = len(op.stack)
    frames = Counter(inner.stack[depth] for inner in region.walk() if len(inner.stack) > depth)
    function = frames.most_common(1)[0][0].function if frames else None
    return f"{function} (partition {number})" if function else f"partition {number}"


def _assert(op: Op) -> Computation:
    def check(role: Role, condition: Any) -> None:
        if not np.all(condition):
            raise KernelFault(FaultKind.ASSERTION, op.text.split('"')[1])

    return check


def _grid_query(op: Op) -> Computation:
    axis = "xyz".index(op.keyword)
    if op.name == "tt.get_program_id":
        return lambda role: role.block.index[axis]
    return lambda role: role.block.grid[axis]


_EFFECTS: dict[str, Callable[[Op], Computation]] = {
    **pointer_ops.BUILDERS,
    **pipeline_ops.BUILDERS,
    "tt.assert": _assert,
    "tt.get_program_id": _grid_query,
    "tt.get_num_programs": _grid_query,
}
