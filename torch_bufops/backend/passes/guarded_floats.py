"""Keep a Python float out of AOTAutograd's cache, where the graph holds only for its present value.

That cache keeps no guard on a float, so a later call with another value would get this graph.
"""

from torch.fx import Graph

from ...toolchain.dynamo import restart_if_floats_are_guarded
from ..options import Options


def specialize_guarded_floats(graph: Graph, options: Options) -> None:
    restart_if_floats_are_guarded()
