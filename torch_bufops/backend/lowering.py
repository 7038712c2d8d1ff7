"""Lower each of our matmul operators to one direct call in Inductor's wrapper, with outputs that Inductor allocates."""

import re
from types import ModuleType
from typing import Any

from ..kernels.decode import gemm_template
from ..kernels.gemm import call
from ..kernels.strips import template as strip_template
from ..ops.concatenation import WINDOWS, concatenate
from ..ops.few_row_gemm import few_row_gemm, with_caches
from ..ops.fused import fused_gemm, fused_gemm_single, in_kernel_order, kernel_arguments
from ..ops.strips import run_strips
from ..runtime.cache import digest
from ..toolchain import lowering


@lowering.register(fused_gemm)
def _lower(operands: list[Any], *arguments: Any) -> Any:
    if lowering.has_cpp_wrapper():
        if lowering.result_count() == 1:
            return [lowering.through_dispatcher(fused_gemm_single)(operands, *arguments)]
        return lowering.through_dispatcher(fused_gemm)(operands, *arguments)
    # The kernel plans from the strides and addresses that it really gets, so any settled layout is right.
    operands, outputs, key = list(map(lowering.settled, operands)), lowering.new_outputs(), kernel_arguments(arguments)
    stored = list(outputs)
    for index, window in lowering.current_meta().get(WINDOWS, {}).items():
        whole = lowering.concatenation(window.name, window.whole_shape, like=outputs[index])
        stored[index] = whole.claim(window.position, window.shape, window.strides, window.offset)
        outputs[index] = lowering.reshaped_like(stored[index], outputs[index])
    _call_directly(call, key, in_kernel_order(key[0], operands, stored), stored)
    return outputs


@lowering.register(concatenate)
def _lower_concatenation(parts: list[Any], dim: int, name: str) -> Any:
    return lowering.concatenation(name, lowering.result_shape(), like=parts[0]).complete(parts, dim)


@lowering.register(few_row_gemm)
def _lower_few_rows(operands: list[Any], extras: list[Any], caches: list[Any], *key: Any) -> Any:
    """The pass that gave the operator its caches has proven that nothing reads their old contents."""
    outputs = with_caches(lowering.new_outputs(), caches, key[1])
    operands, extras = (list(map(lowering.settled, each)) for each in (operands, extras))
    _call_directly(gemm_template, key, [*in_kernel_order(key[0], operands, outputs), *extras], outputs)
    return outputs


@lowering.register(run_strips)
def _lower_strips(inputs: list[Any], dtypes: Any, program: str, forced: bool, timed: bool, samples: Any) -> Any:
    inputs, outputs = list(map(lowering.settled, inputs)), lowering.new_outputs()
    _call_directly(strip_template, (program, forced, timed), [*inputs, *outputs], outputs)
    return outputs


def _call_directly(module: ModuleType, key: tuple[Any, ...], tensors: list[Any], outputs: list[Any]) -> None:
    """Emit `module.kernel(*key)(*tensors)`. The key starts with a program's text, and that with its name."""
    name = f"bufops_{re.split('[ ;]', key[0])[0]}_{digest(key)[:8]}"
    maker = module.__name__.replace(".", "_")
    definitions = f"from {module.__name__} import kernel as {maker}", f"{name} = {maker}{key!r}"
    lowering.DirectCall(name, definitions, tensors, outputs)
