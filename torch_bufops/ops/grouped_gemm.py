"""`bufops::grouped_gemm`: activation(a[rows of a group] @ b[group] + bias[group]), and the gradient of its `b`."""

import itertools
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch.distributed.tensor import Shard

from ..epilogue.builder import Builder
from ..runtime.native import operators
from ..runtime.tuning import Policy
from ..runtime.views import ALIGNED_COLUMNS
from ..toolchain.autograd import Derivative, needs_derivative, redispatch
from ..toolchain.torch_private import below_autograd
from .activations import ACTIVATIONS
from .batching import Batch, register_batching
from .fused import describe, fused_gemm, library
from .gemm import finish_product
from .products import policy, runs_kernels
from .registration import register
from .sharding import Split, choose, on_shards

Tensor = torch.Tensor
grouped_gemm = operators.grouped_gemm.default
with_preactivation = operators._grouped_gemm_with_preactivation.default
outer_products = operators._grouped_outer_products.default  # a[rows].T @ b[rows], for the rows of each group


def _spans(offsets: Tensor, rows: int) -> list[slice]:
    """Waits for the device, so only the path through ATen uses it."""
    pairs = list(itertools.pairwise([0, *offsets.tolist()]))
    if any(end < start or end > rows for start, end in pairs):
        raise RuntimeError(f"bufops.grouped_gemm: the offsets decrease, or lie past the end of the {rows} rows")
    return list(itertools.starmap(slice, pairs))


def _through_aten(
    a: Tensor, b: Tensor, offsets: Tensor, bias: Tensor | None, activation: str, out_dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    dtype = torch.promote_types(a.dtype, out_dtype)
    result, before = (a.new_zeros(len(a), b.shape[-1], dtype=out_dtype) for _ in range(2))
    for group, rows in enumerate(_spans(offsets, len(a))):
        product, addend = a[rows].to(dtype) @ b[group].to(dtype), None if bias is None else bias[group]
        result[rows], before[rows] = finish_product(product, addend, None, activation, 1, out_dtype)
    return result, before


def _run(
    keep_preactivation: bool,
    a: Tensor,
    b: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str = "none",
    out_dtype: torch.dtype | None = None,
) -> Any:
    out_dtype = out_dtype or a.dtype
    if out_dtype != torch.float64 and runs_kernels("grouped_gemm", a):
        inputs = [] if bias is None else [bias, offsets[-1]]
        form = a.dtype, None if bias is None else bias.dtype, activation, out_dtype, keep_preactivation, policy()
        results = fused_gemm([a, b, *inputs, offsets], *_describe(*form))
    else:
        results = _through_aten(a, b, offsets, bias, activation, out_dtype)
    return tuple(results) if keep_preactivation else results[0]


@lru_cache(maxsize=1024)
def _describe(
    dtype: torch.dtype,
    bias_dtype: torch.dtype | None,
    activation: str,
    out_dtype: torch.dtype,
    keep_preactivation: bool,
    policy: Policy,
) -> tuple[Any, ...]:
    build = Builder()
    before = build.accumulator()
    if bias_dtype:
        before = build("add", before, build.input(bias_dtype, "bn"))
        before = build("where", build("lt", build.index("row"), build.input(torch.int32, "")), before, 0)
    values = (ACTIVATIONS[activation].build(build, before), before)[: 1 + keep_preactivation]
    name = "grouped_gemm" + ("_bias" if bias_dtype else "") + ("" if activation == "none" else f"_{activation}")
    spec = build.finish(name, dtype, [(out_dtype, "mn", [value]) for value in values])
    return describe([replace(spec, ragged="m")], policy)


def _run_outer_products(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    if not runs_kernels("grouped_gemm", a):
        return torch.stack([a[rows].T @ b[rows] for rows in _spans(offsets, len(a))])
    return fused_gemm([a.T.expand(len(offsets), -1, -1), b, offsets], *_describe_outer_products(a.dtype, policy()))[0]


@lru_cache(maxsize=64)
def _describe_outer_products(dtype: torch.dtype, policy: Policy) -> tuple[Any, ...]:
    build = Builder()
    spec = build.finish("grouped_outer_products", dtype, [(dtype, "bmn", [build.accumulator()])])
    return describe([replace(spec, ragged="k")], policy)


def _group_sums(rows: Tensor, offsets: Tensor) -> Tensor:
    """In a fixed order."""
    if rows.dtype.itemsize == 2:
        return outer_products(rows.new_ones(rows.shape[0], ALIGNED_COLUMNS), rows, offsets)[:, 0].contiguous()
    groups = torch.searchsorted(offsets.contiguous(), torch.arange(rows.shape[0], device=rows.device), right=True)
    return rows.new_zeros(offsets.shape[0] + 1, rows.shape[1]).index_put((groups,), rows, accumulate=True)[:-1]


class _GroupedGemm(Derivative):
    """Returns the result and, where there is an activation, that activation's input."""

    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, offsets: Tensor, bias: Tensor | None, options: Any) -> Any:
        ctx.activation, ctx.dtype = options.get("activation", "none"), a.dtype
        if ctx.activation == "none":
            result, before = redispatch(grouped_gemm, a, b, offsets, bias, **options), None
        else:
            result, before = redispatch(with_preactivation, a, b, offsets, bias, **options)
        wants_a, wants_b = ctx.needs_input_grad[:2]
        ctx.save_for_backward(a if wants_b else None, b if wants_a else None, offsets, before)
        ctx.set_materialize_grads(False)
        return result, before

    @staticmethod
    def backward(ctx: Any, of_result: Tensor | None, of_before: Tensor | None) -> tuple[Tensor | None, ...]:
        a, b, offsets, before = ctx.saved_tensors
        wants_a, wants_b, _, wants_bias, _ = ctx.needs_input_grad
        if (gradient := ACTIVATIONS[ctx.activation].input_gradient(of_result, of_before, before)) is None:
            return (None,) * 5
        with torch.autocast(gradient.device.type, enabled=False):
            narrow = gradient.to(ctx.dtype)
            of_a = grouped_gemm(narrow, b.mT, offsets) if wants_a else None
            of_b = outer_products(a, narrow, offsets) if wants_b else None
            return of_a, of_b, None, _group_sums(gradient, offsets) if wants_bias else None, None


class _OuterProducts(Derivative):
    @staticmethod
    def forward(ctx: Any, a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
        ctx.save_for_backward(a, b, offsets)
        return redispatch(outer_products, a, b, offsets)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, offsets), (wants_a, wants_b, _) = ctx.saved_tensors, ctx.needs_input_grad
        with torch.autocast(gradient.device.type, enabled=False):
            of_a = grouped_gemm(b, gradient.mT, offsets) if wants_a else None
            return of_a, grouped_gemm(a, gradient, offsets) if wants_b else None, None


def _both(a: Tensor, b: Tensor, offsets: Tensor, bias: Tensor | None = None, **options: Any) -> Any:
    return _GroupedGemm.apply(a, b, offsets, bias, options)


def _with_autograd(op: Any, differentiate: Any, *tensors: Any, **options: Any) -> Any:
    if needs_derivative(*tensors):
        return differentiate(*tensors, **options)
    with below_autograd():
        return op(*tensors, **options)


def _one_by_one(op: Any, batch: Batch, **options: Any) -> Any:
    return batch.one_by_one(op, **options)


def _sharded(a: Tensor, b: Tensor, offsets: Tensor, bias: Any = None, **options: Any) -> Tensor:
    """Only the columns can be shared out: a rank's part of the rows would need offsets of its own."""
    tensors = a, b, offsets, bias
    by_columns = Split((None, 2, None, None if bias is None else 1), Shard(1))
    return on_shards(grouped_gemm, tensors, choose("grouped_gemm", tensors, [by_columns]), **options)


register(
    "grouped_gemm",
    operators._check_grouped_gemm.default,
    partial(_run, False),
    differentiate=lambda *tensors, **options: _both(*tensors, **options)[0],
    batched=_one_by_one,
    sharded=_sharded,
)
for _op, _run_op, _differentiate in (
    (with_preactivation, partial(_run, True), _both),
    (outer_products, _run_outer_products, _OuterProducts.apply),
):
    library.impl(_op, _run_op, "CompositeExplicitAutograd")
    library.impl(_op, partial(_with_autograd, _op, _differentiate), "Autograd")
    register_batching(_op, _one_by_one)
