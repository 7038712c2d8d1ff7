"""The loss operator in the graphs that Inductor compiles."""

from torch.fx import Graph

from ....epilogue.spec import MATMUL_DTYPES
from ....kernels.hopper import is_hopper
from ....ops.token_losses import CHUNK_TOKENS, token_losses
from ...options import Options
from ...report.sites import current_record, phase_of, site_of
from ..epilogues.regions.nodes import argument, example, shape_of


def account_for_losses(graph: Graph, options: Options) -> None:
    """Report its matmuls, and hand it the option to simulate, which it cannot see when it runs."""
    for node in graph.find_nodes(op="call_function", target=token_losses):
        x, weight = node.args[:2]
        simulated = options.simulate and example(x).is_cpu
        if simulated:
            node.update_kwarg("simulate", True)
        fused = example(x).dtype in MATMUL_DTYPES and (simulated or is_hopper(example(x).device))
        (tokens, width), classes, wanted = shape_of(x), shape_of(weight)[0], argument(node, 5, "wanted")
        matmuls = [
            ((tokens, classes, width), "logits", True),
            ((tokens, width, classes), "mm", wanted[0]),
            ((classes, width, tokens), "mm", wanted[1]),
        ]
        reason = "" if fused else "the kernels need bfloat16 or float16 on a Hopper GPU"
        for sizes, name, _ in filter(lambda matmul: matmul[2], matmuls):
            ours = {"kernel": f"bufops_cross_entropy_{name}", "tiling": f"chunks of {CHUNK_TOKENS} tokens"}
            details = {"operations": ("cross_entropy",), **(ours if fused else {})}
            current_record().sites.append(site_of(node, phase_of(graph), sizes, fused, reason, **details))
