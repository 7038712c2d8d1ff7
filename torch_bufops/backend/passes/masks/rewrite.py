"""Give each attention call the cheapest arguments that are proven to give the same result."""

from __future__ import annotations

import enum
import itertools
import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from ....epilogue.builder import Unsupported
from ....toolchain.origin import module_path
from ...dynamo import Editor, Rewrite, Step, Value
from ...options import Options
from ...report.sites import current_record
from . import calls
from .calls import SDPA, Kernel, gradient_may_be_a_slice, is_misaligned
from .grouped_queries import unrepeated
from .interpreter import sizes_of
from .logic import always, at_least
from .patterns import ALL_TRUE, CAUSAL, Pattern, Prover, Window

aten = torch.ops.aten
logger = logging.getLogger(__name__)


class MaskChange(enum.StrEnum):
    NONE = "unchanged"
    DROPPED = "mask dropped"
    CAUSAL = "mask replaced by is_causal"
    ONE_ROW = "mask cut to one row"
    DENSE = "mask made contiguous"


@dataclass(frozen=True)
class MaskDecision:
    """What became of one call of `scaled_dot_product_attention`."""

    module_path: str  # of the module that makes the call; empty in a plain function
    node_name: str
    window: Window | None = None  # what the call is proven to see, if it passed a mask
    change: MaskChange = MaskChange.NONE
    grouped_queries: bool = False  # whether the copies that repeated keys and values were dropped
    reason: str | None = None  # why a mask or such copies remain

    @property
    def changed(self) -> bool:
        return self.change is not MaskChange.NONE or self.grouped_queries

    def __str__(self) -> str:
        parts = [
            f"proven {self.window}" if self.window else None,
            self.change if self.change is not MaskChange.NONE or not self.changed else None,
            "keys and values no longer repeated" if self.grouped_queries else None,
            self.reason,
        ]
        return "; ".join(filter(None, parts))


def recover_masks(editor: Editor, options: Options) -> None:
    current_record().masks += decide_masks(editor)


def decide_masks(editor: Editor) -> list[MaskDecision]:
    """Returns one record for each call."""
    prover, decisions = Prover(), []
    for call in editor.find(SDPA):
        decision = MaskDecision(module_path(call.node), call.node.name)
        try:
            decisions.append(_simplify(editor.join([call], call.result), prover, decision))
        except Unsupported as reason:
            decisions.append(replace(decision, reason=str(reason)))
        logger.debug("%s: %s", decision.module_path or decision.node_name, decisions[-1])
    return decisions


def _simplify(rewrite: Rewrite, prover: Prover, decision: MaskDecision) -> MaskDecision:
    call, mask = rewrite.anchor, rewrite.anchor["attn_mask"]
    _check_supported(call)
    pattern = prover.pattern(mask, call["query"], call["key"]) if mask else Pattern()
    reasons = [pattern.obstacle]
    if pattern.window not in (None, ALL_TRUE, CAUSAL):
        reasons.append("PyTorch's kernels take a window only as a mask")
    changes = dict.fromkeys([_wanted_change(rewrite, pattern), MaskChange.NONE])
    for change, originals in itertools.product(changes, [*_ungrouped(rewrite), {}]):
        if change is MaskChange.NONE and not originals:
            break
        try:
            rewrite.commit(_changed_call(rewrite, change, originals))
        except Unsupported as objection:
            reasons.append(f"{'without repeated keys and values' if originals else f'with the {change}'}, {objection}")
        else:
            decision = replace(decision, change=change, grouped_queries=bool(originals))
            break
    return replace(decision, window=pattern.window, reason="; ".join(filter(None, dict.fromkeys(reasons))) or None)


def _check_supported(call: Step) -> None:
    mask = call["attn_mask"]
    if call["scale"] is not None and not call["scale"] > 0:  # fused kernels scale after hiding, and would give NaN
        raise Unsupported("the scale is not a positive number")
    if call.result.shape[:-1] != call["query"].shape[:-1]:
        raise Unsupported("the query is broadcast")
    if mask and call["is_causal"]:
        raise Unsupported("the call passes both a mask and is_causal")
    if mask and mask.requires_grad:
        raise Unsupported("the mask needs a gradient")


def _wanted_change(rewrite: Rewrite, pattern: Pattern) -> MaskChange:
    if pattern.window in (ALL_TRUE, CAUSAL):
        return MaskChange.DROPPED if pattern.window == ALL_TRUE else MaskChange.CAUSAL
    call, mask = rewrite.anchor, rewrite.anchor["attn_mask"]
    if mask is None or mask.rank < 2:
        return MaskChange.NONE
    if calls.kernel_for(rewrite, call) is not Kernel.MATH:
        has_spare_rows = pattern.rows_are_equal and always(at_least(sizes_of(mask)[-2], 2))
        return MaskChange.ONE_ROW if has_spare_rows else MaskChange.NONE
    # The fused CUDA kernels refuse a mask whose last stride is not 1.
    strided = mask.strides[-1] != 1 and mask.shape[-1] == call["key"].shape[-2]
    return MaskChange.DENSE if strided and mask.dtype == torch.bool else MaskChange.NONE


def _ungrouped(rewrite: Rewrite) -> list[dict[str, Any]]:
    """The arguments that give the call its keys and values as they were before being repeated, if they were."""
    query, key, value = rewrite.anchor.operands[:3]
    alike = query.rank == key.rank == value.rank == 4 and query.shape[:2] == key.shape[:2] == value.shape[:2]
    if not alike or not (originals := unrepeated(rewrite, key, value)):
        return []
    key, value = (
        rewrite(aten.to.dtype, each, query.dtype) if each.dtype != query.dtype else each for each in originals
    )
    return [{"key": key, "value": value, "enable_gqa": True}]


def _changed_call(rewrite: Rewrite, change: MaskChange, originals: dict[str, Any]) -> Value:
    arguments, once, empty_rows = rewrite.anchor.arguments | originals, rewrite.once, None
    mask = arguments["attn_mask"]
    if change in (MaskChange.DROPPED, MaskChange.CAUSAL):
        arguments |= {"attn_mask": None, "is_causal": change is MaskChange.CAUSAL}
    elif change is not MaskChange.NONE:
        if change is MaskChange.ONE_ROW:
            mask = once(aten.slice.Tensor, mask, -2, 0, 1)
        else:  # the unfused path gives zeros for a row that sees no key, which not every fused kernel does
            empty_rows = once(aten.logical_not.default, once(aten.any.dim, mask, -1, True))
            mask = once(aten.logical_or.default, mask, empty_rows)
        arguments["attn_mask"] = once(aten.clone.default, mask, memory_format=torch.contiguous_format)
    result = rewrite(rewrite.anchor.op, **arguments)
    _check_kernel(rewrite, result.step, change, bool(originals))
    return rewrite(aten.masked_fill.Scalar, result, empty_rows, 0) if empty_rows else result


def _check_kernel(rewrite: Rewrite, new: Step, change: MaskChange, ungrouped: bool) -> None:
    """Raises Unsupported if PyTorch's kernels would serve the new call worse than the old."""
    before, after = calls.kernel_for(rewrite, rewrite.anchor), calls.kernel_for(rewrite, new)
    if after is Kernel.MATH and (before is not Kernel.MATH or ungrouped or new["attn_mask"]):
        raise Unsupported(f"PyTorch would pick {after.value}")
    if new["attn_mask"] and change is not MaskChange.DENSE and after is not before:
        raise Unsupported(f"PyTorch would pick {after.value}, which may treat fully masked rows differently")
    rerouted = new.operands[:3] if after is not before else new.operands[1:3] if ungrouped else []
    if after is not Kernel.MATH and any(each.example.is_cuda and is_misaligned(each.example) for each in rerouted):
        raise Unsupported(f"{after.value} would get a misaligned operand")
    if after is Kernel.CUDNN and before is not after and gradient_may_be_a_slice(rewrite.original):
        raise Unsupported("cuDNN could get a misaligned gradient, on which it faults")
