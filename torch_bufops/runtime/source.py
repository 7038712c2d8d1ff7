"""The generated module of a spec: its epilogue, and entry points whose names say what was fused."""

import logging
from functools import cache
from types import ModuleType

from .. import language
from ..epilogue.emit import IMPORTS, emit_epilogue
from ..epilogue.spec import Spec
from ..kernels import finish, gemm
from ..toolchain.frontend import load_source

log = logging.getLogger(__name__)

_TEMPLATE = """\
{imports}import {language.__name__} as bl
from {gemm.__name__} import gemm
from {finish.__name__} import finish_products, finish_slices


{epilogue}

@gluon.jit
def {name}(k_segments, inputs, outputs, partials, schedule, CONFIG: gl.constexpr):
    bl.prefetch_descriptors((k_segments, inputs[0], outputs[0]))
    gemm(k_segments, inputs, outputs, partials, schedule, CONFIG, epilogue)


@gluon.jit
def {name}_slices(partials, inputs, outputs, schedule, CONFIG: gl.constexpr):
    finish_slices(partials, inputs, outputs, schedule, CONFIG, epilogue)


@gluon.jit
def {name}_epilogue(products, inputs, outputs, schedule, CONFIG: gl.constexpr):
    finish_products(products, inputs, outputs, schedule, CONFIG, epilogue)


main_kernel, slices_kernel, epilogue_kernel = {name}, {name}_slices, {name}_epilogue
"""


def kernel_name(spec: Spec) -> str:
    return f"bufops_{spec.name}"


@cache
def module_of(spec: Spec) -> ModuleType:
    text = _TEMPLATE.format(
        imports=IMPORTS,
        language=language,
        gemm=gemm,
        finish=finish,
        epilogue=emit_epilogue(spec),
        name=kernel_name(spec),
    )
    log.debug("generated:\n%s", text)
    return load_source(text)
