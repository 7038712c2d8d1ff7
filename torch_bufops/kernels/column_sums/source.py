"""Write a row program with column sums as a Gluon kernel, unrolled over the tiles of a row."""

import re
from functools import lru_cache

from ... import language
from ...epilogue.emit import IMPORTS, expression_of
from ...epilogue.rows import RowProgram
from ..rows.source import loaded
from . import strips

_TEMPLATE = """\
{imports}import {language.__name__} as bl
from {strips.__package__} import strips


@gluon.jit
def bufops_{name}(tensors, partials, extent, CONFIG: gl.constexpr):
{start}
    bl.follow_previous_kernel()
    for row in range(gl.program_id(0) * CONFIG.strip.rows, extent.rows, gl.num_programs(0) * CONFIG.strip.rows):
{loop}
{end}


kernel = bufops_{name}
"""


@lru_cache(maxsize=1024)
def source_of(rows: RowProgram, tiles: int) -> str:
    """The program's full-size outputs come before its sums."""

    def in_tile(code: str, tile: int) -> str:
        return re.sub(r"\bv(\d+)\b", lambda name: f"{name[0]}_{tile}" if rows.wide[int(name[1])] else name[0], code)

    def for_each_tile(line: str, is_wide: bool = True) -> list[str]:
        return [in_tile(line, tile).replace("TILE", str(tile)) for tile in range(tiles if is_wide else 1)]

    start, loads, steps, end = [], [], [], []
    for index, step in enumerate(rows.program):
        operand, is_wide = "".join(f"v{each}" for each in step.operands[:1]), rows.wide[index]
        if step.op == "input":  # all at the start, so that they are in flight together
            load = f"strips.load(tensors, extent, row, {step.literal}, TILE, CONFIG)"
            loads += for_each_tile(f"v{index} = {loaded(load, step)}", is_wide)
        elif step.op == "row_sum":
            steps.append(f"v{index} = strips.row_sum(({', '.join(for_each_tile(operand))},), extent, CONFIG)")
        elif step.op == "column_sum":
            start += for_each_tile(f"v{index} = strips.zeros(CONFIG)")
            steps += for_each_tile(f"v{index} = strips.accumulate(v{index}, {operand}, extent, row)")
        else:
            steps += for_each_tile(f"v{index} = {expression_of(step, rows.program)}", is_wide)
    matrices, sums = ([each.value for each in rows.outputs if each.port.axes == axes] for axes in ("mn", "n"))
    for port, value in enumerate(matrices, len(rows.inputs)):
        steps += for_each_tile(f"strips.store(tensors, extent, row, v{value}, {port}, TILE, CONFIG)")
    for position, value in enumerate(sums):
        end += for_each_tile(f"strips.store_partial_sum(partials, v{value}, {position}, TILE, CONFIG)")
    prefetch = "strips.prefetch_next(tensors, extent, row, CONFIG)"
    parts = {"start": (start, 4), "loop": ([*loads, prefetch, *steps], 8), "end": (end, 4)}
    indented = {name: "\n".join(" " * depth + line for line in lines) for name, (lines, depth) in parts.items()}
    return _TEMPLATE.format(imports=IMPORTS, name=rows.name, language=language, strips=strips, **indented)
