"""Let an epilogue read the first dropout mask of a graph too."""

import torch
from torch.fx import Graph

from .epilogues.regions.growth import can_move


def make_seeds_early(graph: Graph) -> None:
    """Inductor makes all seeds at the first dropout, too late for the matmul ahead of it. No other draw is passed."""
    for seeds in graph.find_nodes(op="call_function", target=torch.ops.prims.inductor_seeds.default):
        place = seeds
        while can_move(place.prev) and not place.prev.is_impure():
            place = place.prev
        if place is not seeds:
            place.prepend(seeds)
