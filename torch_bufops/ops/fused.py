"""`bufops::_fused_gemm`: any spec as one operator. The backend puts it in graphs, and the public operators call it."""

from dataclasses import astuple
from typing import Any

import torch

from ..epilogue.spec import Spec
from ..epilogue.text import to_text
from ..runtime.call import kernel
from ..runtime.native import operators
from ..runtime.tuning import Policy

fused_gemm = operators._fused_gemm.default
library = torch.library.Library("bufops", "IMPL")


def describe(spec: Spec, policy: Policy) -> tuple[Any, ...]:
    """The operator's arguments after its operands."""
    widths, dtypes = [len(output.values) for output in spec.outputs], [output.dtype for output in spec.outputs]
    return spec.k_segments, widths, dtypes, to_text(spec), *astuple(policy)


def _run(operands: list[torch.Tensor], first_b: int, widths: Any, dtypes: Any, *spec_and_policy: Any) -> Any:
    fused = kernel(*spec_and_policy)
    a, columns = operands[0], operands[first_b].shape[-1]
    outputs = [
        a.new_empty((*a.shape[:-1], columns * len(each.values)), dtype=each.dtype) for each in fused.spec.outputs
    ]
    fused(*operands, *outputs)
    return outputs


library.impl("_fused_gemm", _run, "CompositeExplicitAutograd")
