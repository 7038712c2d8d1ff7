"""Account for the matmul-like operators that no pass has dealt with, so that the report's share of FLOPs is true."""

import math
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ...toolchain.origin import is_reported, note_on
from ..options import Options
from .sites import NotFused, attention_sizes, current_record, phase_of, site_of

_OURS = {
    "_fused_attention": "bufops_attention",
    "_fused_attention_backward": "bufops_attention_backward",
    "_packed_attention_backward": "bufops_attention_backward",
    "gemm": "bufops_gemm",
    "_gemm_with_preactivation": "bufops_gemm",
    "gemm_softmax": "bufops_gemm_softmax",
    "scaled_gemm": "bufops_scaled_gemm",
    "grouped_gemm": "bufops_grouped_gemm",
    "_grouped_gemm_with_preactivation": "bufops_grouped_gemm",
    "_grouped_outer_products": "bufops_grouped_outer_products",
}
# By a part of the operator's name.
_KINDS = {
    "grouped_mm": "a grouped matmul",
    "_scaled_mm": "an FP8 matmul",
    "_int_mm": "an integer matmul",
    "pack_mm": "a matmul with packed integer weights",
    "sparse_mm": "a sparse matmul",
    "structured_mm": "a sparse matmul",
    "convolution": "a convolution",
    "flex_attention": "FlexAttention",
    "varlen_attn": "varlen_attn",
    "_scaled_dot_product_": "attention inside another function, on a tensor subclass, or from Inductor's patterns",
}
_PASSES = {"_scaled_dot_product_": "fuse_attention", "flex": "fuse_flex_attention", "varlen": "fuse_varlen_attention"}


def account_for_other_products(graph: Graph, options: Options) -> None:
    phase = phase_of(graph)
    for node in graph.nodes:
        name = _name(node)
        kernel = _OURS.get(name) if getattr(node.target, "namespace", None) == "bufops" else None
        kind = next((kind for part, kind in _KINDS.items() if part in name), None)
        if is_reported(node) or not (kernel or kind):
            continue
        reason = "" if kernel else ": ".join(filter(None, [f"{kind} stays with PyTorch", note_on(node)]))
        sizes = product_sizes(node)
        sites = [site_of(node, phase, each, bool(kernel), reason, kernel=kernel or "") for each in sizes]
        current_record().sites += sites
        if options.strict and reason and _is_narrow(node) and not _is_skipped(name, options):
            raise NotFused(sites[0], reason)


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def product_sizes(node: Node) -> list[tuple[Any, ...]]:
    """Of the matmuls that would do its arithmetic. Attention counts hidden positions too, as PyTorch does."""
    arguments: Any = map_arg(node.args, lambda each: each.meta.get("val"))
    name, result = _name(node), node.meta["val"]
    is_backward = name.endswith("backward")
    if "convolution" in name:
        x, weight = arguments[is_backward : is_backward + 2]
        output = arguments[0] if is_backward else result
        positions = x if arguments[6 + is_backward] else output  # a transposed one slides over its input
        rows, columns, depth = positions.numel() // positions.shape[1], weight.shape[0], math.prod(weight.shape[1:])
        gradients = (
            zip([(rows, depth, columns), (columns, depth, rows)], arguments[-1], strict=False) if is_backward else ()
        )
        return [sizes for sizes, is_wanted in gradients if is_wanted] if is_backward else [(rows, columns, depth)]
    if "attention" in name or "attn" in name:
        first = is_backward and "flex" not in name  # the others take the gradient first
        q, k, v = (each.shape for each in arguments[first : first + 3])
        if "varlen" in name:  # [tokens, heads, size], where a query meets at most the longest sequence's keys
            longest = [each for each in arguments if isinstance(each, int | torch.SymInt)][1]
            q, k = (q[1], q[0], q[2]), (longest, k[2])
        return attention_sizes(q, k, v, "backward" if is_backward else "forward")
    if name == "_grouped_outer_products":
        return [(*result.shape[1:], arguments[0].shape[0])]
    a, product = arguments[0], result[0] if isinstance(result, tuple | list) else result
    return [(*(a.shape[:-1] if a.dim() <= product.dim() else a.shape[-2:-1]), product.shape[-1], a.shape[-1])]


def _is_narrow(node: Node) -> bool:
    """`bufops.strict` lets float32 and float64 pass, and what is empty."""
    first = node.all_input_nodes[0].meta["val"]
    return first.dtype.itemsize <= 2 and 0 not in (size for size in first.shape if isinstance(size, int))


def _is_skipped(name: str, options: Options) -> bool:
    return next((each for part, each in _PASSES.items() if part in name), "fuse_epilogues") in options.skip
