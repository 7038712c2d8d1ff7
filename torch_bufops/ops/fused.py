"""`bufops::_fused_gemm`: any spec as one operator. The backend puts it in graphs, and the public operators call it."""

from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import torch

from ..epilogue.spec import Spec
from ..epilogue.table import GROUP_ROWS
from ..epilogue.text import to_text
from ..runtime.call import kernel, kernel_for
from ..runtime.native import operators
from ..runtime.tuning import Policy

fused_gemm = operators._fused_gemm.default
fused_gemm_single = operators._fused_gemm_single.default  # Inductor's C++ wrapper misreads a list of one tensor
library = torch.library.Library("bufops", "IMPL")


def describe(spec: Spec, policy: Policy) -> tuple[Any, ...]:
    """The operator's arguments after its operands."""
    widths, dtypes = [len(output.values) for output in spec.outputs], [output.dtype for output in spec.outputs]
    row_groups = [GROUP_ROWS if output.axes.endswith("gn") else 1 for output in spec.outputs]
    column_groups = [spec.span if output.axes.endswith("gm") else 1 for output in spec.outputs]
    return spec.k_segments, widths, row_groups, column_groups, dtypes, to_text(spec), *astuple(policy)


def kernel_arguments(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """From the operator's arguments, those of `runtime.call.kernel`."""
    return tuple(arguments[-4:])


def _run(operands: list[torch.Tensor], first_b: int, *arguments: Any) -> list[torch.Tensor]:
    fused = kernel(*kernel_arguments(arguments))
    spec, a, columns = fused.spec, operands[0], operands[first_b].shape[-1]
    outputs = [a.new_empty(spec.shape_of(each, a.shape, columns), dtype=each.dtype) for each in spec.outputs]
    fused(*operands, *outputs)
    return outputs


library.impl("_fused_gemm", _run, "CompositeExplicitAutograd")
library.impl("_fused_gemm_single", lambda *arguments: _run(*arguments)[0], "CompositeExplicitAutograd")


def run_epilogue(spec: Spec, policy: Policy, *tensors: torch.Tensor) -> None:
    """Run a spec that uses no accumulator. The last tensor is an output, and may be one of the inputs."""
    *batch, rows, columns = (last := tensors[-1]).shape
    no_product = last.new_empty(*batch, rows, 0, dtype=spec.dtype), last.new_empty(0, columns, dtype=spec.dtype)
    kernel_for(spec, policy)(*no_product, *tensors)
