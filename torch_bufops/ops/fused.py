"""`bufops::_fused_gemm`: any spec, or those of siblings, as one operator, for the backend and the public operators."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import astuple
from typing import Any, TypeVar

import torch

from ..epilogue.spec import Spec
from ..epilogue.table import GROUP_ROWS
from ..epilogue.text import BETWEEN_SPECS, to_text
from ..kernels.gemm.call import kernel, kernel_for, specs_in
from ..runtime.native import operators
from ..runtime.tuning import Policy

T = TypeVar("T")

fused_gemm = operators._fused_gemm.default
fused_gemm_single = operators._fused_gemm_single.default  # Inductor's C++ wrapper misreads a list of one tensor
library = torch.library.Library("bufops", "IMPL")


def describe(specs: Sequence[Spec], policy: Policy) -> tuple[Any, ...]:
    """The operator's arguments after its operands, which are those of each spec in turn."""
    starts = itertools.accumulate((spec.operand_count for spec in specs), initial=0)
    outputs = [
        (
            start + spec.k_segments,
            len(output.values),
            GROUP_ROWS if output.axes.endswith("gn") else 1,
            {"gm": spec.span, "mp": 2}.get(output.axes[-2:], 1),
            output.dtype,
        )
        for spec, start in zip(specs, starts, strict=False)
        for output in spec.outputs
    ]
    return *map(list, zip(*outputs, strict=True)), BETWEEN_SPECS.join(map(to_text, specs)), *astuple(policy)


def kernel_arguments(arguments: Sequence[Any]) -> tuple[Any, ...]:
    """From the operator's arguments, those of `kernels.gemm.call.kernel`."""
    return tuple(arguments[-4:])


def by_spec(text: str, operands: Sequence[T]) -> Iterator[tuple[Spec, list[T]]]:
    rest = iter(operands)
    return ((spec, list(itertools.islice(rest, spec.operand_count))) for spec in specs_in(text))


def new_results(text: str, operands: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """An empty tensor for each output of each spec."""
    return [
        own[0].new_empty(spec.shape_of(each, own[0].shape, own[spec.k_segments].shape[-1]), dtype=each.dtype)
        for spec, own in by_spec(text, operands)
        for each in spec.outputs
    ]


def in_kernel_order(text: str, operands: Sequence[T], results: Sequence[T]) -> list[T]:
    """Each spec's operands, and then its results."""
    rest = iter(results)
    return [
        each for spec, own in by_spec(text, operands) for each in (*own, *itertools.islice(rest, len(spec.outputs)))
    ]


def _run(operands: list[torch.Tensor], *arguments: Any) -> list[torch.Tensor]:
    text, *policy = kernel_arguments(arguments)
    results = new_results(text, operands)
    kernel(text, *policy)(*in_kernel_order(text, operands, results))
    return results


library.impl("_fused_gemm", _run, "CompositeExplicitAutograd")
library.impl("_fused_gemm_single", lambda *arguments: _run(*arguments)[0], "CompositeExplicitAutograd")


def run_epilogue(spec: Spec, policy: Policy, *tensors: torch.Tensor) -> None:
    """Run a spec that uses no accumulator. The last tensor is an output, and may be one of the inputs."""
    *batch, rows, columns = (last := tensors[-1]).shape
    no_product = last.new_empty(*batch, rows, 0, dtype=spec.dtype), last.new_empty(0, columns, dtype=spec.dtype)
    kernel_for(spec, policy)(*no_product, *tensors)
