"""`torch.ops.bufops.gemm`."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from support import judge
from support.kernels import check_fused, kernels_run, random
from torch._dynamo.testing import CompileCounterWithBackend

import torch_bufops  # noqa: F401

gemm = torch.ops.bufops.gemm
ACTIVATIONS = {
    "none": lambda x: x,
    "relu": F.relu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "silu": F.silu,
}


def by_hand(a, b, bias=None, residual=None, *, activation="none", alpha=1.0):
    result = ACTIVATIONS[activation](alpha * (a @ b) + (0 if bias is None else bias))
    return result if residual is None else result + residual


def judge_op(args, **options):
    with kernels_run(args[0].device) as names:
        got = judge.execute(partial(gemm, **options), args)
    judge.verdict("gemm", got, partial(by_hand, **options), args)
    return names


def arguments(device, grad=True, dtype=torch.bfloat16):
    return [
        random(*shape, device=device, dtype=dtype, grad=grad) for shape in ((2, 20, 32), (32, 48), (48,), (2, 20, 48))
    ]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_results_and_gradients(device, activation):
    names = judge_op(arguments(device), activation=activation, alpha=0.25)
    assert names[0] == f"bufops_gemm_bias_{activation}_residual".replace("_none", "")
    assert names[1:] == ["bufops_gemm"] * 2


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_first_and_second_derivatives_through_aten(activation):
    args = [random(*shape, dtype=torch.float64, grad=True) for shape in ((2, 3, 4), (4, 2), (2,), (3, 1))]
    op = partial(gemm, activation=activation, alpha=0.5)
    assert torch.autograd.gradcheck(op, args) and torch.autograd.gradgradcheck(op, args)


def test_batches_broadcast_addends_and_odd_strides(device):
    make = partial(random, device=device, dtype=torch.float16)
    args = make(2, 3, 19, 70)[..., 1::2], make(2, 3, 21, 35).mT, make(3, 1, 21), make(2, 1, 19, 1)
    assert judge_op(args, activation="relu")


def test_fp32_result_is_not_rounded_on_the_way(device):
    a, b, bias, residual = arguments(device, grad=False)
    with kernels_run(device) as names:
        got = gemm(a, b, bias, residual.float(), out_dtype=torch.float32)
    torch.testing.assert_close(got, by_hand(*(each.double() for each in (a, b, bias, residual))).float())
    assert names


@pytest.mark.parametrize("sizes", [(0, 48, 32), (20, 0, 32), (20, 48, 0)])
def test_empty(device, sizes):
    m, n, k = sizes
    args = [random(*shape, device=device, grad=True) for shape in ((m, k), (k, n), (n,))]
    assert bool(judge_op(args, activation="gelu")) or k  # with K = 0 the epilogue still runs


def test_opcheck(device):
    results = torch.library.opcheck(gemm.default, arguments(device), {"activation": "gelu", "alpha": 0.25})
    assert set(results.values()) == {"SUCCESS"}


def test_meta_kernel_keeps_sizes_symbolic():
    counter = CompileCounterWithBackend("aot_eager")
    compiled = judge.compile_fresh(partial(gemm, activation="silu"), counter, dynamic=True)
    for m, n, k in ((5, 7, 9), (11, 13, 6)):
        args = torch.randn(3, m, k), torch.randn(k, n), torch.randn(n), torch.randn(3, m, n)
        torch.testing.assert_close(compiled(*args), by_hand(*args, activation="silu"))
    assert counter.frame_count == 1


def test_backend_grows_a_region_through_the_operator(device):
    def scaled(a, b, bias):
        return gemm(a, b, bias, activation="silu").tanh()

    names = check_fused(scaled, arguments(device, grad=False)[:3])
    assert any("silu" in name and "tanh" in name for name in names)


def test_autocast_promotes_to_the_residual():
    a, b, bias, residual = arguments("cpu", dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        assert gemm(a, b, bias).dtype == torch.bfloat16
        result = gemm(a, b, bias, residual)
    assert torch.equal(result, gemm(a.bfloat16(), b.bfloat16(), bias.bfloat16(), residual, out_dtype=torch.float32))
    assert torch.autograd.grad(result.sum(), a)[0].dtype == torch.float32


def test_export_holds_only_the_public_operator():
    class Model(torch.nn.Module):
        def forward(self, a, b):
            return gemm(a, b, activation="gelu")

    args = tuple(arguments("cpu")[:2])
    program = torch.export.export(Model(), args)
    assert [node.target for node in program.graph.nodes if node.op == "call_function"] == [gemm.default]
    assert torch.equal(program.module()(*args), Model()(*args))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"b": random(33, 48)}, r"K differs: a has shape \[2, 20, 32\] and b has shape \[33, 48\]; pass a as"),
        ({"b": random(3, 32, 48)}, "batch sizes differ"),
        ({"b": random(32)}, "wrong number of dimensions"),
        ({"b": random(32, 48).half()}, "a is torch.bfloat16 and b is torch.float16; cast both"),
        ({"b": random(32, 48, device="meta")}, "b is on meta but a is on cpu; move them"),
        ({"bias": random(47)}, r"bias of shape \[47\] must broadcast to the result's shape \[2, 20, 48\]"),
        ({"residual": random(2, 20, 48).half()}, "residual is torch.float16 but a is torch.bfloat16; cast it"),
        ({"activation": "swish"}, "unknown activation 'swish'; use none, relu"),
        ({"out_dtype": torch.int32}, "out_dtype is torch.int32; use bfloat16"),
    ],
)
def test_bad_input(compiled, change, message):
    def call(options):
        return gemm(**options)

    given = dict(zip(("a", "b"), arguments("cpu", grad=False), strict=False)) | change
    with pytest.raises(RuntimeError, match=message):
        (judge.compile_fresh(call, "bufops") if compiled else call)(given)


def test_strict_switch(monkeypatch):
    monkeypatch.setenv("BUFOPS_STRICT", "1")
    with pytest.raises(RuntimeError, match="kernels need a Hopper GPU"):
        gemm(*arguments("cpu"))
