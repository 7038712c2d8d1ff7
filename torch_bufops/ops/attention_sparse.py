"""`bufops::_sparse_attention` and its backward: a variant under block lists, for the backend.

They stand where autograd is done. `lists` are those of `Operands`, and may be empty.
"""

from typing import Any

import torch

from ..kernels.attention.call import attend
from ..kernels.attention.problem import Operands
from ..kernels.attention.variant import parse_variant
from ..runtime.native import operators
from .attention_fused import backward_operands, forward_operands

Tensor = torch.Tensor

_library = torch.library.Library("bufops", "FRAGMENT")
_SHARED = "Tensor[] lists, Tensor[] inputs, str variant, bool heads_inner"
_library.define(f"_sparse_attention(Tensor query, Tensor key, Tensor value, {_SHARED}) -> (Tensor, Tensor)")
_library.define(
    "_sparse_attention_backward(Tensor gradient, Tensor query, Tensor key, Tensor value, Tensor result, "
    f"Tensor statistics, Tensor? of_totals, {_SHARED}) -> (Tensor, Tensor, Tensor)"
)
sparse_attention = operators._sparse_attention.default
sparse_attention_backward = operators._sparse_attention_backward.default


def operands_of_forward(
    q: Tensor, k: Tensor, v: Tensor, lists: Any, inputs: Any, variant: str, heads_inner: bool
) -> Operands[Tensor]:
    return forward_operands(q, k, v, (), _dense_tables(inputs, variant), heads_inner)._replace(lists=tuple(lists or ()))


def operands_of_backward(gradient: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, *rest: Any) -> Any:
    statistics, of_totals, lists, inputs, variant, heads_inner = rest
    forward = Operands(q, k, v, out, statistics.contiguous(), (), (), _dense_tables(inputs, variant))
    of_totals = () if of_totals is None else (of_totals.contiguous(),)
    return backward_operands(forward._replace(lists=tuple(lists or ()), of_totals=of_totals), gradient, heads_inner)


def _dense_tables(inputs: Any, variant: str) -> tuple[Tensor, ...]:
    tables = parse_variant(variant).tables
    return tuple(each.contiguous() if index in tables else each for index, each in enumerate(inputs or ()))


def _register(op: Any, operands_of: Any) -> None:
    def results(tensors: Operands[Tensor]) -> tuple[Tensor, ...]:
        return tensors.results() if tensors.gradients else (tensors.out, tensors.statistics)

    def run(*arguments: Any) -> tuple[Tensor, ...]:
        attend(arguments[-2], tensors := operands_of(*arguments))
        return results(tensors)

    _library.impl(op, run, "CompositeExplicitAutograd")
    torch.library.register_fake(op, lambda *arguments: results(operands_of(*arguments)), lib=_library)


_register(sparse_attention, operands_of_forward)
_register(sparse_attention_backward, operands_of_backward)
