"""PyTorch's ways to train on many devices, under the backend."""

import copy
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import collectives_of
from support import judge
from support.kernels import kernels_run, random
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, loss_parallel, parallelize_module
from torch.utils._pytree import tree_leaves

slow = pytest.mark.slow
NO_FUSION = {"bufops.skip": ["fuse_attention", "fuse_epilogues", "fuse_losses", "fuse_column_sums"]}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v, self.up = (nn.Linear(32, 128) for _ in range(4))
        self.out, self.down = nn.Linear(128, 32), nn.Linear(128, 32)

    def forward(self, x):
        q, k, v = (layer(x).unflatten(-1, (-1, 64)).transpose(1, 2) for layer in (self.q, self.k, self.v))
        x = x + self.out(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(x)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(32, 208)

    def forward(self, x, target):
        return F.cross_entropy(self.head(self.block(x)).float().flatten(0, 1), target.flatten())


class WithLogits(Model):
    def forward(self, x, target):
        logits = self.head(self.block(x))
        return F.cross_entropy(logits.float().flatten(0, 1), target.flatten()), logits


def data_parallel(model, mesh):
    return nn.parallel.DistributedDataParallel(model)


def data_parallel_in_buckets(model, mesh):
    """Dynamo then cuts the graph, and calls the backend for each piece."""
    dist._DEFAULT_FIRST_BUCKET_BYTES = 2**14
    return nn.parallel.DistributedDataParallel(model, bucket_cap_mb=2**-6)


def fully_sharded(model, mesh):
    fully_shard(model.block, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def tensor_parallel(model, mesh):
    plan = {name: ColwiseParallel() for name in ("q", "k", "v", "up")} | {
        "out": RowwiseParallel(),
        "down": RowwiseParallel(),
    }
    parallelize_module(model.block, mesh, plan)
    return model


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def step(model, forward, x, target):
    model.zero_grad()
    (loss, *_) = tree_leaves(forward(x, target))
    loss.backward()
    return {"loss": loss.detach(), **{name: each.grad for name, each in model.named_parameters()}}


def judge_results(got, eager, exact):
    assert got.keys() == eager.keys()
    for name in (each for each in got if not each.endswith("k.bias")):  # whose gradient is only rounding noise
        judge.compare(name, *(whole(each[name]).contiguous() for each in (got, eager, exact)), torch.bfloat16)


def train(device, parallelize, only_rank_0_fuses=False, kind=Model):
    """Returns this rank's kernels and collectives."""
    mesh, plain = init_device_mesh(device, (dist.get_world_size(),)), kind().to(device, torch.bfloat16)
    ours, eager, exact = (
        parallelize(each, mesh) for each in (copy.deepcopy(plain), copy.deepcopy(plain), plain.double())
    )
    torch.manual_seed(0 if parallelize is tensor_parallel else dist.get_rank())
    x, target = random(2, 20, 32, device=device), torch.randint(208, (2, 20), device=device)
    options = NO_FUSION if only_rank_0_fuses and dist.get_rank() else {}
    compiled = torch.compile(ours, backend="bufops", options=options)
    step(ours, compiled, x, target)
    with kernels_run(device) as names:
        got = step(ours, compiled, x, target)
    judge_results(got, step(eager, eager, x, target), step(exact, exact, x.double(), target))
    return set(names), collectives_of(lambda: step(ours, compiled, x, target))[1]


@slow
@pytest.mark.parametrize("parallelize", [data_parallel, data_parallel_in_buckets, fully_sharded, tensor_parallel])
def test_training(ranks, parallelize):
    for names, _ in ranks.run(train, parallelize):
        assert {"bufops_addmm_gelu", "bufops_attention_backward"} <= names
        assert "bufops_cross_entropy_logits" in names or parallelize is data_parallel_in_buckets


@slow
@pytest.mark.parametrize("parallelize", [data_parallel, data_parallel_in_buckets, fully_sharded])
def test_training_with_returned_logits(ranks, parallelize):
    for names, _ in ranks.run(train, parallelize, False, WithLogits):
        assert names
        assert "bufops_cross_entropy_mm" in names or parallelize is data_parallel_in_buckets


@slow
def test_tensor_parallel_ranks_that_decide_differently(ranks):
    (fused, issued), *others = ranks.run(train, tensor_parallel, True)
    assert fused and (issued or not others)
    assert all(not names and theirs == issued for names, theirs in others)


def late_side_input(device):
    """To fuse the addition, a rank would have to move the second collective ahead of the first."""

    def function(x, weight, first, second):
        product = x @ weight
        first, second = (collectives.all_reduce(each, "sum", dist.group.WORLD) for each in (first, second))
        return first * 2, product.relu() + second

    args = [random(*shape, device=device) for shape in ((40, 32), (32, 48), (40, 48), (40, 48))]
    args[0].requires_grad_()  # in inference, Inductor reorders the graph first
    options = NO_FUSION if dist.get_rank() else {}
    with kernels_run(device) as names:
        got = torch.compile(function, backend="bufops", fullgraph=True, options=options)(*args)
    judge.verdict(
        "late side input",
        got,
        lambda *args: function(*(each.detach() for each in args)),
        [each.detach() for each in args],
    )
    return names


@slow
def test_fusion_moves_no_collective(ranks):
    fused, *others = ranks.run(late_side_input)
    assert fused and not any(others)


def loss_over_sharded_classes(device):
    mesh, plain = init_device_mesh(device, (dist.get_world_size(),)), nn.Linear(32, 208).to(device, torch.bfloat16)
    x, target = random(40, 32, device=device), torch.randint(208, (40,), device=device)

    def loss(layer, x, target):
        x, target = (DTensor.from_local(each, mesh, [Replicate()]) for each in (x, target))
        return F.cross_entropy(F.linear(x, layer.weight, layer.bias).float(), target)

    def run(layer, function):
        layer = parallelize_module(layer, mesh, ColwiseParallel())
        with loss_parallel():
            return step(layer, partial(function, layer), x.to(layer.weight.dtype), target)

    compiled = judge.compile_fresh(loss, "bufops")
    with kernels_run(device) as names:
        got = run(copy.deepcopy(plain), compiled)
    _, issued = collectives_of(lambda: run(copy.deepcopy(plain), compiled))
    judge_results(got, *(run(each, loss) for each in (copy.deepcopy(plain), plain.double())))
    assert names and not any("gather" in name for name, _ in issued)


@slow
def test_loss_parallel_gathers_no_weights(ranks):
    ranks.run(loss_over_sharded_classes)
