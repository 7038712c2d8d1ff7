"""The public operators in exported programs and AOTInductor packages, and the backend behind a C++ wrapper."""

import io
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from op_cases import CASES, OPERATORS, bufops
from support import judge
from support.kernels import kernels_run, random

# Written by release 0.1.0 on torch 2.11, as `torch.export.save(exported(arguments("cpu"), decomposed=False), STORED)`
# less its example inputs and stack traces. Users keep such files: never write this one again, but add another.
STORED = Path(__file__).with_name("public_operators_0.1.0.pt2")


def all_four(form, args):
    remaining = iter(args)
    cases = (CASES[name] for name in OPERATORS)
    return tuple(getattr(case, form)(*(next(remaining) for _ in case.shapes)) for case in cases)


class AllFour(torch.nn.Module):
    def forward(self, *args):
        return all_four("op", args)


def arguments(device, grad=False):
    return tuple(each for name in OPERATORS for each in CASES[name].arguments(device, grad=grad))


def exported(args, decomposed):
    program = torch.export.export(AllFour(), args)
    return program.run_decompositions() if decomposed else program


def operators_in(program):
    return [str(node.target) for node in program.graph.nodes if "bufops" in str(node.target)]


def judge_all_four(module, args):
    with kernels_run(args[0].device) as names:
        got = judge.execute(module, args)
    judge.verdict("all four", got, lambda *args: all_four("by_hand", args), args)
    assert all(any(each.startswith(CASES[name].kernel) for each in names) for name in OPERATORS)


@pytest.mark.parametrize("decomposed", [False, True])
def test_saved_program_holds_only_public_operators_and_can_train(device, decomposed):
    args, file = arguments(device, grad=True), io.BytesIO()
    torch.export.save(exported(args, decomposed), file)
    program = torch.export.load(io.BytesIO(file.getvalue()))
    assert operators_in(program) == [f"bufops.{name}.default" for name in OPERATORS]
    judge_all_four(program.module(), args)


def test_program_stored_by_the_first_release(monkeypatch):
    monkeypatch.setenv("BUFOPS_SIMULATE", "1")
    judge_all_four(torch.export.load(STORED).module(), arguments("cpu"))


class Classifier(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(random(203, 32, dtype=torch.float64))

    def forward(self, x, target):
        hidden = bufops.gemm(bufops.gemm_softmax(x, self.weight.T), self.weight, None, x, activation="silu")
        heads = hidden.unflatten(-1, (2, 16)).transpose(1, 2)
        hidden = bufops.attention(heads, heads, heads, softcap=5.0, window=(3, -1)).transpose(1, 2).flatten(2)
        return bufops.linear_cross_entropy(hidden, self.weight, target, reduction="none", softcap=4.0)


@pytest.mark.parametrize("strict", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_sizes_stay_dynamic(strict):
    def tokens(*shape):
        return random(*shape, 32, dtype=torch.float64), torch.randint(203, shape)

    model, file = Classifier(), io.BytesIO()
    sizes = {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    program = torch.export.export(model, tokens(3, 5), dynamic_shapes=[sizes] * 2, strict=strict)
    torch.export.save(program.run_decompositions(), file)
    program, args = torch.export.load(io.BytesIO(file.getvalue())), tokens(4, 9)
    assert sorted(operators_in(program)) == sorted(f"bufops.{name}.default" for name in OPERATORS)
    torch.testing.assert_close(program.module()(*args), model(*args))


@pytest.mark.slow
def test_aot_inductor_package(device, tmp_path):
    path = torch._inductor.aoti_compile_and_package(
        exported(arguments(device), decomposed=False), package_path=str(tmp_path / "model.pt2")
    )
    judge_all_four(torch._inductor.aoti_load_package(path), arguments(device))


@pytest.mark.slow
def test_aot_inductor_package_with_every_kind_of_option(tmp_path):
    model, args = Classifier(), (random(3, 5, 32, dtype=torch.float64), torch.randint(203, (3, 5)))
    path = torch._inductor.aoti_compile_and_package(
        torch.export.export(model, args), package_path=str(tmp_path / "model.pt2")
    )
    torch.testing.assert_close(torch._inductor.aoti_load_package(path)(*args), model(*args))


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_backend_with_a_cpp_wrapper(device, dynamic):
    def block(x, up, bias, head, target, mask):
        heads = F.gelu(F.linear(x, up, bias)).unflatten(-1, (2, 64)).transpose(1, 2)
        hidden = F.scaled_dot_product_attention(heads, heads, heads, mask).transpose(1, 2).flatten(2)
        return F.cross_entropy(F.linear(hidden, head).float().flatten(0, 1), target.flatten())

    args = [
        random(*shape, device=device, scale=0.3, grad=True) for shape in ((2, 90, 32), (128, 32), (128,), (203, 128))
    ]
    args += [torch.randint(203, (2, 90), device=device), torch.rand(2, 1, 1, 90, device=device) < 0.8]
    torch.compiler.reset()
    on_gpu = device == "cuda"
    options = {} if on_gpu else {"cpp_wrapper": True}
    compiled = torch.compile(block, backend="bufops", fullgraph=True, dynamic=dynamic, options=options)
    # On a GPU, the wrapper's backward pass needs the setting to be global, and a thread that has used the device.
    wrapper, one_thread = (
        torch._inductor.config.patch(cpp_wrapper=on_gpu),
        torch.autograd.set_multithreading_enabled(not on_gpu),
    )
    with wrapper, one_thread, kernels_run(device) as names:
        got = judge.execute(compiled, args)
    judge.verdict("block", got, block, args)
    assert {"bufops_addmm_gelu", "bufops_attention_backward", "bufops_cross_entropy_mm"} <= set(names)
