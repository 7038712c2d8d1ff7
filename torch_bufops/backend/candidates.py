"""From a matmul to a candidate for fusion: its region, its spec and the problem that tuning will see."""

import math
from dataclasses import dataclass

from torch.fx import Graph, Node

from ..epilogue.spec import MATMUL_DTYPES
from ..kernels.hopper import is_hopper
from ..runtime.problem import INDEX_LIMIT, Problem
from ..runtime.tuning import Policy
from ..runtime.views import View
from ..toolchain.torch_private import real_tensors
from .inductor import depends_on_data, hint_of
from .options import Options
from .regions.branches import Branches
from .regions.description import Description, describe_region
from .regions.feeds import steps_from_result
from .regions.growth import MAX_OPERATIONS, GraphFacts, Region, grow
from .regions.nodes import example, matmul_operands, matmul_sizes
from .regions.splice import Splicer
from .regions.traffic import trim

BARE_MATMUL_FLOPS = 2**33  # below this, a matmul with nothing to fuse cannot gain enough to repay its tuning


class Declined(Exception):
    """A matmul stays with Inductor. `expected` marks the cases that `bufops.strict` lets pass."""

    def __init__(self, *reasons: str, expected: bool = False) -> None:
        super().__init__("; ".join(filter(None, reasons)))
        self.expected = expected


@dataclass(frozen=True)
class Candidate:
    region: Region
    description: Description
    problem: Problem
    policy: Policy
    saved_bytes: int  # that Inductor's kernels no longer move


class Finder:
    def __init__(self, graph: Graph, options: Options) -> None:
        self.options, self.facts, self.splicer = options, GraphFacts(graph), Splicer(graph)

    def find(self, matmul: Node, max_operations: int = MAX_OPERATIONS) -> Candidate:
        """Claims the region's nodes, or raises Declined."""
        self._check_matmul(matmul)
        grown = grow(matmul, self.facts, max_operations)
        branches = Branches(grown, self.facts)
        region, saved_bytes = trim(grown, branches)
        if region.is_gate and not region.segments_meet:
            return self.find(matmul, 0)  # the gate itself was not worth fusing
        description = describe_region(region, branches)
        results = [steps_from_result(region.members[node].layout) for node in description.results]
        if not self.splicer.can_compute([results, [feed.steps for feed in description.feeds]]):
            raise Declined("one of its sizes cannot be computed from the graph's inputs")
        sizes = {**region.extents, "k": matmul_sizes(matmul)[-1]}
        dynamic = "".join(axis for axis, size in sizes.items() if size.free_symbols)
        policy = Policy(dynamic, self.options.force, timed=not self.options.deterministic)
        problem = _problem(region, description)
        if not region.operations and not policy.forced:
            _check_bare(problem, policy, region)
        self.facts.claimed.update(region.members)
        return Candidate(region, description, problem, policy, saved_bytes)

    def _check_matmul(self, matmul: Node) -> None:
        a, sizes = example(matmul_operands(matmul)[0]), matmul_sizes(matmul)
        if a.dtype not in MATMUL_DTYPES:
            raise Declined(f"a {a.dtype} matmul stays with Inductor", expected=True)
        if not is_hopper(a.device) and not (a.device.type == "cpu" and self.options.simulate):
            raise Declined(f"the kernels need a Hopper GPU, and this matmul runs on {a.device}")
        if 0 in sizes:
            raise Declined("it is empty", expected=True)
        if any(map(depends_on_data, sizes)):
            raise Declined("one of its sizes depends on data")
        if max(map(hint_of, sizes)) > INDEX_LIMIT:
            raise Declined(f"one of its sizes is above {INDEX_LIMIT}")
        if any(isinstance(each, Node) for each in matmul.kwargs.values()):
            raise Declined("its alpha or beta changes from call to call")


def _check_bare(problem: Problem, policy: Policy, region: Region) -> None:
    if policy.dynamic or not policy.timed:
        raise Declined("nothing to fuse, and only timing at fixed sizes could show a gain on cuBLAS", region.ending())
    if 2 * math.prod(problem.sizes.values()) < BARE_MATMUL_FLOPS:
        raise Declined("nothing to fuse, and too small to gain on cuBLAS", region.ending())


def _problem(region: Region, description: Description) -> Problem:
    device = example(region.matmuls[0]).device
    with real_tensors(device):
        views = [View.of(index, feed.at_hinted_sizes()) for index, feed in enumerate(description.feeds)]
    for output in description.spec.outputs:
        shape = (*views[0].shape[:-1], hint_of(region.extents["n"]) * len(output.values))
        views.append(View.dense(len(views), output.dtype, shape))
    return Problem(description.spec, tuple(views), device)
