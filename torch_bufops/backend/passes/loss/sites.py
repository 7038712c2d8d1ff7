"""The loss operator in the graphs that Inductor compiles."""

from torch.fx import Graph
from torch.fx.node import map_arg

from ....epilogue.spec import MATMUL_DTYPES
from ....kernels.hopper import is_hopper
from ....ops.losses.chunks import CHUNK_TOKENS
from ....ops.losses.token_losses import Stage, matmuls_of, token_losses
from ...options import Options
from ...report.sites import current_record, phase_of, site_of
from ..epilogues.regions.nodes import example


def account_for_losses(graph: Graph, options: Options) -> None:
    """Report its matmuls, and hand it the option to simulate, which it cannot see when it runs."""
    for node in graph.find_nodes(op="call_function", target=token_losses):
        operands, _, _, text, stage, trained, sizes, _ = map_arg(node.args, example)  # type: ignore[arg-type]
        x, simulated = operands[0], options.simulate and operands[0].is_cpu
        if simulated:
            node.update_kwarg("simulate", True)
        fused = x.dtype in MATMUL_DTYPES and (simulated or is_hopper(x.device))
        reason = "" if fused else "the kernels need bfloat16 or float16 on a Hopper GPU"
        tiling = f"chunks of {CHUNK_TOKENS} tokens" if stage == Stage.WHOLE else "logits kept"
        for makes_logits, matmul in matmuls_of([each.shape for each in operands], text, stage, trained, sizes):
            ours = {"kernel": f"bufops_cross_entropy_{'logits' if makes_logits else 'mm'}", "tiling": tiling}
            details = {"operations": ("cross_entropy",), **(ours if fused else {})}
            current_record().sites.append(site_of(node, phase_of(graph), matmul, fused, reason, **details))
