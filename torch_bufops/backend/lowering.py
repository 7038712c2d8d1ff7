"""Lower `bufops::_fused_gemm` to one direct call in Inductor's wrapper, with outputs that Inductor allocates."""

import itertools
from typing import Any

from ..kernels.gemm import call
from ..ops.fused import by_spec, fused_gemm, fused_gemm_single, kernel_arguments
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
    tensors, rest = [], iter(outputs)
    for spec, own in by_spec(key[0], operands):
        tensors += [*own, *itertools.islice(rest, len(spec.outputs))]
    name = f"bufops_{key[0].split()[0]}_{digest(key)[:8]}"
    definitions = f"from {call.__name__} import kernel as bufops_kernel", f"{name} = bufops_kernel{key!r}"
    lowering.DirectCall(name, definitions, tensors, outputs)
    return outputs
