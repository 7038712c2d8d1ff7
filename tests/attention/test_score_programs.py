"""A score program's derivative against autograd, and the variant's text."""

import math
from dataclasses import replace

import pytest
import torch

from torch_bufops.epilogue.builder import Builder, Unsupported
from torch_bufops.epilogue.evaluate import evaluate
from torch_bufops.epilogue.table import OPERATIONS
from torch_bufops.kernels.attention.programs import derivative
from torch_bufops.kernels.attention.variant import Variant, parse_variant


def variant_with(op, **options):
    build = Builder()
    x, side = build("mul", build.accumulator(), 0.5), build.input(torch.bfloat16, "bmn")
    other = build("mul", build("mul", x, x), side)
    operands = [build("gt", side, 1), x, other] if op == "where" else [x, other][: OPERATIONS[op].arity]
    return Variant.of(build, build("mul", build("mul", build(op, *operands), 3), 0.25), torch.bfloat16, **options)


SMOOTH = "add sub mul div where maximum minimum abs tanh sigmoid exp exp2 expm1 sin cos atan asinh sinh erf"
OF_POSITIVES = "log log2 log1p sqrt rsqrt div pow"


@pytest.mark.parametrize("op", sorted({*SMOOTH.split(), *OF_POSITIVES.split()}))
def test_derivative_equals_autograd(op):
    score = variant_with(op).score
    products = torch.rand(200) * 4 + 0.1 - 2 * (op not in OF_POSITIVES.split())
    side, upstream = (torch.rand(200) + 0.5).bfloat16(), torch.randn(200)
    (wanted,) = torch.autograd.grad(evaluate(score, [products.requires_grad_()], [side]), products, upstream)
    program, factor = derivative(score)
    torch.testing.assert_close(
        evaluate(program, [products, upstream], [side])[0] * factor, wanted, rtol=1e-4, atol=1e-4
    )


def test_an_operation_without_a_derivative_is_named(monkeypatch):
    monkeypatch.setitem(OPERATIONS, "cosh", replace(OPERATIONS["cosh"], reference=torch.lgamma))
    with pytest.raises(Unsupported, match="no derivative of cosh"):
        derivative(variant_with("cosh").score)


def test_the_last_factor_leaves_the_program_unless_a_mask_holds_finite_values():
    assert variant_with("tanh").scale == variant_with("tanh", mask_dtype=torch.bool).scale == 0.75
    assert variant_with("tanh", mask_dtype=torch.bfloat16).scale == 1
    assert variant_with("tanh", mask_dtype=torch.bool, fill=-1e9).scale == 1


@pytest.mark.parametrize(
    "options", [{"fill": -math.inf}, {"window": (7, None), "fill": -1e9, "zero_empty_rows": False}]
)
def test_text_round_trip(options):
    variant = variant_with("where", **options)
    assert parse_variant(str(variant)) == variant
