"""`bufops::_few_row_gemm`: matmuls for few rows as one operator, which the backend puts in graphs after autograd."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch

from ..kernels.decode.gemm_problem import Folded
from ..kernels.decode.gemm_template import kernel
from ..runtime.native import operators
from .fused import in_kernel_order, new_results

T = TypeVar("T")
Tensor = torch.Tensor

_library = torch.library.Library("bufops", "FRAGMENT")
# `extras` are the norm's gain, if there is one, and then the positions in each cache.
_library.define(
    "_few_row_gemm(Tensor[] operands, Tensor[] extras, Tensor[] caches, str text, str folded, bool timed) -> Tensor[]"
)
few_row_gemm = operators._few_row_gemm.default


def with_caches(outputs: Iterable[T], caches: Iterable[T], folded: str) -> list[T]:
    """The operator's results: each output, or the cache that it is written into."""
    by_output = {write.output: cache for write, cache in zip(Folded.parse(folded).writes, caches, strict=True)}
    return [by_output.get(index, output) for index, output in enumerate(outputs)]


def _results(
    operands: list[Tensor], _: Any, caches: Sequence[Tensor], text: str, folded: str, *__: Any
) -> list[Tensor]:
    """The operator is functional. Its lowering writes each cache in place."""
    return with_caches(new_results(text, operands), map(torch.clone, caches), folded)


def _run(operands: list[Tensor], extras: list[Tensor], caches: list[Tensor], text: str, *settings: Any) -> list[Tensor]:
    results = _results(operands, extras, caches, text, *settings)
    kernel(text, *settings)(*in_kernel_order(text, operands, results), *extras)
    return results


_library.impl("_few_row_gemm", _run, "CompositeExplicitAutograd")
torch.library.register_fake(few_row_gemm, _results, lib=_library)
