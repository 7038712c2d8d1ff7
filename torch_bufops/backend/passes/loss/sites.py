"""The loss operator in the graphs that Inductor compiles."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Graph
from torch.fx.node import map_arg

from ....epilogue.rows import parse_rows
from ....epilogue.spec import MATMUL_DTYPES
from ....kernels.hopper import is_hopper
from ....ops.losses.rehearsal import templates_of
from ....ops.losses.token_losses import Stage, matmuls_of, token_losses, trained_loss, trains_a_weight
from ....runtime import tuning
from ....toolchain.sizes import as_meta, hint_of
from ....toolchain.torch_private import real_tensors
from ...options import Options
from ...report.sites import current_record, phase_of, site_of
from ...workers import compile_in_workers
from ..epilogues.regions.nodes import example
from .chunking import chunk_tokens


def compile_ahead(device: torch.device, call: Callable[[Callable[..., Any]], object]) -> None:
    """Hands the kernels of a call to Inductor's workers, so that they are built by the time that it runs."""
    with real_tensors(device):
        templates = templates_of(device, call)
    compile_in_workers(launch for template in templates for launch in tuning.launches_needed(template))


def _call_on_meta(tensors: Any, scalars: Any, op: Callable[..., Any], **settings: int) -> None:
    op(*(list(map(as_meta, each)) for each in tensors), *scalars, **settings)


def account_for_losses(graph: Graph, options: Options) -> None:
    """Report its matmuls, and hand it the options, which it cannot see when it runs."""
    for node in graph.find_nodes(op="call_function", target=token_losses):
        arguments: Any = map_arg(node.args, example)
        operands, _, _, text, stage, trained, sizes, wide = arguments
        x, simulated = operands[0], options.simulate and operands[0].is_cpu
        if simulated:
            node.update_kwarg("simulate", True)
        program = parse_rows(text)
        chunk = chunk_tokens(trained_loss(program, operands, trained), x, trains_a_weight(program, trained), options)
        if stage == Stage.WHOLE:
            node.update_kwarg("chunk_tokens", chunk)
        fused = x.dtype in MATMUL_DTYPES and (simulated or is_hopper(x.device))
        if fused and x.is_cuda:
            scalars = text, stage, trained, list(map(hint_of, sizes)), wide
            compile_ahead(x.device, partial(_call_on_meta, arguments[:3], scalars, chunk_tokens=chunk))
        reason = "" if fused else "the kernels need bfloat16 or float16 on a Hopper GPU"
        tiling = f"chunks of {chunk} tokens" if stage == Stage.WHOLE else "logits kept"
        for makes_logits, matmul in matmuls_of([each.shape for each in operands], text, stage, trained, sizes):
            ours = {"kernel": f"bufops_cross_entropy_{'logits' if makes_logits else 'mm'}", "tiling": tiling}
            details = {"operations": ("cross_entropy",), **(ours if fused else {})}
            current_record().sites.append(site_of(node, phase_of(graph), matmul, fused, reason, **details))
