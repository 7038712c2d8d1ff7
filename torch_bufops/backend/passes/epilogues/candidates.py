"""From a matmul to a candidate for fusion: its region, its spec and the problem that tuning will see."""

from collections.abc import Set
from dataclasses import dataclass, replace

from torch.fx import Graph, Node

from ....epilogue.builder import Unsupported
from ....epilogue.spec import MATMUL_DTYPES
from ....kernels.gemm.call import problem_for
from ....kernels.gemm.problem import INDEX_LIMIT, Problem
from ....runtime.tuning import Policy
from ....runtime.views import View
from ....toolchain.sizes import depends_on_data, hint_of
from ....toolchain.torch_private import real_tensors
from ...options import Options
from .few_rows import has_few_rows
from .regions.branches import Branches
from .regions.byproducts import LIGHT_EPILOGUE, add_byproducts
from .regions.description import Description, describe_region
from .regions.destinations import destinations_of
from .regions.feeds import steps_from_result
from .regions.growth import MAX_OPERATIONS, grow
from .regions.nodes import base_of, bytes_of, example, matmul_operands, matmul_sizes, offsets_of, ragged_axis, shape_of
from .regions.region import GraphFacts, Region
from .regions.scales import scaling_of
from .regions.splice import Splicer
from .regions.sums import spans_a_checkpoint, summands_with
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

    @property
    def is_bare(self) -> bool:
        """Whether cuBLAS could run it with no work left over."""
        return not (self.region.operations or self.saved_bytes or self.problem.spec.ragged or self.policy.forced)

    @property
    def reason_not_to_try(self) -> str:
        """Why it is not worth tuning on its own, if it is not."""
        if not self.is_bare:
            return ""
        if self.policy.dynamic or not self.policy.timed:
            return "nothing to fuse, and only timing at fixed sizes could show a gain on cuBLAS"
        is_small = self.problem.flops < BARE_MATMUL_FLOPS
        return "nothing to fuse, and too small to gain on cuBLAS" if is_small else ""


class Finder:
    def __init__(self, graph: Graph, options: Options, unpadded: Set[Node]) -> None:
        self.options, self.facts, self.splicer = options, GraphFacts(graph), Splicer(graph)
        self._unpadded = unpadded
        self._sums: dict[Node, Region] = {}  # by their last matmul

    def is_taken(self, matmul: Node) -> bool:
        """Whether `matmul` belongs to another's region: an earlier one's gate, or a later one's sum."""
        if matmul not in self.facts.claimed and matmul not in self._sums:
            *earlier, last = (found := summands_with(matmul, self.facts.claimed))[0]
            seed = Region((last,), summands=tuple(earlier), additions=frozenset(found[1]))
            if earlier and earlier[0] is matmul and self._can_sum(seed):
                self._sums[last] = seed
                self.facts.claimed.update(earlier, seed.additions)
        return matmul in self.facts.claimed

    def _can_sum(self, seed: Region) -> bool:
        """Whether the region takes in every addition, so that no part of the sum is needed on its own."""
        if not self.facts.run_together(*seed.all_matmuls) or spans_a_checkpoint(seed.all_matmuls):
            return False
        if any(has_few_rows(each, self.options) for each in seed.all_matmuls):  # whose kernel takes one product
            return False
        try:
            for matmul in seed.all_matmuls:
                self._check(matmul)
        except Declined:
            return False
        region = grow(seed, self.facts, max_operations=0)
        branches = Branches(region, self.facts)
        loaded = {base_of(side.node) for node in region.members for side in branches.loads_of_member(node)}
        return max(seed.additions) in region.members and loaded.isdisjoint({*seed.summands, *seed.additions})

    def release(self, region: Region) -> None:
        self.facts.claimed.difference_update(region.members)

    def find(
        self, matmul: Node, max_operations: int = MAX_OPERATIONS, whole_rows: bool = True, partials: bool = True
    ) -> Candidate:
        """Claims the region's nodes, or raises Declined."""
        self._check(matmul)
        grown = grow(replace(self.seed_of(matmul), whole_rows=whole_rows), self.facts, max_operations)
        is_reduced, grown.partials = bool(grown.partials), grown.partials if partials else {}
        grown.destinations = {} if "store_in_concatenations" in self.options.skip else destinations_of(grown)
        branches = Branches(grown, self.facts)
        region, saved_bytes = trim(grown, branches, self.options.force)
        if region.is_gate and not region.segments_meet:
            return self.find(matmul, 0)  # the gate itself was not worth fusing
        description = describe_region(region, branches)
        is_retry = max_operations < MAX_OPERATIONS or not whole_rows  # of a region that was too large
        has_room = description.spec.instructions <= LIGHT_EPILOGUE and not is_retry
        if has_room and (spared := add_byproducts(region, branches)):
            description, saved_bytes = describe_region(region, branches), saved_bytes + spared
        layouts = [region.members[node].layout for node in region.stored]
        layouts += [reduction.layout for reduction in region.partials.values()]
        results = list(map(steps_from_result, layouts))
        if not self.splicer.sizes.can_compute([results, [feed.steps for feed in description.feeds]]):
            raise Declined("one of its sizes cannot be computed from the graph's inputs")
        sizes = {**region.extents, "k": sum(matmul_sizes(each)[-1] for each in region.all_matmuls)}
        dynamic = "".join(axis for axis, size in sizes.items() if size.free_symbols)
        policy = Policy(dynamic, self.options.force, timed=not self.options.deterministic)
        problem = _problem(region, description)
        if matmul in self._unpadded:
            # The copy that would unpad it. A reduction's kernel reads it anyway, and would make the copy too.
            saved_bytes += bytes_of(matmul) * (1 if is_reduced else 2)
        self.facts.claimed.update(region.members)
        self.facts.stored.update(region.stored)
        return Candidate(region, description, problem, policy, saved_bytes)

    def seed_of(self, matmul: Node) -> Region:
        return self._sums.get(matmul) or Region((matmul,))

    def _check(self, matmul: Node) -> None:
        a, sizes = example(matmul_operands(matmul)[0]), matmul_sizes(matmul)
        try:
            is_fp8 = scaling_of(matmul) is not None
        except Unsupported as form:
            raise Declined(str(form)) from None
        if not is_fp8 and a.dtype not in MATMUL_DTYPES:
            raise Declined(f"a {a.dtype} matmul stays with Inductor", expected=True)
        if not self.options.runs_kernels_on(a.device):
            raise Declined(f"the kernels need a Hopper GPU, and this matmul runs on {a.device}")
        if (ragged := ragged_axis(matmul)) == "n":
            raise Declined("a grouped matmul with ragged columns stays with PyTorch")
        if 0 in (*sizes, *shape_of(offsets_of(matmul) or matmul)):
            raise Declined("it is empty", expected=True)
        if any(depends_on_data(size) for axis, size in zip("knmb", sizes[::-1], strict=False) if axis != ragged):
            raise Declined("one of its sizes depends on data")
        if max(map(hint_of, sizes)) > INDEX_LIMIT:
            raise Declined(f"one of its sizes is above {INDEX_LIMIT}")
        if any(isinstance(matmul.kwargs.get(name), Node) for name in ("alpha", "beta")):
            raise Declined("its alpha or beta changes from call to call")


def _problem(region: Region, description: Description) -> Problem:
    device = example(region.matmuls[0]).device
    with real_tensors(device):
        views = [View.of(index, feed.at_hinted_sizes()) for index, feed in enumerate(description.feeds)]
    windows = description.windows(region)
    for index, output in enumerate(description.spec.outputs):
        if window := windows.get(index):
            sizes, strides = (tuple(map(hint_of, each)) for each in (window.shape, window.strides))
            views.append(View(len(views), output.dtype, sizes, strides))
            continue
        shape = description.spec.shape_of(output, views[0].shape, hint_of(region.extents["n"]))
        views.append(View.dense(len(views), output.dtype, shape))
    return problem_for(description.spec, tuple(views), device)
