"""The `fuse_attention` rewrite."""

import logging
import math
from collections.abc import Iterator

import torch

from ....epilogue.builder import Unsupported
from ....kernels.attention.source import BACKWARD_KERNEL, FORWARD_KERNEL
from ....ops.attention_fused import fused_attention, summarize_mask
from ....toolchain.origin import module_path
from ...dynamo import Editor, Step, Value
from ...options import Options
from ...report.sites import Site, current_record
from ..masks.calls import SDPA
from ..masks.patterns import CAUSAL, Prover
from .found import from_call
from .operands import as_result
from .planning import Decision, decide
from .written_out import SOFTMAX, from_products, products_around

log = logging.getLogger(__name__)


def fuse_attention(editor: Editor, options: Options) -> None:
    prover, record = Prover(), current_record()
    for anchor in editor.find(SDPA, SOFTMAX):
        products = products_around(anchor) if anchor.name == SOFTMAX else None
        if anchor.name == SOFTMAX and not products:
            continue
        where = module_path(anchor.node) or anchor.node.name
        try:
            decision = decide(
                from_products(editor, *products) if products else from_call(editor, anchor), prover, options
            )
            if products or not decision.objection:
                decision.found.rewrite.commit(as_result(decision.found, _attend(decision)))
        except Unsupported as reason:
            log.info("%s: attention is not fused: %s", where, reason)
            if products:
                record.unfused_attention.append(f"{where}: stays as separate matmuls: {reason}")
            elif not anchor.obstacle:
                record.sites += _sites(anchor, anchor.operands[:3], str(reason))
        else:
            log.info("%s: %s; microseconds: %s", where, decision.objection or decision.recipe, decision.times)
            record.sites += _sites(decision.found.result.step, decision.attending, decision.objection, decision)


def _attend(decision: Decision) -> Value:
    """Written-out attention that our kernel does not win still becomes a call of PyTorch's."""
    rewrite, recipe, mask, (q, k, v) = decision.found.rewrite, decision.recipe, decision.mask, decision.attending
    if decision.objection:
        options = {"is_causal": decision.found.window == CAUSAL, "enable_gqa": q.shape[1] != k.shape[1]}
        return rewrite(torch.ops.aten.scaled_dot_product_attention.default, q, k, v, scale=recipe.scale, **options)
    rule = recipe.summary_rule(mask.dtype) if mask else None
    summary = rule and rewrite.once(summarize_mask, mask, q.example.shape[2], k.example.shape[2], *rule)
    return rewrite(fused_attention, q, k, v, mask, summary, decision.inputs, str(recipe), decision.heads_inner, "")[0]


def _sites(step: Step, qkv: list[Value], reason: str, decision: Decision | None = None) -> Iterator[Site]:
    """One for each of the two matmuls, and of the four in backward. Times cover all of them together."""
    q, k, v = (each.example for each in qkv)
    batch, queries, keys, size, value_size = math.prod(q.shape[:-2]), q.shape[-2], k.shape[-2], q.shape[-1], v.shape[-1]
    forward = [(queries, keys, size), (queries, value_size, keys)]
    backward = [(keys, value_size, queries), (queries, keys, value_size), (queries, size, keys), (keys, size, queries)]
    phases = [("forward", FORWARD_KERNEL, forward), ("backward", BACKWARD_KERNEL, backward)]
    times = decision.times if decision and decision.times else (None, None)
    for index, (phase, kernel, shapes) in enumerate(phases[: 1 + step.result.requires_grad]):
        ours = (("attention",), kernel, decision.tilings[index]) if decision and not reason else ((), "", "")
        for shape in shapes:
            sizes = tuple(each if isinstance(each, int) else str(each) for each in (batch, *shape))
            yield Site(module_path(step.node), phase, sizes, not reason, reason, *ours, *times)
