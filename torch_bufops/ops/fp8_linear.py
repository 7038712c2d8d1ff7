"""The recipe of `bufops.precision="fp8"`: `bufops::_fp8_linear`, and the `bufops::_quantize` that it is made of.

Each of a linear layer's three matmuls takes e4m3 operands, with a scale for each row of the left one and each column
of the right one. No scale changes along K, so the main loop has none to apply.
"""

from typing import Any

import torch

from ..kernels.fp8.recipe import E4M3, quantized, transposed_and_padded
from ..runtime.native import operators
from ..toolchain.autograd import Derivative
from ..toolchain.sizes import hint_of
from .fp8_casts import padded

Tensor = torch.Tensor

MAX_FAST_DEPTH = 16384  # what fast accumulation loses grows with K, and up to here stays far below the casts' error

_library = torch.library.Library("bufops", "FRAGMENT")
# `quantized(matrix)` and `quantized` of its padded transpose. It is one operator so that forward makes both, and
# backward is left the second. `open_quantization` computes only the results that are used.
_library.define("_quantize(Tensor matrix) -> (Tensor, Tensor, Tensor, Tensor)")
_library.define("_fp8_linear(Tensor x, Tensor weight, Tensor? bias) -> Tensor")
quantize, fp8_linear = operators._quantize.default, operators._fp8_linear.default


def reference_product(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` by the recipe, summed in float32, on any device."""
    (a, of_a), (b, of_b) = quantized(x), quantized(weight)
    with torch.autocast(x.device.type, enabled=False):
        return a.float() @ b.float().T * of_a * of_b.T


def _new_results(matrix: Tensor) -> tuple[Tensor, ...]:
    rows, columns = matrix.shape
    kinds = ((rows, columns), E4M3), ((rows, 1), torch.float32), ((columns, padded(rows)), E4M3)
    return tuple(matrix.new_empty(shape, dtype=dtype) for shape, dtype in (*kinds, ((columns, 1), torch.float32)))


def _product(left: Any, right: Any, over_tokens: bool = False, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T`, of matrices with their scales. Terms of a sum over tokens may all have one sign, and fast
    accumulation would then drop the later ones.
    """
    (a, of_a), (b, of_b) = left, right
    fast = not over_tokens and hint_of(a.shape[1]) <= MAX_FAST_DEPTH
    return torch.ops.aten._scaled_mm(a, b.T, of_a, of_b.T, bias, out_dtype=torch.bfloat16, use_fast_accum=fast)


class _Fp8Linear(Derivative):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        of_x = quantize(x)
        # The weight is quantized again in backward: a saved copy would take more memory than FP8 activations spare.
        ctx.save_for_backward(weight, *of_x[2:])
        return _product(of_x[:2], quantize(weight)[:2], bias=None if bias is None else bias.bfloat16()).to(x.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (weight, *transposed_x), of_gradient = ctx.saved_tensors, quantize(gradient)
        of_x = of_weight = of_bias = None
        if ctx.needs_input_grad[0]:
            of_x = _product(of_gradient[:2], quantize(weight.T)[:2])
        if ctx.needs_input_grad[1]:
            # It gets the weight's strides, as in eager. Transposed, a weight is [inputs, outputs].
            if hint_of(weight.stride(0)) == 1:
                of_weight = _product(transposed_x, of_gradient[2:], over_tokens=True).T
            else:
                of_weight = _product(of_gradient[2:], transposed_x, over_tokens=True)
        if ctx.needs_input_grad[2]:
            of_bias = gradient.sum(0)
        return of_x, of_weight, of_bias


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return _Fp8Linear.apply(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], weight.shape[0])


_library.impl("_quantize", lambda m: (*quantized(m), *quantized(transposed_and_padded(m))), "CompositeExplicitAutograd")
torch.library.register_fake(quantize, _new_results, lib=_library)
_library.impl("_fp8_linear", _linear, "CompositeImplicitAutograd")
