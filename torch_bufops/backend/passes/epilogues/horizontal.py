"""Horizontal fusion: find the siblings, which are neighbouring matmuls that read the same left operand."""

from collections.abc import Mapping

from torch.fx import Graph, Node

from ...options import Options
from .candidates import Candidate
from .few_rows import has_few_rows
from .regions.growth import are_available, same_value
from .regions.nodes import consumers, is_matmul_or_attention, matmul_operands, offsets_of
from .regions.region import GraphFacts

MAX_SIBLINGS = 4


def horizontal_groups(
    graph: Graph, candidates: Mapping[Node, Candidate], facts: GraphFacts, options: Options
) -> list[list[Candidate]]:
    """Every candidate, in runs. The launch of a run stands where its first matmul stands.

    Only neighbours join, since results that were made early would hold memory through whatever lies between. A few
    rows hold next to none, so they also join across a matmul that stays with Inductor, such as that of RoPE's angles.
    """
    groups: list[list[Candidate]] = []
    open_group: list[Candidate] = []
    for node in filter(is_matmul_or_attention, graph.nodes):
        if candidate := candidates.get(node):
            if not (open_group and _can_join(candidate, open_group, facts)):
                groups.append(open_group := [])
            open_group.append(candidate)
        elif any(consumers(node)) and not any(  # a padded form that is kept in reserve has no readers
            node in each.region.matmuls or has_few_rows(each.region.matmuls[0], options) for each in open_group
        ):
            open_group = []
    return groups


def _can_join(candidate: Candidate, group: list[Candidate], facts: GraphFacts) -> bool:
    first = group[0]
    root, matmul = first.region.matmuls[0], candidate.region.matmuls[0]
    return (
        len(group) < MAX_SIBLINGS
        and not (first.region.summands or candidate.region.summands)
        and not (offsets_of(root) or offsets_of(matmul))
        and candidate.policy == first.policy
        and same_value(matmul_operands(root)[0], matmul_operands(matmul)[0])
        and facts.run_together(root, matmul)
        and are_available([feed.node for feed in candidate.description.feeds], first.region, facts)
    )
