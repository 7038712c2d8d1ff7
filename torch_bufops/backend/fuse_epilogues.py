"""The main rewrite: each matmul and its region become one operator, where that is faster."""

import logging
from typing import Any

from torch.fx import Graph, Node

from ..epilogue.text import to_text
from ..runtime import tuning
from ..runtime.launch import compile_all
from ..runtime.source import kernel_name
from .candidates import Candidate, Declined, Finder
from .inductor import publish
from .options import Options
from .origin import module_path, note_on
from .padding import share_padded_copies, unpadded
from .regions.nodes import MATMULS, consumers, example, matmul_sizes
from .regions.reductions import drop_second_softmax
from .regions.region import Region
from .regions.sums import scale_thin_summands_first
from .sites import Site, current_record, phase_of, shown_shape

log = logging.getLogger(__name__)

REQUIRED_GAIN = 1.01  # over the unfused form; timing is no finer than this
REDUCTION_SLOWNESS = 1.5  # Inductor's reductions took 1.5 to 3.5 times as long as a plain pass over their bytes


class NotFused(RuntimeError):
    """Raised under `bufops.strict`."""


def rewrite(graph: Graph, options: Options) -> None:
    if any(options.runs_kernels_on(example(node).device) for node in graph.nodes if node.target in MATMULS):
        drop_second_softmax(graph)
        share_padded_copies(graph)
        scale_thin_summands_first(graph)
    with unpadded(graph) as narrowed:
        sites = _Fusion(graph, options, Finder(graph, options, narrowed)).run()
    if sites:
        graph.eliminate_dead_code()
        graph.lint()
    current_record().sites += sites
    for site in sites:
        log.info("%s", site)
    if sites:
        publish("bufops_sites", lambda: "\n".join(map(str, sites)))


class _Fusion:
    def __init__(self, graph: Graph, options: Options, finder: Finder) -> None:
        self.graph, self.options, self.finder = graph, options, finder
        self.phase = phase_of(graph)
        self.sites: dict[Node, Site] = {}

    def run(self) -> list[Site]:
        """All regions are found first, so that their kernels compile side by side."""
        matmuls = [node for node in self.graph.nodes if node.target in MATMULS and any(consumers(node))]
        candidates = [found for matmul in matmuls if not self.finder.is_taken(matmul) and (found := self._find(matmul))]
        distinct = {(each.problem, each.policy) for each in candidates}
        compile_all(launch for each in distinct for launch in tuning.launches_needed(*each))
        chosen = [winner for candidate in candidates if (winner := self._decide(candidate))]
        for each in chosen:
            log.debug("%s", to_text(each.description.spec))
            self.finder.splicer.splice(each.region, each.description, each.policy)
        return [self.sites[matmul] for matmul in matmuls]

    def _find(self, matmul: Node, **limits: Any) -> Candidate | None:
        try:
            return self.finder.find(matmul, **limits)
        except Declined as declined:
            self._decline(self.finder.seed_of(matmul).all_matmuls, declined)
            return None

    def _decide(self, candidate: Candidate, **limits: Any) -> Candidate | None:
        """A retry keeps the `limits` that `candidate` was found under, or two retries could undo each other."""
        region, problem, policy = candidate.region, candidate.problem, candidate.policy
        try:
            choice = tuning.choose(problem, policy)
        except tuning.NoKernel as refusal:
            can_cut = isinstance(refusal, tuning.TooLarge) and region.operations > 0
            self._decline(region.all_matmuls, Declined(str(refusal), expected=can_cut))
            by_groups = any(member.reduction for member in region.members.values())  # the first thing to try
            room = region.operations // (1 if by_groups else 2)
            return self._retry(region, limits | {"max_operations": room, "whole_rows": False}) if can_cut else None
        tail_bytes = int(candidate.saved_bytes * (REDUCTION_SLOWNESS if region.partials else 1))
        times = tuning.time_against_unfused(problem, policy, tail_bytes)
        timing = {"fused_us": times[0], "unfused_us": times[1]} if times else {}
        if times and times[0] * REQUIRED_GAIN > times[1] and not policy.forced:
            self._decline(
                region.all_matmuls, Declined("the unfused form is as fast or faster", region.ending()), **timing
            )
            return self._retry(region, limits | {"partials": False}) if region.partials else None
        kernel = {"operations": candidate.description.operations, "kernel": kernel_name(problem.spec)}
        self._record(region.all_matmuls, True, region.ending(), tiling=str(choice), **kernel, **timing)
        self._be_strict(region.matmuls[0], region.ending(elementwise_only=True))
        return candidate

    def _retry(self, region: Region, limits: dict[str, Any]) -> Candidate | None:
        self.finder.release(region)
        smaller = self._find(region.matmuls[0], **limits)
        return smaller and self._decide(smaller, **limits)

    def _decline(self, matmuls: tuple[Node, ...], declined: Declined, **details: Any) -> None:
        self._record(matmuls, False, str(declined), **details)
        self._be_strict(matmuls[0], "" if declined.expected else str(declined))

    def _record(self, matmuls: tuple[Node, ...], fused: bool, reason: str, **details: Any) -> None:
        for matmul in matmuls:
            notes = "; ".join(filter(None, (reason, note_on(matmul) * (self.phase == "forward"))))
            self.sites[matmul] = Site(
                module_path(matmul), self.phase, shown_shape(matmul_sizes(matmul)), fused, notes, **details
            )

    def _be_strict(self, matmul: Node, complaint: str) -> None:
        if complaint and self.options.strict:
            site = self.sites[matmul]
            where = site.module or "the compiled function"
            raise NotFused(f"bufops.strict: the {site.phase} matmul {site.shape} in {where}: {complaint}")
