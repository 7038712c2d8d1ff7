"""A spec as one line of text, which is how it travels inside a cached graph.

    mm_relu bf16 k1 n1; in bf16[n]; v0 f32 acc 0; v1 bf16 input 0; ...; out bf16[mn] v6

The text holds no quotes, which would break Inductor's C++ wrapper.
"""

import itertools
import re
from functools import lru_cache

import torch

from .fp8 import Fp8
from .spec import SOURCES, Instruction, Number, Operand, Output, Part, Spec, SpecError
from .table import DTYPE_NAMES, NAMED_DTYPES

SEPARATOR = "; "
_TYPE = "|".join(NAMED_DTYPES)
_HEADER = rf"(\w+) ({_TYPE}) k(\d+) n(\d+)(?: s(\d+))?(?: ragged_(\w))?((?: g\d+)*)"
_HEADER += rf"(?: fp8_({_TYPE})_(\d+)_([a-z]+)_([a-z]+))?( early)?"
# Between the specs of one launch. Inductor prints an operator's arguments into comments, which a line break would end.
BETWEEN_SPECS = " | "


def to_text(spec: Spec) -> str:
    statements = [
        f"{spec.name} {DTYPE_NAMES[spec.dtype]} k{spec.k_segments} n{spec.n_segments}"
        + (f" s{spec.span}" if spec.span else "")
        + (f" ragged_{spec.ragged}" if spec.ragged else "")
        + "".join(f" g{position}" for position in spec.gathered)
        + (" fp8_{}_{}_{}_{}".format(DTYPE_NAMES[spec.fp8.b_dtype], *spec.fp8[1:]) if spec.fp8 else "")
        + (" early" if spec.early else "")
    ]
    statements += [f"in {_operand(operand)}" for operand in spec.inputs]
    statements += itertools.starmap(instruction_text, enumerate(spec.program))
    for output in spec.outputs:
        parts = "".join(f" {part.axis}{part.size}:{part.place}" for part in output.parts)
        statements.append(f"out {_operand(output)} {_values(output.values)}{parts}")
    return SEPARATOR.join(statements)


@lru_cache(maxsize=4096)
def parse(text: str) -> Spec:
    first, *statements = text.split(SEPARATOR)
    header = re.fullmatch(_HEADER, first)
    if header is None:
        raise SpecError(f"damaged spec: cannot read the header {first!r}")
    inputs: list[Operand] = []
    program: list[Instruction] = []
    outputs: list[Output] = []
    for statement in statements:
        if match := re.fullmatch(rf"in ({_TYPE})\[(\w*)\]", statement):
            inputs.append(Operand(NAMED_DTYPES[match[1]], match[2]))
        elif match := re.fullmatch(rf"out ({_TYPE})\[(\w*)\]((?: v\d+)+)((?: [bmn]\d+:\d+)*)", statement):
            parts = tuple(Part(word[0], *map(int, word[1:].split(":"))) for word in match[4].split())
            outputs.append(Output(NAMED_DTYPES[match[1]], match[2], _indices(match[3]), parts))
        else:
            program.append(parse_instruction(len(program), statement))
    head = header[1], NAMED_DTYPES[header[2]], int(header[3]), int(header[4])
    body = tuple(inputs), tuple(program), tuple(outputs), int(header[5] or 0)
    fp8 = Fp8(NAMED_DTYPES[header[8]], int(header[9]), header[10], header[11]) if header[8] else None
    return Spec(*head, *body, header[6] or "", _indices(header[7]), fp8, bool(header[12]))


def instruction_text(position: int, step: Instruction) -> str:
    arguments = repr(step.literal) if step.op in SOURCES else _values(step.operands)
    return f"v{position} {DTYPE_NAMES[step.dtype]} {step.op} {arguments}"


def parse_instruction(position: int, statement: str) -> Instruction:
    if match := re.fullmatch(rf"v{position} ({_TYPE}) ({'|'.join(SOURCES)}) (\S+)", statement):
        dtype = NAMED_DTYPES[match[1]]
        literal = _literal(match[3], dtype if match[2] in ("const", "number") else torch.int32)
        return Instruction(match[2], dtype, literal=literal)
    if match := re.fullmatch(rf"v{position} ({_TYPE}) (\w+)((?: v\d+)+)", statement):
        return Instruction(match[2], NAMED_DTYPES[match[1]], _indices(match[3]))
    raise SpecError(f"damaged spec: cannot read {statement!r}")


def _operand(operand: Operand) -> str:
    return f"{DTYPE_NAMES[operand.dtype]}[{operand.axes}]"


def _values(indices: tuple[int, ...]) -> str:
    return " ".join(f"v{index}" for index in indices)


def _indices(text: str) -> tuple[int, ...]:
    return tuple(int(word[1:]) for word in text.split())


def _literal(word: str, dtype: torch.dtype) -> Number:
    try:
        if dtype == torch.bool:
            return {"True": True, "False": False}[word]
        return float(word) if dtype.is_floating_point else int(word)
    except (KeyError, ValueError):
        raise SpecError(f"damaged spec: {word!r} is no {DTYPE_NAMES[dtype]} literal") from None
