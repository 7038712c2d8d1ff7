"""Write a spec's program as a Gluon function."""

import math
from collections.abc import Sequence

import torch

from ..toolchain.descriptors import GLUON_DTYPES
from . import functions
from .spec import Instruction, Spec
from .table import OPERATIONS, PAIRINGS, REDUCTIONS

IMPORTS = f"""\
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra import libdevice

from {functions.__package__} import functions
"""

_RENAMED = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32", torch.bool: "int1"}
_RENAMED |= {torch.float8_e4m3fn: "float8e4nv", torch.float8_e5m2: "float8e5"}


def emit_epilogue(spec: Spec, name: str = "epilogue") -> str:
    """Source of a function that returns a tile for each of `spec.stored`. Bools are bytes outside it.

    The spec must be generic. A program with indices or reductions also takes `place`: the batch, the rows, the
    columns, and which of these rows and columns exist.

    With `FIRST_PASS` it returns the reductions along rows instead. Given those as `statistics`, it can take any part of
    their span.
    """
    lines = ["@gluon.jit", f"def {name}(acc, inputs, place=None, statistics=None, FIRST_PASS: gl.constexpr = False):"]
    given = {at: f"statistics[{index}] if statistics is not None else " for index, at in enumerate(spec.row_reductions)}
    lines += [
        f"    v{at} = {given.get(at, '')}{expression_of(step, spec.program)}" for at, step in enumerate(spec.program)
    ]
    results = [as_stored(f"v{index}", spec.program[index].dtype) for index in spec.stored]
    first_pass = f"({''.join(f'v{at}, ' for at in given)}) if FIRST_PASS else " if given else ""
    return "\n".join([*lines, f"    return {first_pass}({', '.join(results)},)", ""])


def expression_of(step: Instruction, program: Sequence[Instruction]) -> str:
    operands = [f"v{index}" for index in step.operands]
    dtype = f"gl.{_RENAMED.get(step.dtype) or GLUON_DTYPES[step.dtype].name}"
    match step.op:
        case "acc":
            return f"acc[{step.literal}]"
        case "input":
            return as_loaded(f"inputs[{step.literal}]", step.dtype)
        case "index":
            return f"place[{step.literal}]"
        case "bitcast":
            return f"{operands[0]}.to({dtype}, bitcast=True)"
        case "cast" if step.dtype == torch.float32 and _narrows_to_bfloat16(source := program[step.operands[0]]):
            return f"functions.round_to_bfloat16(v{source.operands[0]})"
        case "cast" if _narrows_to_bfloat16(step) and _is_widened(step, program):  # the unrounded value then dies early
            return f"functions.upper_half(functions.round_to_bfloat16({operands[0]}))"
        case "cast":
            return f"{operands[0]} != 0" if step.dtype == torch.bool else f"{operands[0]}.to({dtype})"
        case "const" if repr(step.literal) == "-0.0":  # Triton turns every zero literal into +0
            return "gl.to_tensor(0x80000000).to(gl.float32, bitcast=True)"
        case "const":
            finite = math.isfinite(step.literal or 0)
            return f"gl.cast({step.literal if finite else f'float({str(step.literal)!r})'}, {dtype})"
    if step.table is not None:
        return as_loaded(f"functions.look_up(inputs[{step.table}], {operands[0]})", step.dtype)
    if reduction := REDUCTIONS.get(step.op):
        present = f"gl.where(place[{3 + reduction.along_row}], {operands[0]}, float({str(reduction.identity)!r}))"
        if reduction.along_row:
            return f"gl.reduce({present}, 1, functions.combine_{reduction.kind})[:, None]"
        return f"functions.reduce_groups({present}, functions.combine_{reduction.kind})"
    if pairing := PAIRINGS.get(step.op):
        return f"functions.pair_up({operands[0]}, {operands[-1]}, {pairing.distance}, {pairing.picks})"
    return OPERATIONS[step.op].gluon.format(*operands)


def _narrows_to_bfloat16(step: Instruction) -> bool:
    return step.op == "cast" and step.dtype == torch.bfloat16  # the builder casts to it from float32 alone


def _is_widened(step: Instruction, program: Sequence[Instruction]) -> bool:
    return Instruction("cast", torch.float32, (program.index(step),)) in program


def as_stored(code: str, dtype: torch.dtype) -> str:
    """A boolean lies in memory as a byte."""
    return f"{code}.to(gl.uint8)" if dtype == torch.bool else code


def as_loaded(code: str, dtype: torch.dtype) -> str:
    return f"{code} != 0" if dtype == torch.bool else code
