"""Write a row program as a Gluon kernel, unrolled over the tiles of a row."""

import re
from functools import lru_cache

from ... import language
from ...epilogue.emit import IMPORTS, expression_of
from ...epilogue.rows import RowProgram
from ...epilogue.table import PAIRINGS, REDUCTIONS
from ..rows.source import loaded
from . import parts

_TEMPLATE = """\
{imports}import {language.__name__} as bl
from {parts.__package__} import parts


@gluon.jit
def bufops_{name}(tensors, partials, extent, CONFIG: gl.constexpr):
{start}
    for row in range(first + gl.program_id(0) * CONFIG.strip.rows, extent.rows, gl.num_programs(0) * CONFIG.strip.rows):
{loop}
{end}


kernel = bufops_{name}
"""


@lru_cache(maxsize=1024)
def source_of(rows: RowProgram, strip: parts.Strip) -> str:
    def in_tile(code: str, tile: int) -> str:
        return re.sub(r"\bv(\d+)\b", lambda name: f"{name[0]}_{tile}" if rows.wide[int(name[1])] else name[0], code)

    def for_each_tile(line: str, is_wide: bool = True) -> list[str]:
        return [in_tile(line, tile).replace("TILE", str(tile)) for tile in range(strip.tiles if is_wide else 1)]

    start, loads, steps, end = [], [], [], []
    for index, step in enumerate(rows.program):
        operand, is_wide = "".join(f"v{each}" for each in step.operands[:1]), rows.wide[index]
        if step.op == "input":  # all at the start, so that they are in flight together
            load = f"parts.load(tensors, extent, row, {step.literal}, TILE, CONFIG)"
            loads += for_each_tile(f"v{index} = {loaded(load, step)}", is_wide)
        elif step.op in REDUCTIONS and REDUCTIONS[step.op].along_row:
            steps.append(f"v{index} = parts.{step.op}(({', '.join(for_each_tile(operand))},), extent, CONFIG)")
        elif (pairing := PAIRINGS.get(step.op)) and (tiles_apart := pairing.distance // strip.tile_columns):
            # A tile holds only lower or only upper columns of pairs, so pairing picks whole tiles.
            for tile in range(strip.tiles):
                is_upper, lower_tile = bool(tile & tiles_apart), tile & ~tiles_apart
                source = step.operands[-1] if is_upper else step.operands[0]
                picked = in_tile(f"v{source}", lower_tile + pairing.picks[is_upper] * tiles_apart)
                steps.append(f"v{index}_{tile} = parts.broadcast_to_tile({picked}, CONFIG)")
        elif pairing:
            arguments = f"{operand}, v{step.operands[-1]}, {pairing.distance}, {pairing.picks}"
            steps += for_each_tile(f"v{index} = parts.pair_up({arguments}, CONFIG)")
        elif step.op == "column_sum":
            start += for_each_tile(f"v{index} = parts.zeros(CONFIG)")
            steps += for_each_tile(f"v{index} = parts.accumulate(v{index}, {operand}, extent, row)")
        else:
            steps += for_each_tile(f"v{index} = {expression_of(step, rows.program)}", is_wide)
    sums = [each.value for each in rows.sums]
    is_by_samples = any(each.port.axes == "bn" for each in rows.sums)
    own_sample = f"first, extent, partials = parts.own_sample(extent, partials, {len(sums)}, CONFIG)"
    start.append(own_sample if is_by_samples else "first: gl.constexpr = 0")
    for port, ((_, axes), value, _) in enumerate(rows.outputs[: len(rows.outputs) - len(sums)], len(rows.inputs)):
        steps += for_each_tile(f"parts.store(tensors, extent, row, v{value}, {port}, TILE, CONFIG)", axes == "mn")
    for position, value in enumerate(sums):
        end += for_each_tile(f"parts.store_partial_sum(partials, v{value}, {position}, TILE, CONFIG)")
    if sums:
        start.append("bl.follow_previous_kernel()")
        loads.append("parts.prefetch_next(tensors, extent, row, CONFIG)")
    else:  # while tokens are generated, the next matmul then loads its weights before the last one ends
        start += ["bl.start_next_kernel()", "bl.wait_for_previous_kernel()"]
    pieces = {"start": (start, 4), "loop": (loads + steps, 8), "end": (end, 4)}
    indented = {name: "\n".join(" " * depth + line for line in lines) for name, (lines, depth) in pieces.items()}
    return _TEMPLATE.format(imports=IMPORTS, name=rows.name, language=language, parts=parts, **indented)
