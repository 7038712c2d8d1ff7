"""The main rewrite: each matmul and its region become one operator, where that is faster."""

import logging
from typing import Any

from torch.fx import Graph, Node

from ....epilogue.text import to_text
from ....kernels.decode.gemm_template import FewRowTemplate
from ....kernels.gemm.call import template_for
from ....kernels.gemm.horizontal import APART, HorizontalTemplate
from ....kernels.gemm.source import kernel_name
from ....kernels.hopper import reusable_cache_bytes
from ....runtime import tuning
from ....runtime.launch import Launch
from ....toolchain.origin import note_on
from ....toolchain.torch_private import publish
from ...options import Options
from ...report.sites import NotFused, Site, current_record, phase_of, site_of
from ...workers import compile_in_workers
from ..experts.gathers import gathers_as_nodes
from ..fp8.experts import quantize_experts
from ..headroom import Headroom
from .candidates import Candidate, Declined, Finder
from .few_rows import few_row_group, norm_bytes, norms_to_fold, use_few_row_kernel
from .horizontal import horizontal_groups
from .padding import unpadded
from .regions.nodes import MATMULS, bytes_of, consumers, example, matmul_operands, matmul_sizes
from .regions.region import Region
from .regions.sizes import Sizes

log = logging.getLogger(__name__)

REQUIRED_GAIN = 1.01  # over the unfused form; timing is no finer than this
REDUCTION_SLOWNESS = 1.5  # Inductor's reductions took 1.5 to 3.5 times as long as a plain pass over their bytes
NORM_AND_ROPE_SLOWNESS = 3  # it runs a head's norm and RoPE as two kernels, which took 4 to 7 times as long

Times = tuple[float, float] | None  # microseconds, fused and unfused


def has_matmuls(graph: Graph, options: Options) -> bool:
    """Whether any matmul is on a device that runs our kernels."""
    return any(options.runs_kernels_on(example(node).device) for node in graph.nodes if node.target in MATMULS)


def rewrite(graph: Graph, options: Options) -> None:
    Sizes(graph).detach_all(graph)  # or a size would seem to wait for the tensor that it is read from
    with gathers_as_nodes(graph, options), unpadded(graph) as narrowed:
        quantize_experts(graph)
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
        self.phase, self.headroom = phase_of(graph), Headroom(graph)
        self.sites: dict[Node, Site] = {}
        self.with_few_rows: set[Node] = set()  # the first matmul of each launch of that kernel
        finder.facts.claimed.update(norms_to_fold(graph, options))
        matmuls = [node for node in graph.nodes if node.target in MATMULS]
        self.matmul_bytes = sum(bytes_of(each) for node in matmuls for each in (node, *matmul_operands(node)[:2]))

    def run(self) -> list[Site]:
        """All regions are found first, so that their kernels compile side by side."""
        matmuls = [node for node in self.graph.nodes if node.target in MATMULS and any(consumers(node))]
        found = {node: each for node in matmuls if not self.finder.is_taken(node) and (each := self._find(node))}
        if "join_siblings" in self.options.skip:
            groups = [[each] for each in found.values()]
        else:
            groups = horizontal_groups(self.graph, found, self.finder.facts, self.options)
        distinct = {self._joint_template(each): each for each in groups}.values()
        compile_in_workers(launch for group in distinct for launch in self._needs(group))
        chosen = [winners for each in groups for winners in self._decide_all(each)]
        for group in chosen:
            log.debug("%s", "\n".join(to_text(each.description.spec) for each in group))
            call = self.finder.splicer.splice([(each.region, each.description) for each in group], group[0].policy)
            if group[0].region.matmuls[0] in self.with_few_rows:
                use_few_row_kernel(call)
        return [self.sites[matmul] for matmul in matmuls]

    def _template(self, candidate: Candidate) -> Any:
        unfused_bytes = int(candidate.saved_bytes * _slowness(candidate))
        stays_cached = self.matmul_bytes <= reusable_cache_bytes(candidate.problem.device)
        return template_for(candidate.problem, candidate.policy, unfused_bytes, stays_cached)

    def _joint_template(self, group: list[Candidate]) -> HorizontalTemplate:
        return HorizontalTemplate(tuple(map(self._template, group)), group[0].policy)

    def _few_row_template(self, group: list[Candidate]) -> FewRowTemplate | None:
        if not (launch := few_row_group(group, self.options)):
            return None
        first, *others = (self._template(each).unfused_bytes for each in group)
        first += norm_bytes(group[0].region.matmuls[0], self.options)
        return FewRowTemplate(launch, group[0].policy, (first, *others))

    def _needs(self, group: list[Candidate]) -> list[Launch]:
        if few_rows := self._few_row_template(group):
            return tuning.launches_needed(few_rows)
        if _may_join(group):
            return tuning.launches_needed(self._joint_template(group))
        tried = (each for each in group if not each.reason_not_to_try)
        return [launch for each in tried for launch in tuning.launches_needed(self._template(each))]

    def _decide_all(self, group: list[Candidate]) -> list[list[Candidate]]:
        """The launches that win: one for all, or else one each."""
        if (few_rows := self._few_row_template(group)) and self._join(group, few_rows):
            self.with_few_rows.add(group[0].region.matmuls[0])
            return [group]
        if _may_join(group) and self._join(group, self._joint_template(group)):
            return [group]
        return [[winner] for candidate in group if (winner := self._decide(candidate))]

    def _join(self, group: list[Candidate], template: HorizontalTemplate | FewRowTemplate) -> bool:
        try:
            choice: Any = tuning.choose(template)  # type: ignore[misc]
        except tuning.NoKernel:
            return False
        times = tuning.time_against_baseline(template)
        if choice == APART or _loses(times, template.policy):
            return False
        for candidate in group:
            self._accept(candidate, template.name, str(choice), times)
        return True

    def _find(self, matmul: Node, **limits: Any) -> Candidate | None:
        try:
            return self.finder.find(matmul, **limits)
        except Declined as declined:
            self._decline(self.finder.seed_of(matmul).all_matmuls, declined)
            return None

    def _decide(self, candidate: Candidate, **limits: Any) -> Candidate | None:
        """A retry keeps the `limits` that `candidate` was found under, or two retries could undo each other."""
        region, template = candidate.region, self._template(candidate)
        if reason := candidate.reason_not_to_try:
            self._decline(region.all_matmuls, Declined(reason, region.ending()))
            return None
        try:
            choice = tuning.choose(template)
        except tuning.NoKernel as refusal:
            can_cut = isinstance(refusal, tuning.TooLarge) and region.operations > 0
            self._decline(region.all_matmuls, Declined(str(refusal), expected=can_cut))
            if can_cut and region.partials and candidate.problem.spec.fp8:  # the maxima are worth the least
                return self._retry(region, limits | {"partials": False})
            by_groups = any(member.reduction for member in region.members.values())  # the first thing to try
            room = region.operations // (1 if by_groups else 2)
            return self._retry(region, limits | {"max_operations": room, "whole_rows": False}) if can_cut else None
        times = tuning.time_against_baseline(template)
        if _loses(times, candidate.policy):
            declined = Declined("the unfused form is as fast or faster", region.ending())
            self._decline(region.all_matmuls, declined, **_timing(times))
            return self._retry(region, limits | {"partials": False}) if region.partials else None
        if times and candidate.is_bare and self._raises_peak(region.matmuls[0], template.plan(choice).workspace_bytes):
            self._decline(region.all_matmuls, Declined("nothing to fuse, and split-K would raise the peak of memory"))
            return None
        self._accept(candidate, kernel_name(candidate.problem.spec), str(choice), times)
        return candidate

    def _raises_peak(self, matmul: Node, workspace_bytes: int) -> bool:
        """cuBLAS has a workspace that is always there."""
        return workspace_bytes > 0 and self.headroom.is_exceeded(matmul, workspace_bytes)

    def _accept(self, candidate: Candidate, kernel: str, tiling: str, times: Times) -> None:
        region, details = candidate.region, {"operations": candidate.description.operations, **_timing(times)}
        self._record(region.all_matmuls, True, region.ending(), kernel=kernel, tiling=tiling, **details)
        self._be_strict(region.matmuls[0], region.ending(elementwise_only=True))

    def _retry(self, region: Region, limits: dict[str, Any]) -> Candidate | None:
        self.finder.release(region)
        smaller = self._find(region.matmuls[0], **limits)
        return smaller and self._decide(smaller, **limits)

    def _decline(self, matmuls: tuple[Node, ...], declined: Declined, **details: Any) -> None:
        self._record(matmuls, False, str(declined), **details)
        self._be_strict(matmuls[0], "" if declined.expected else str(declined))

    def _record(self, matmuls: tuple[Node, ...], fused: bool, reason: str, **details: Any) -> None:
        for matmul in matmuls:
            notes = "; ".join(filter(None, (reason, note_on(matmul) if self.phase == "forward" else "")))
            self.sites[matmul] = site_of(matmul, self.phase, matmul_sizes(matmul), fused, notes, **details)

    def _be_strict(self, matmul: Node, complaint: str) -> None:
        if complaint and self.options.strict:
            raise NotFused(self.sites[matmul], complaint)


def _slowness(candidate: Candidate) -> float:
    """Of the kernels that Inductor would run after the matmul, over a plain pass."""
    spec = candidate.problem.spec
    if spec.row_reductions and spec.pair_distance:
        return NORM_AND_ROPE_SLOWNESS
    return REDUCTION_SLOWNESS if candidate.region.partials else 1


def _may_join(group: list[Candidate]) -> bool:
    """Untimed, or at sizes that change, joining alone is no reason to leave cuBLAS."""
    policy = group[0].policy
    is_timed = policy.timed and not policy.dynamic
    return len(group) > 1 and (is_timed or not any(each.reason_not_to_try for each in group))


def _loses(times: Times, policy: tuning.Policy) -> bool:
    return times is not None and times[0] * REQUIRED_GAIN > times[1] and not policy.forced


def _timing(times: Times) -> dict[str, float]:
    return {"fused_us": times[0], "unfused_us": times[1]} if times else {}
