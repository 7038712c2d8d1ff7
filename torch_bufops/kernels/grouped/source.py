"""The generated module of a grouped spec."""

from functools import cache
from typing import Any

from ... import language
from ...epilogue.emit import IMPORTS, emit_epilogue
from ...epilogue.spec import Spec
from ...runtime.source import load_generated
from ..gemm.source import kernel_name
from . import kernel

_TEMPLATE = """\
{imports}import {language} as bl
from {kernel} import grouped_gemm


{epilogue}

@gluon.jit
def {name}(arguments, CONFIG: gl.constexpr):
    bl.prefetch_descriptors(arguments)
    grouped_gemm(arguments, bl.tile_prefetcher(arguments.inputs.descriptors), CONFIG, epilogue)
"""


@cache
def kernel_of(spec: Spec) -> Any:
    """For a generic spec."""
    name, modules = kernel_name(spec), {"language": language.__name__, "kernel": kernel.__name__}
    text = _TEMPLATE.format(imports=IMPORTS, epilogue=emit_epilogue(spec), name=name, **modules)
    return getattr(load_generated(text), name)
