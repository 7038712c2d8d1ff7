"""The public operators on DTensors."""

import random

import pytest
import torch
import torch.distributed as dist
from op_cases import CASES, bufops
from ranks import Ranks, collectives_of
from support import judge
from support.kernels import kernels_run
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

R, S = Replicate(), Shard
slow = pytest.mark.slow


def distributed(function, mesh, placements):
    """`function` from whole tensors to a whole tensor, by way of DTensors. `placements` has a list for each tensor."""

    def placed(tensor, wanted):
        cut = DTensor.from_local(tensor, mesh).redistribute(
            placements=[R if each.is_partial() else each for each in wanted]
        )
        for axis in (axis for axis, each in enumerate(wanted) if each.is_partial()):
            terms = [Partial() if index == axis else each for index, each in enumerate(cut.placements)]
            local = cut.to_local()
            term = local - local.detach() * (1 - 1 / mesh.size(axis))  # a term's gradient is that of the sum
            cut = DTensor.from_local(term, mesh, terms, shape=cut.shape, stride=cut.stride())
        return cut

    return lambda *tensors: function(*map(placed, tensors, placements)).full_tensor().contiguous()


def any_placements(device, name, mesh_shape, count):
    case, chance = CASES[name], random.Random(0)
    mesh = init_device_mesh(device, mesh_shape or (dist.get_world_size(),))
    args = case.arguments(device, torch.float64, grad=True)
    expected = judge.execute(case.by_hand, args).results
    options = [[R, R, *map(S, range(each.dim())), *[Partial()] * each.is_floating_point()] for each in args]
    for _ in range(count):
        placements = [chance.choices(each, k=mesh.ndim) for each in options]
        function = distributed(case.op, mesh, placements)
        print(placements)  # shown with a failure
        torch.testing.assert_close(judge.execute(function, args).results, expected)
        with torch.no_grad():
            torch.testing.assert_close(function(*args), expected["output 0"])


@pytest.mark.parametrize("count", [3, pytest.param(60, marks=slow)])
@pytest.mark.parametrize("name", CASES)
def test_any_placements_through_aten(ranks, name, count):
    ranks.run(any_placements, name, None, count)


@slow
def test_mesh_with_two_axes(tmp_path):
    four = Ranks("cpu", 4, tmp_path)
    try:
        for name in CASES:
            four.run(any_placements, name, (2, 2), 20)
    finally:
        four.stop()


USUAL = {
    "gemm by batch": ("gemm", [S(0), R, R, S(0)], S(0), []),
    "gemm by sequence": ("gemm", [S(1), R, R, S(1)], S(1), []),
    "gemm by columns": ("gemm", [R, S(1), S(0), S(2)], S(2), []),
    "gemm along K": ("gemm", [S(2), S(0), R, R], R, ["all_reduce"]),
    "softmax by batch": ("gemm_softmax", [S(0), S(0), R], S(0), []),
    "loss by sequence": ("linear_cross_entropy", [S(1), R, S(1), R], R, ["all_reduce"] * 2),
    "attention by heads": ("attention", [S(1)] * 3, S(1), []),
}


def usual_layout(device, layout, compiled):
    name, placements, result_placement, collectives = USUAL[layout]
    case, mesh = CASES[name], init_device_mesh(device, (dist.get_world_size(),))
    args, op = case.arguments(device, grad=True), judge.compile_fresh(case.op, "bufops") if compiled else case.op
    with kernels_run(device) as names:
        got = judge.execute(distributed(op, mesh, [[each] for each in placements]), args)
    got.results = {label: each.contiguous() for label, each in got.results.items()}
    judge.verdict(layout, got, case.by_hand, args)
    assert names
    if mesh.size() > 1:
        shards = [distribute_tensor(each.detach(), mesh, [place]) for each, place in zip(args, placements, strict=True)]
        with torch.inference_mode():
            result, issued = collectives_of(lambda: case.op(*shards))
        assert result.placements == (result_placement,)
        assert [name.split("::")[1] for name, _ in issued] == collectives


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=slow)])
@pytest.mark.parametrize("layout", [pytest.param(each, marks=[slow] * (each != "gemm by columns")) for each in USUAL])
def test_usual_layouts_gather_nothing(ranks, layout, compiled):
    ranks.run(usual_layout, layout, compiled)


def mixed_tensors(device):
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    a, b, *_ = CASES["gemm"].arguments(device)
    with pytest.raises(RuntimeError, match="not all DTensors on one mesh"):
        bufops.gemm(DTensor.from_local(a, mesh), b)
    with pytest.raises(RuntimeError, match="K differs"), torch.inference_mode():
        bufops.gemm(DTensor.from_local(a, mesh), DTensor.from_local(b.T, mesh))


def test_bad_input(ranks):
    ranks.run(mixed_tensors)
