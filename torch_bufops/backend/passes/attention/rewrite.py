"""The `fuse_attention` rewrite."""

import contextlib
import logging
from collections.abc import Iterator

import torch

from ....epilogue.builder import Unsupported
from ....epilogue.spec import MATMUL_DTYPES
from ....kernels.attention.dropout import draw_seeds
from ....kernels.attention.source import BACKWARD_KERNEL, FORWARD_KERNEL
from ....kernels.decode.attention_plan import DECODING_KERNEL, Splitting
from ....ops.attention_fused import fused_attention, summarize_mask
from ....toolchain.origin import module_path
from ...dynamo import Editor, Rewrite, Step, Value
from ...options import Options
from ...report.sites import NotFused, Site, attention_sizes, current_record, site_of
from ..masks import calls
from ..masks.calls import SDPA, Kernel
from ..masks.patterns import CAUSAL, Prover
from .found import from_call
from .operands import as_result
from .planning import Decision, decide
from .softmaxes import ANCHORS, softmax_at
from .written_out import from_products, products_around

log = logging.getLogger(__name__)


def fuse_attention(editor: Editor, options: Options) -> None:
    prover, record = Prover(), current_record()
    for anchor in editor.find(SDPA, *ANCHORS):
        softmax = softmax_at(anchor)
        products = softmax and products_around(softmax)
        if anchor.name != SDPA and not products:
            continue
        where = module_path(anchor.node) or anchor.node.name
        try:
            found = from_products(editor, softmax, *products) if softmax and products else from_call(editor, anchor)
            decision = decide(found, prover, options)
            if products or not decision.objection:
                decision.found.rewrite.commit(as_result(decision.found, _attend(decision)))
        except Unsupported as reason:
            log.info("%s: attention is not fused: %s", where, reason)
            if products:
                record.unfused_attention.append(f"{where}: stays as separate matmuls: {reason}")
            else:
                with contextlib.suppress(Unsupported):  # one that is not understood is reported after autograd
                    _leave_call(editor, anchor, str(reason), options)
        else:
            log.info("%s: %s; microseconds: %s", where, decision.objection or decision.variant, decision.times)
            record.sites += _sites(decision.found.rewrite, decision.attending, decision.objection, decision)


def _attend(decision: Decision) -> Value:
    """Written-out attention that our kernel does not win still becomes a call of PyTorch's."""
    rewrite, variant, mask, (q, k, v) = decision.found.rewrite, decision.variant, decision.mask, decision.attending
    if decision.objection:
        options = {"is_causal": decision.found.window == CAUSAL, "enable_gqa": q.shape[1] != k.shape[1]}
        sdpa = torch.ops.aten.scaled_dot_product_attention.default
        return rewrite(sdpa, q, k, v, dropout_p=variant.dropout, scale=variant.scale, **options)
    rule = variant.summary_rule(mask.dtype) if mask else None
    summary = rule and rewrite.once(summarize_mask, mask, q.example.shape[2], k.example.shape[2], *rule)
    sides = mask, summary, decision.sinks, draw_seeds(q.example, rewrite) if variant.dropout else None, decision.inputs
    return rewrite(fused_attention, q, k, v, *sides, str(variant), decision.heads_inner)[0]


def _leave_call(editor: Editor, call: Step, reason: str, options: Options) -> None:
    rewrite = editor.join([call], call.result)
    sites = list(_sites(rewrite, call.operands[:3], reason))
    if options.strict and call.result.dtype in MATMUL_DTYPES and all(site.flops for site in sites):
        raise NotFused(sites[0], reason)
    if calls.kernel_for(rewrite, call) is Kernel.MATH:  # whose matmuls are sites of their own
        where = module_path(call.node) or call.node.name
        current_record().unfused_attention.append(f"{where}: stays as separate matmuls: {reason}")
    else:
        current_record().sites += sites


def _sites(rewrite: Rewrite, qkv: list[Value], reason: str, decision: Decision | None = None) -> Iterator[Site]:
    """One for each matmul. Times cover all of them together."""
    q, k, v = (each.example.shape for each in qkv)
    times = dict(zip(("fused_us", "unfused_us"), (decision and decision.times) or (), strict=False))
    phases = [("forward", FORWARD_KERNEL), ("backward", BACKWARD_KERNEL)]
    for index, (phase, kernel) in enumerate(phases[: 1 + rewrite.original.requires_grad]):
        ours = {}
        if decision and not reason:
            tiling = decision.tilings[index]
            name = DECODING_KERNEL if isinstance(tiling, Splitting) else kernel
            ours = {"operations": ("attention",), "kernel": name, "tiling": str(tiling)}
        for sizes in attention_sizes(q, k, v, phase):
            yield site_of(rewrite.joined[0].node, phase, sizes, not reason, reason, **ours, **times)
