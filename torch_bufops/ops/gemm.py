"""`bufops::gemm`: activation(alpha * (a @ b) + bias) + residual."""

import itertools
from functools import lru_cache, partial
from typing import Any

import torch

from ..epilogue.builder import Builder
from ..epilogue.spec import MATMUL_DTYPES, Operand
from ..kernels.hopper import is_hopper
from ..runtime.native import operators
from ..runtime.tuning import Policy
from ..toolchain.torch_private import without_dispatch_keys
from . import switches
from .activations import ACTIVATIONS
from .fused import describe, fused_gemm, library

Tensor = torch.Tensor
gemm = operators.gemm.default
gemm_with_preactivation = operators._gemm_with_preactivation.default


def through_aten(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "none",
    alpha: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The result and the activation's input, from PyTorch's own operators."""
    out_dtype = out_dtype or a.dtype
    product_dtype = torch.promote_types(a.dtype, out_dtype)
    before = (a.to(product_dtype) @ b.to(product_dtype)).type(torch.promote_types(product_dtype, torch.float32))
    before = before if alpha == 1 else before * alpha
    before = before if bias is None else before + bias
    result = ACTIVATIONS[activation].apply(before)
    result = result if residual is None else result + residual
    return result.to(out_dtype).contiguous(), before.to(out_dtype).contiguous()


def _run(
    keep_preactivation: bool,
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    *,
    activation: str = "none",
    alpha: float = 1.0,
    out_dtype: torch.dtype | None = None,
) -> Any:
    operators._check_gemm.default(a, b, bias, residual, activation, out_dtype)
    out_dtype = out_dtype or a.dtype
    simulated = a.device.type == "cpu" and switches.is_set("simulate")
    if a.dtype in MATMUL_DTYPES and out_dtype != torch.float64 and (simulated or is_hopper(a.device)):
        results = _through_kernel(a, b, bias, residual, (activation, alpha, out_dtype, keep_preactivation))
    elif a.dtype in MATMUL_DTYPES and switches.is_set("strict"):
        raise RuntimeError(
            f"bufops.gemm: BUFOPS_STRICT is set, and no kernel makes {out_dtype} on {a.device}; "
            "kernels need a Hopper GPU, or BUFOPS_SIMULATE=1 on the CPU, and an out_dtype up to float32"
        )
    else:
        results = through_aten(a, b, bias, residual, activation=activation, alpha=alpha, out_dtype=out_dtype)
    return tuple(results) if keep_preactivation else results[0]


def _through_kernel(a: Tensor, b: Tensor, bias: Tensor | None, residual: Tensor | None, options: Any) -> Any:
    shape = (*a.shape[:-1], b.shape[-1])
    if b.dim() == 2:
        letters = "m" * (a.dim() - 1) + "n"
        a = a.flatten(0, -2)
    else:
        letters = "b" * (a.dim() - 2) + "mn"
        a, b = a.flatten(0, -3), b.flatten(0, -3)
    addends = [None if each is None else _along_axes(each.expand(shape), letters) for each in (bias, residual)]
    kinds = [addend and Operand(addend[0].dtype, addend[1]) for addend in addends]
    forced = any(map(switches.is_set, ("force", "strict")))
    policy = Policy("bmnk", forced, timed=not torch.are_deterministic_algorithms_enabled())
    operands = [a, b, *(addend[0] for addend in addends if addend)]
    results = fused_gemm(operands, *_describe(a.dtype, "bmn"[-a.dim() :], *kinds, *options, policy))
    return [result.view(shape) for result in results]


def _along_axes(addend: Tensor, letters: str) -> tuple[Tensor, str]:
    """View an expanded addend with as few dimensions as its strides allow, and name the axis of each."""
    sizes: list[int] = []
    strides: list[int] = []
    axes = ""
    dimensions = zip(letters, addend.shape, addend.stride(), strict=True)
    for letter, group in itertools.groupby(dimensions, key=lambda dimension: dimension[0]):
        parts = [(size, stride) for _, size, stride in group if size != 1]
        for size, stride in parts if any(stride for _, stride in parts) else ():
            if axes.endswith(letter) and strides[-1] == size * stride:
                sizes[-1], strides[-1] = sizes[-1] * size, stride
            else:
                sizes, strides, axes = [*sizes, size], [*strides, stride], axes + letter
    return addend.as_strided(sizes, strides) if addend.numel() else addend.new_empty(sizes), axes


@lru_cache(maxsize=1024)
def _describe(
    dtype: torch.dtype,
    axes: str,
    bias: Operand | None,
    residual: Operand | None,
    activation: str,
    alpha: float,
    out_dtype: torch.dtype,
    keep_preactivation: bool,
    policy: Policy,
) -> tuple[Any, ...]:
    build = Builder()
    before = build("mul", build.accumulator(), alpha)
    before = build("add", before, build.input(bias.dtype, bias.axes)) if bias else before
    result = ACTIVATIONS[activation].build(build, before)
    result = build("add", result, build.input(residual.dtype, residual.axes)) if residual else result
    parts = ("gemm", bias and "bias", activation != "none" and activation, residual and "residual")
    outputs = [(out_dtype, axes, [value]) for value in (result, before)[: 1 + keep_preactivation]]
    return describe(build.finish("_".join(part for part in parts if part), dtype, outputs), policy)


def _autocast(device_type: str, key: torch.DispatchKey, *tensors: Tensor | None, **options: Any) -> Tensor:
    """As in `activation(linear(a, b, bias)) + residual`: the linear part is cast, and the sum promotes."""
    dtype = torch.get_autocast_dtype(device_type)
    linear = [each.to(dtype) if _autocast_applies(each) else each for each in tensors[:3]]  # type: ignore[union-attr]
    residual = tensors[3] if len(tensors) > 3 else None
    if residual is not None and _autocast_applies(residual) and residual.dtype != dtype:
        options["out_dtype"] = options.get("out_dtype") or torch.float32
        residual = residual.to(options["out_dtype"])
    with without_dispatch_keys(torch.DispatchKeySet(key)):
        return gemm(*linear, residual=residual, **options)


def _autocast_applies(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_floating_point() and tensor.dtype != torch.float64


library.impl("gemm", partial(_run, False), "CompositeExplicitAutograd")
library.impl("_gemm_with_preactivation", partial(_run, True), "CompositeExplicitAutograd")
library.impl("gemm", partial(_autocast, "cpu", torch.DispatchKey.AutocastCPU), "AutocastCPU")
library.impl("gemm", partial(_autocast, "cuda", torch.DispatchKey.AutocastCUDA), "AutocastCUDA")
