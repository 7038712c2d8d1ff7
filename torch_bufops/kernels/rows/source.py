"""Write a row program as a Gluon kernel: a sweep for each round of reductions, and one for what it writes in full.

Values with one element a row are scalars. The others are computed again in each sweep that needs them.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from ... import language
from ...epilogue.emit import IMPORTS, as_loaded, as_stored, expression_of
from ...epilogue.rows import ROW_REDUCTIONS, RowProgram
from ...epilogue.spec import Instruction
from ...epilogue.table import REDUCTIONS
from ...runtime.source import load_generated
from ...toolchain import drift
from ..gemm import limits
from . import sweeps

_TEMPLATE = """\
{imports}import {language.__name__} as bl
from {sweeps.__package__} import sweeps
from {limits.__name__} import counted_rows
from {drift.__name__} import thread_barrier


@gluon.jit
def bufops_{name}(tokens, count, tensors, numbers, width, CONFIG: gl.constexpr):
    bl.follow_previous_kernel()
    if gl.program_id(0) < counted_rows(count):
        m = gl.program_id(0).to(gl.int64)
        t, n = gl.load(tokens + m), m * 0
        tile, whole = sweeps.columns_of_tile(CONFIG), width // CONFIG.tile * CONFIG.tile
{body}


kernel = bufops_{name}
"""


@lru_cache(maxsize=1024)
def source_of(program: RowProgram) -> str:
    """It does not hold the program's numbers."""
    body = "\n".join(f"        {line}" for line in _Writer(program).lines)
    modules = {"language": language, "sweeps": sweeps, "limits": limits, "drift": drift}
    return _TEMPLATE.format(imports=IMPORTS, name=program.name, body=body, **modules)


@lru_cache(maxsize=1024)
def kernel_of(source: str) -> Any:
    return load_generated(source).kernel


def swept_ports(program: RowProgram) -> list[int]:
    """The positions of the tensors that it reads or writes in all their columns."""
    read = {operand for step in program.program if step.op != "pick" for operand in step.operands}
    read |= {each.value for each in program.outputs}
    inputs = (program.program[each] for each in sorted(read) if program.wide[each])
    outputs = enumerate(program.outputs, len(program.inputs))
    return [
        *(int(step.literal or 0) for step in inputs if step.op == "input"),
        *(position for position, each in outputs if each.port.axes.endswith("n") and each.column is None),
    ]


class _Writer:
    def __init__(self, rows: RowProgram) -> None:
        self.rows, self.program = rows, rows.program
        self.lines: list[str] = []
        rounds: list[int] = []  # how many sweeps must end before each value is known
        for step in self.program:
            operands = step.operands[:1] if step.op == "exp_sum" else step.operands  # it is found with its shift
            rounds.append(max((rounds[each] for each in operands), default=0) + (step.op in ROW_REDUCTIONS))
        for current in range(max(rounds) + 1):
            narrow = [index for index, each in enumerate(rounds) if each == current and not rows.wide[index]]
            reductions = [index for index in narrow if self.program[index].op in ROW_REDUCTIONS]
            self._reduce(reductions)
            self.lines += [f"v{index} = {self._narrow(index)}" for index in narrow if index not in reductions]
        self._write()

    def _reduce(self, reductions: list[int]) -> None:
        sums = {step.operands[1]: index for index, step in enumerate(self.program) if step.op == "exp_sum"}
        starts, updates, ends = [], [], []
        for index in (each for each in reductions if self.program[each].op != "exp_sum"):
            step = self.program[index]
            if step.op == "shift":
                names, identity = f"a{index}, b{index}", "-inf"
                starts.append(f"b{index} = sweeps.for_each_thread(0.0, CONFIG)")
                update = f"{names} = sweeps.add_exponentials({names}, {{}})"
                ends.append(f"v{index}, v{sums.get(index, '_')} = sweeps.join_exponentials({names})")
            else:
                combine, identity = f"functions.combine_{REDUCTIONS[step.op].kind}", str(REDUCTIONS[step.op].identity)
                update = f"a{index} = {combine}(a{index}, gl.reduce({{}}, 1, {combine}))"
                ends.append(f"v{index} = gl.reduce(a{index}, 0, {combine})")
            starts.append(f"a{index} = sweeps.for_each_thread(float({identity!r}), CONFIG)")
            updates.append((update, f"v{step.operands[0]}", identity))

        def body(mask: str) -> list[str]:
            return [
                update.format(f"gl.where(exists, {value}, float({identity!r}))" if mask else value)
                for update, value, identity in updates
            ]

        if reductions:
            self.lines += [*starts, *self._sweep((self.program[each].operands[0] for each in reductions), body), *ends]

    def _write(self) -> None:
        self.lines.append("thread_barrier()")  # an output may be an input, which other threads have yet to read
        whole = []
        for position, (port, value, column) in enumerate(self.rows.outputs, len(self.rows.inputs)):
            stored = as_stored(f"v{value}", self.program[value].dtype)
            if column is None and port.axes.endswith("n"):
                whole.append((position, value, stored))
            else:
                at = "n" if column is None else f"v{column}"
                self.lines.append(f"sweeps.store_one(tensors[{position}], {port.axes[0]}, {at}, {stored})")

        def body(mask: str) -> list[str]:
            return [f"gl.store({self._address(position)}, {stored}{mask})" for position, _, stored in whole]

        if whole:
            self.lines += self._sweep((value for _, value, _ in whole), body)

    def _sweep(self, values: Iterable[int], body: Callable[[str], list[str]]) -> list[str]:
        """Whole tiles, and then the rest under a mask."""
        needed = {each for each in values if self.rows.wide[each]}
        for index in reversed(range(len(self.program))):
            needed.update(each for each in self.program[index].operands if index in needed and self.rows.wide[each])

        def tile(mask: str) -> list[str]:
            return [*(f"v{index} = {self._wide(self.program[index], mask)}" for index in sorted(needed)), *body(mask)]

        return [
            "for start in range(0, whole, CONFIG.tile):",
            *(f"    {line}" for line in ["columns = start + tile", *tile("")]),
            "if whole < width:",
            "    columns = whole + tile",
            *(f"    {line}" for line in ["exists = sweeps.within(columns, width, CONFIG)", *tile(", exists")]),
        ]

    def _wide(self, step: Instruction, mask: str) -> str:
        if step.op == "input":
            return loaded(f"gl.load({self._address(int(step.literal or 0))}{mask})", step)
        return "columns" if step.op == "index" else expression_of(step, self.program)

    def _narrow(self, index: int) -> str:
        step = self.program[index]
        if step.op in ("input", "pick"):
            position = int((self.program[step.operands[0]] if step.operands else step).literal or 0)
            column = f"v{step.operands[1]}" if step.operands else "n"
            return loaded(f"sweeps.load_one(tensors[{position}], {self.rows.ports[position].axes[0]}, {column})", step)
        if step.op == "number":
            return f"numbers[{sum(each.op == 'number' for each in self.program[:index])}]"
        return "width.to(gl.float32)" if step.op == "width" else expression_of(step, self.program)

    def _address(self, position: int) -> str:
        row = self.rows.ports[position].axes[0]
        return f"sweeps.address(tensors[{position}], {row}, columns, CONFIG.aligned[{position}])"


def loaded(load: str, step: Instruction) -> str:
    return f"{load}.to(gl.float32)" if step.dtype.is_floating_point else as_loaded(load, step.dtype)
