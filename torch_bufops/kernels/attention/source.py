"""The generated module of a variant: its programs, and the kernels' entry points."""

from functools import cache
from types import ModuleType

from ... import language
from ...epilogue.emit import IMPORTS, emit_epilogue
from ...epilogue.spec import Spec
from ...runtime.source import load_generated
from . import backward, forward

FORWARD_KERNEL, BACKWARD_KERNEL = "bufops_attention", "bufops_attention_backward"

_FORWARD = f"""\
from {forward.__name__} import forward


@gluon.jit
def {FORWARD_KERNEL}(tensors, outputs, sides, rates, schedule, CONFIG: gl.constexpr):
    bl.prefetch_descriptors((tensors, outputs))
    forward(tensors, outputs, sides, rates, schedule, CONFIG, ({{}},))


kernel = {FORWARD_KERNEL}
"""

_BACKWARD = f"""\
from {backward.__name__} import backward


@gluon.jit
def {BACKWARD_KERNEL}(tensors, outputs, terms, sums, sides, factors, schedule, CONFIG: gl.constexpr):
    bl.prefetch_descriptors((tensors, outputs, terms))
    backward(tensors, outputs, terms, sums, sides, factors, schedule, CONFIG, ({{}},))


kernel = {BACKWARD_KERNEL}
"""


@cache
def main_module(programs: tuple[Spec, ...], is_backward: bool) -> ModuleType:
    names = ("score", "gradient", "mask_or_bias") if is_backward else ("score", "mask")
    named = dict(zip(names, programs, strict=False))
    return score_module((_BACKWARD if is_backward else _FORWARD).format(", ".join(named)), **named)


def score_module(entry_point: str, **programs: Spec) -> ModuleType:
    functions = [emit_epilogue(spec, name) for name, spec in programs.items()]
    return load_generated("\n\n".join([f"{IMPORTS}import {language.__name__} as bl\n", *functions, entry_point]))
