"""What the rewrites of FlexAttention and `varlen_attn` share. Both replace forward and backward each on its own.

PyTorch's operators save the result and the log-sum-exp, so either half works beside the other's original.
"""

import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from ....epilogue.builder import Unsupported
from ....epilogue.spec import MATMUL_DTYPES
from ....kernels.attention.config import LIST_BLOCK
from ....kernels.attention.source import BACKWARD_KERNEL, FORWARD_KERNEL
from ....kernels.attention.variant import MAX_HEAD_SIZE, Variant
from ....ops import attention_sparse as ops
from ....runtime.tuning import NoKernel
from ....toolchain.inductor import trace_before
from ....toolchain.origin import leave_note
from ....toolchain.sizes import fixed, hint_of
from ...options import Options
from ...report.other_products import product_sizes
from ...report.sites import current_record, site_of
from ..epilogues.regions.nodes import example
from .contest import choose_tilings, problem_like
from .found import SAME_DTYPES

Tensor = torch.Tensor
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Replacement:
    """`function(run, *arguments)` gives the node's results. It hands `run` to `forward` or `backward` below."""

    function: Callable[..., Any]
    arguments: Sequence[Any]


def replace_all(nodes: Sequence[Node], describe: Callable[[Node], Replacement], options: Options) -> None:
    for node in nodes:
        try:
            _replace(node, describe(node), options)
        except (Unsupported, NoKernel) as reason:
            log.info("%s stays with PyTorch: %s", node.name, reason)
            leave_note(node, str(reason))


def calls_of(graph: Graph, *names: str) -> list[Node]:
    calls = (node for node in graph.nodes if node.op == "call_function")
    return [node for node in calls if getattr(node.target, "__name__", "").partition(".")[0] in names]


def check_operands(q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    """Each is [batch, heads, length, head size]."""
    if not options.runs_kernels_on(q.device):
        raise Unsupported(f"kernels need a Hopper GPU, and this is on {q.device}")
    if q.dtype not in MATMUL_DTYPES or not q.dtype == k.dtype == v.dtype:
        raise Unsupported(SAME_DTYPES)
    if not all(0 < (fixed(each.shape[3]) or 0) <= MAX_HEAD_SIZE for each in (q, v)):
        raise Unsupported(f"kernels need head sizes from 1 to {MAX_HEAD_SIZE}")
    if not all(map(hint_of, (*q.shape, *k.shape))):
        raise Unsupported("it is empty")
    if hint_of(q.shape[0]) != hint_of(k.shape[0]):
        raise Unsupported("its keys are broadcast along the batch")
    if not options.force and hint_of(q.shape[2]) < LIST_BLOCK:
        raise Unsupported("it is too short to fill the kernel's tiles")


def forward(
    run: Any, variant: Variant, qkv: Sequence[Tensor], lists: Any, inputs: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each row's log-sum-exp and largest score. Both are -inf for a row that sees no key."""
    out, statistics = run(*qkv, lists, inputs, str(variant), _has_heads_inner(qkv[0]))
    top, total = statistics.unbind(2)
    top = torch.where(total == math.inf, -math.inf, top * variant.scale)
    return out, torch.where(total == math.inf, -math.inf, top + total.log()), top


def backward(
    run: Any, variant: Variant, tensors: Sequence[Tensor], totals: Tensor, of_totals: Tensor | None, *sides: Any
) -> tuple[Tensor, ...]:
    """`tensors` are the gradient, q, k, v and the result; `totals` the log-sum-exps; `sides` the lists and inputs."""
    is_empty = totals.isinf()
    statistics = torch.stack([torch.where(is_empty, 0, totals / variant.scale), torch.where(is_empty, math.inf, 1)], 2)
    of_totals = None if of_totals is None else of_totals[..., None]
    return run(*tensors, statistics, of_totals, *sides, str(variant), _has_heads_inner(tensors[1]))


def _has_heads_inner(q: Tensor) -> bool:
    return hint_of(q.stride(1)) < hint_of(q.stride(2))


def _replace(node: Node, replacement: Replacement, options: Options) -> None:
    is_backward = "backward" in str(node.target)
    op = ops.sparse_attention_backward if is_backward else ops.sparse_attention
    calls: list[Any] = []

    def run(*arguments: Any) -> Any:
        calls.append(arguments)
        return op(*arguments)

    # A first run on the examples shows the kernel's operands, so that a refusal leaves the graph as it is.
    examples: list[Any] = [example(each) if isinstance(each, Node) else each for each in replacement.arguments]
    with examples[0].fake_mode:
        replacement.function(run, *examples)
        tensors = (ops.operands_of_backward if is_backward else ops.operands_of_forward)(*calls[0])
    (tiling,) = choose_tilings([problem_like(calls[0][-2], tensors)], timed=not options.deterministic)

    phase, kernel = ("backward", BACKWARD_KERNEL) if is_backward else ("forward", FORWARD_KERNEL)
    details = {"operations": ("attention",), "kernel": kernel, "tiling": str(tiling)}
    current_record().sites += [site_of(node, phase, sizes, True, "", **details) for sizes in product_sizes(node)]
    results = trace_before(node, lambda *arguments: replacement.function(op, *arguments), replacement.arguments)
    for item in list(node.users):
        if item.args[1] < len(results):  # type: ignore[operator]
            item.replace_all_uses_with(results[item.args[1]])
        for unused in (*item.users, item):
            node.graph.erase_node(unused)
    node.graph.erase_node(node)
