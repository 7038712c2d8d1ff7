"""Expert layers on several ranks: sharded by FSDP2, and spread out with an all-to-all."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support.groups import grouped_mm
from support.kernels import kernels_run, random
from test_parallel_training import judge_results, step
from torch import nn
from torch.distributed import _functional_collectives as collectives
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

EXPERTS, CHOSEN, WIDTH = 4, 2, 64


class Experts(nn.Module):
    """Its tokens' choices are an input, so that every precision routes alike."""

    def __init__(self, count=EXPERTS):
        super().__init__()
        self.up, self.down = (nn.Parameter(0.1 * torch.randn(count, n, WIDTH)) for n in (2 * WIDTH, WIDTH))

    def forward(self, x, choices):
        order = choices.view(-1).argsort(stable=True)
        counts = (choices.view(-1, 1) == torch.arange(EXPERTS, device=x.device)).sum(0)
        rows = self.run((x * 2)[order // CHOSEN], counts)
        return torch.zeros_like(x).index_add(0, order // CHOSEN, rows).float().square().mean()

    def run(self, rows, counts):
        offsets = counts.cumsum(0, dtype=torch.int32)
        gate, up = grouped_mm(rows, self.up.mT, offsets).chunk(2, -1)
        return grouped_mm(F.silu(gate) * up, self.down.mT, offsets)


class SpreadExperts(Experts):
    """Each rank holds some of the experts, and gets as many rows as chose them."""

    def __init__(self):
        super().__init__(EXPERTS // dist.get_world_size())

    def run(self, rows, counts):
        group, ranks = dist.group.WORLD, dist.get_world_size()
        arriving = collectives.all_to_all_single(counts, None, None, group).view(ranks, -1)
        sent, received = counts.view(ranks, -1).sum(1).tolist(), arriving.sum(1).tolist()
        for count in (*sent, *received):
            torch._check(count >= 0)
        rows = collectives.all_to_all_single_autograd(rows, received, sent, group)
        places = torch.arange(rows.shape[0], device=rows.device)
        experts = torch.searchsorted(arriving.view(-1).cumsum(0), places, right=True) % arriving.shape[1]
        order = experts.argsort(stable=True)
        results = super().run(rows[order], arriving.sum(0))
        return collectives.all_to_all_single_autograd(results[order.argsort()], sent, received, group)


def train(device, kind, sharded):
    """Returns this rank's kernels. The second step sends every token to the first two experts."""
    plain = kind().to(device, torch.bfloat16)
    ours, eager, exact = models = copy.deepcopy(plain), copy.deepcopy(plain), plain.double()
    for each in models if sharded else ():
        fully_shard(each, mesh=init_device_mesh(device, (dist.get_world_size(),)))
    torch.manual_seed(dist.get_rank())
    compiled = torch.compile(ours, backend="bufops", fullgraph=not sharded)
    with torch._dynamo.config.patch(capture_scalar_outputs=True), kernels_run(device) as names:
        for experts in (EXPERTS, CHOSEN):
            x, choices = random(50, WIDTH, device=device), torch.rand(50, experts, device=device).topk(CHOSEN).indices
            got = step(ours, compiled, x, choices)
            judge_results(got, step(eager, eager, x, choices), step(exact, exact, x.double(), choices))
    return set(names)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "sharded"), [(Experts, True), (SpreadExperts, False)], ids=["FSDP2", "all-to-all"])
def test_experts_train_with_our_kernels(ranks, kind, sharded):
    for kernels in ranks.run(train, kind, sharded):
        assert {"bufops_grouped_mm_silu_mul", "bufops_list_groups"} <= kernels
