"""The generated module of a spec: its epilogue, and entry points whose names say what was fused."""

import collections
from collections.abc import Sequence
from functools import cache
from types import ModuleType
from typing import Any

from ... import language
from ...epilogue.emit import IMPORTS, emit_epilogue
from ...epilogue.spec import Spec
from ...runtime.source import load_generated
from . import dense, finish

_TEMPLATE = """\
{imports}import {language.__name__} as bl
from {dense.__name__} import dense_gemm
from {finish.__name__} import finish_products, finish_slices


{epilogue}

@gluon.jit
def {name}(arguments, CONFIG: gl.constexpr):
    bl.prefetch_descriptors(arguments)
    dense_gemm(arguments, bl.tile_prefetcher(arguments.inputs.descriptors), CONFIG, epilogue)


@gluon.jit
def {name}_slices(partials, inputs, outputs, schedule, CONFIG: gl.constexpr):
    finish_slices(partials, inputs, outputs, schedule, CONFIG, epilogue)


@gluon.jit
def {name}_epilogue(products, inputs, outputs, schedule, CONFIG: gl.constexpr):
    finish_products(products, inputs, outputs, schedule, CONFIG, epilogue)


main_kernel, slices_kernel, epilogue_kernel = {name}, {name}_slices, {name}_epilogue
"""

_JOINT_TEMPLATE = """\
{imports}import {language.__name__} as bl
from {run.__module__} import {run.__name__}


{epilogues}

@gluon.jit
def {name}(members, CONFIGS: gl.constexpr):
    bl.prefetch_descriptors(members)
{calls}

kernel = {name}
"""


def kernel_name(spec: Spec) -> str:
    return f"bufops_{spec.name}"


def joint_name(specs: Sequence[Spec]) -> str:
    counts = collections.Counter(spec.name for spec in specs)
    return "bufops_" + "_and_".join(f"{name}_x{count}" if count > 1 else name for name, count in counts.items())


def module_of(spec: Spec) -> ModuleType:
    return _module_of(spec.generic())


@cache
def _module_of(spec: Spec) -> ModuleType:
    text = _TEMPLATE.format(
        imports=IMPORTS,
        language=language,
        dense=dense,
        finish=finish,
        epilogue=emit_epilogue(spec),
        name=kernel_name(spec),
    )
    return load_generated(text)


@cache
def joint_module(kinds: tuple[Spec, ...], name: str, run: Any = dense.run_one_of) -> ModuleType:
    """Its kernel takes a member for each spec, and hands it to `run`: the arguments of all GEMMs of that spec."""
    numbers = range(len(kinds))
    text = _JOINT_TEMPLATE.format(
        imports=IMPORTS,
        language=language,
        run=run,
        epilogues="\n\n".join(emit_epilogue(kinds[index].generic(), f"epilogue_{index}") for index in numbers),
        calls="".join(f"    {run.__name__}(members[{n}], CONFIGS.each[{n}], epilogue_{n})\n" for n in numbers),
        name=name,
    )
    return load_generated(text)
