"""`bufops::_few_row_gemm`: matmuls for few rows as one operator, which the backend puts in graphs after autograd."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch

from ..kernels.decode.gemm_problem import Folded
from ..kernels.decode.gemm_template import kernel
from ..runtime.native import operators
from ..toolchain.torch_private import add_to_each
from .fused import in_kernel_order, new_results

T = TypeVar("T")
Tensor = torch.Tensor

_library = torch.library.Library("bufops", "FRAGMENT")
# `extras` are the norm's gain and bias, if there are any, and then the positions in each cache.
_library.define(
    "_few_row_gemm(Tensor[] operands, Tensor[] extras, Tensor[] caches, str text, str folded, str dynamic, bool timed)"
    " -> Tensor[]"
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


def _advance(counters: list[Tensor], step: int) -> None:
    add_to_each(counters, step)


# Inductor's own `_foreach_add` runs each addition in a block of its own, and takes in other readers of the counters,
# which then race with those blocks.
_library.define("_advance_counters(Tensor(a!)[] counters, int step) -> ()")
_library.impl("_advance_counters", _advance, "CompositeExplicitAutograd")
advance_counters = operators._advance_counters.default
torch.library.register_fake(advance_counters, lambda *_: None, lib=_library)
