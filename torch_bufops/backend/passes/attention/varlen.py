"""The `fuse_varlen_attention` rewrite: packed sequences as one long sequence, where each query sees one run of keys."""

import math
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from ....epilogue.builder import Builder, Unsupported
from ....kernels.attention.config import LIST_BLOCK
from ....kernels.attention.variant import Variant
from ....runtime.views import ceil_div
from ....toolchain.inductor import trace_before
from ....toolchain.tracing import by_name
from ...options import Options
from ..epilogues.regions.nodes import example
from ..masks.patterns import Window
from . import sparse
from .found import number
from .mods import hidden_unless

Tensor = torch.Tensor
_NOT_COVERED = ("seqused_k", "block_table", "grad_lse")


def fuse_varlen_attention(graph: Graph, options: Options) -> None:
    calls = sparse.calls_of(graph, "_varlen_attn", "_varlen_attn_backward")
    sparse.replace_all(calls, partial(_describe, shared={}, options=options), options)


def _describe(node: Node, shared: dict[Any, list[Node]], options: Options) -> sparse.Replacement:
    """`shared` holds the bounds and lists that earlier layers have made."""
    call = by_name(node.target, node.args, node.kwargs)
    if given := [name for name in _NOT_COVERED if call.get(name) is not None]:
        raise Unsupported(f"the kernels take no {given[0]}")
    q, k, v = attending = [call[name] for name in ("query", "key", "value")]
    with example(q).fake_mode:  # type: ignore[attr-defined]
        sparse.check_operands(_unpacked(example(q)), _unpacked(example(k)), _unpacked(example(v)), options)
    scale, size, *sides = map(
        number, map_arg((call["scale"], example(q).shape[2], *(call["window_size"] or (-1, -1))), example)
    )
    left, right = (None if side < 0 else side for side in sides)
    window, is_backward = Window(left, 0 if call["is_causal"] else right), "grad_out" in call
    key = call["cu_seq_q"], call["cu_seq_k"], window, is_backward, *(str(example(each).shape[0]) for each in (q, k))
    if key not in shared:
        shared[key] = list(trace_before(node, _bounds_and_lists, [q, k, *key[:4]]))
    saved = [call[name] for name in ("out", "lse", "grad_out") if is_backward]
    variant = _variant(example(q).dtype, size**-0.5 if scale is None else scale)
    return sparse.Replacement(partial(_attend, variant, len(saved)), [*attending, *saved, *shared[key]])


@cache
def _variant(dtype: torch.dtype, scale: float) -> Variant:
    build = Builder()
    first, count = (build.input(torch.int32, "bmn") for _ in range(2))
    # An unsigned comparison, in the signed type.
    distance = build("xor", build("sub", build.index("column"), first), -(2**31))
    hidden = hidden_unless(build, build("lt", distance, build("xor", count, -(2**31))))
    mask_program = build.finish("attention", dtype, [(torch.float32, "bmn", [hidden])])
    variant = Variant.of(build, build("mul", build.accumulator(), scale), dtype)
    return replace(variant, block_size=(LIST_BLOCK, LIST_BLOCK), mask_program=mask_program)


def _bounds_and_lists(q: Tensor, k: Tensor, ends_q: Tensor, ends_k: Tensor, window: Window, by_keys: bool) -> Any:
    """The first key and the number of keys that each query sees, and then the block lists."""
    queries, keys, position = q.shape[0], k.shape[0], partial(torch.arange, device=q.device, dtype=torch.int32)

    def bounds(query: Tensor) -> tuple[Tensor, Tensor]:
        """Both rise with the query. One past the last sequence sees nothing."""
        after = torch.bucketize(query, ends_q, right=True)
        own, following = ((after + step).clamp(0, ends_q.shape[0] - 1) for step in (-1, 0))
        start, stop = ends_k[own].long(), ends_k[following].long()
        diagonal = query + stop - ends_q[following]  # a window aligns the last query with the last key
        first = start if window.left is None else (diagonal - window.left).clamp(start, stop)
        return first, stop if window.right is None else (diagonal + window.right + 1).clamp(start, stop)

    tops, lefts = (position(ceil_div(size, LIST_BLOCK)) * LIST_BLOCK for size in (queries, keys))
    (first, least_stop), (most_first, stop) = (
        [each[:, None] for each in bounds((tops + row).clamp(max=queries - 1))] for row in (0, LIST_BLOCK - 1)
    )
    seen = (lefts < stop) & (lefts + LIST_BLOCK > first) & (first < stop)
    full = (lefts >= most_first) & (lefts + LIST_BLOCK <= least_stop)
    lists = _lists_of_runs(seen, full) + (_lists_of_runs(seen.mT, full.mT) if by_keys else [])
    first, stop = bounds(position(queries))
    return [each.int()[None, None] for each in (first[:, None], (stop - first).clamp(min=0)[:, None], *lists)]


def _lists_of_runs(seen: Tensor, full: Tensor) -> list[Tensor]:
    """Each row's full blocks are one run. Its partial ones are all others from the first to the last that it sees."""
    entry = torch.arange(seen.shape[1], device=seen.device)
    first, first_full = (torch.where(each, entry, seen.shape[1]).amin(1, keepdim=True) for each in (seen, full))
    count, full_count = torch.where(seen, entry + 1, 0).amax(1, keepdim=True) - first, full.sum(1, keepdim=True)
    partial_indices = first + entry + torch.where(first + entry >= first_full, full_count, 0)
    return [count.clamp(min=0) - full_count, partial_indices, full_count, first_full + entry]


def _unpacked(tensor: Tensor) -> Tensor:
    """[tokens, heads, size] as [1, heads, tokens, size]."""
    return tensor.transpose(0, 1)[None]


def _attend(variant: Variant, saved_count: int, run: Any, *given: Tensor) -> Any:
    qkv, (first, count, *lists) = list(map(_unpacked, given[:3])), given[3 + saved_count :]
    if saved_count:
        out, totals, gradient = given[3:6]
        tensors = _unpacked(gradient), *qkv, _unpacked(out)
        gradients = sparse.backward(run, variant, tensors, totals[None], None, lists, [first, count])
        return [each[0].transpose(0, 1) for each in gradients]
    out, totals, _ = sparse.forward(run, variant, qkv, lists, [first, count])
    totals = torch.where(totals == -math.inf, math.inf, totals)  # as FlashAttention marks a row that sees no key
    return out[0].transpose(0, 1), totals[0], out.new_zeros(2, dtype=torch.uint64)
