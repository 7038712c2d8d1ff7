"""Every pass, in the order in which it runs. `bufops.skip`, the logs and the ablation benchmark go by this list."""

import enum
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from .options import Options
from .passes import patches_as_matmuls
from .passes.adapters import arrange_adapters
from .passes.attention import fuse_attention, fuse_flex_attention, fuse_varlen_attention
from .passes.concatenations import move_concatenations
from .passes.decoding import fold_around_few_rows, join_counters, multiply_outer_products, store_decoding_masks
from .passes.dropout_masks import pack_dropout_draws
from .passes.embedding_gradients import compact_embedding_gradients
from .passes.epilogues import fuse_epilogues
from .passes.epilogues.padding import share_padded_copies
from .passes.epilogues.regions.reductions import drop_second_softmax
from .passes.experts.biases import sum_groups_by_matmul
from .passes.experts.combine import unroll_gathered_sums
from .passes.experts.interleaved import pack_interleaved, save_interleaved_whole
from .passes.experts.permutations import gather_for_scatters
from .passes.experts.routing import route_tokens
from .passes.experts.saving import gather_again_in_backward
from .passes.experts.scales import move_row_scales
from .passes.extremes import pin_extremes
from .passes.fp8.experts import prepare_fp8_experts
from .passes.fp8.maxima import find_maxima_by_tiles
from .passes.fp8.quantization import open_quantization
from .passes.fp8.rewrite import lower_precision
from .passes.fp8.transposed_casts import transpose_in_casts
from .passes.fp8.weight_scales import scale_after_matmuls
from .passes.guard_attention import guard_attention
from .passes.guarded_floats import specialize_guarded_floats
from .passes.inline_ops import inline_ops
from .passes.loss import account_for_losses, detach_returned_logits, discard_logits, fuse_losses
from .passes.masks import recover_masks
from .passes.moments import spell_moments_as_means
from .passes.packed_gradients import pack_attention_gradients
from .passes.partial_rotations import widen_partial_rotations
from .passes.quantized_operands import share_quantized_operands
from .passes.rotations import respell_rotations
from .passes.saved_inputs import copy_overwritten_inputs, save_derived_masks, save_inputs_whole
from .passes.small_logits import copy_small_logits
from .passes.split_projections import split_projections
from .passes.strips import fuse_column_sums, fuse_norms, fuse_row_casts
from .passes.summed_losses import sum_losses_in_turn
from .passes.tables import store_tables
from .passes.weight_casts import cast_weights_together
from .report.other_products import account_for_other_products
from .report.unserved import warn_if_unserved

log = logging.getLogger(__name__)


class Stage(enum.Enum):
    """Which graph a pass is handed."""

    DYNAMO = "Dynamo's graph, before autograd, through a `dynamo.Editor`"
    JOINT = "forward and backward as one ATen graph, before it is decided what to save"
    POST_GRAD = "the forward or the backward ATen graph, before Inductor's own passes"


@dataclass(frozen=True)
class Pass:
    name: str
    stage: Stage
    run: Callable[[Any, Options], None] | None  # None for a part of another pass that can be skipped alone
    serves: tuple[str, ...] = ()  # skipping one of these skips this pass too
    required: bool = False  # results or the report would be wrong without it


def _beside_kernels(run: Callable[[Any], None]) -> Callable[[Any, Options], None]:
    """For a pass that only prepares for `fuse_epilogues`."""
    return lambda graph, options: run(graph) if fuse_epilogues.has_matmuls(graph, options) else None


_EPILOGUES = ("fuse_epilogues",)
_GATHERS = (*_EPILOGUES, "fuse_gathers")

PASSES = (
    Pass("warn_if_unserved", Stage.DYNAMO, warn_if_unserved, required=True),
    Pass("recover_masks", Stage.DYNAMO, recover_masks),
    Pass("fuse_attention", Stage.DYNAMO, fuse_attention),
    Pass("guard_attention", Stage.DYNAMO, guard_attention, required=True),
    Pass("discard_logits", Stage.DYNAMO, discard_logits, required=True),
    Pass("fuse_losses", Stage.DYNAMO, fuse_losses),
    Pass("returned_logits", Stage.DYNAMO, detach_returned_logits, serves=("fuse_losses",)),
    Pass("lower_precision", Stage.DYNAMO, lower_precision, required=True),
    Pass("replay_decoding_steps", Stage.DYNAMO, None),
    Pass("specialize_guarded_floats", Stage.JOINT, specialize_guarded_floats, required=True),
    Pass("copy_small_logits", Stage.JOINT, copy_small_logits, required=True),
    Pass("pin_extremes", Stage.JOINT, pin_extremes, required=True),
    Pass("pack_dropout_draws", Stage.JOINT, pack_dropout_draws),
    Pass("split_projections", Stage.JOINT, split_projections, (*_EPILOGUES, "join_siblings")),
    Pass("prepare_fp8_experts", Stage.JOINT, prepare_fp8_experts, required=True),
    Pass("route_tokens", Stage.JOINT, route_tokens),
    Pass("gather_for_scatters", Stage.JOINT, gather_for_scatters),
    Pass("sum_groups_by_matmul", Stage.JOINT, sum_groups_by_matmul),
    Pass("move_row_scales", Stage.JOINT, move_row_scales, _GATHERS),
    Pass("gather_again_in_backward", Stage.JOINT, gather_again_in_backward, _GATHERS),
    Pass("save_interleaved_whole", Stage.JOINT, save_interleaved_whole, (*_EPILOGUES, "pack_interleaved")),
    Pass("copy_overwritten_inputs", Stage.JOINT, copy_overwritten_inputs, required=True),
    Pass("save_derived_masks", Stage.JOINT, save_derived_masks, required=True),
    Pass("save_inputs_whole", Stage.JOINT, save_inputs_whole, required=True),
    Pass("inline_ops", Stage.POST_GRAD, inline_ops, required=True),
    Pass("open_quantization", Stage.POST_GRAD, open_quantization, required=True),
    Pass("fuse_flex_attention", Stage.POST_GRAD, fuse_flex_attention),
    Pass("fuse_varlen_attention", Stage.POST_GRAD, fuse_varlen_attention),
    Pass("pack_attention_gradients", Stage.POST_GRAD, pack_attention_gradients),
    Pass("account_for_losses", Stage.POST_GRAD, account_for_losses, required=True),
    Pass("sum_losses_in_turn", Stage.POST_GRAD, sum_losses_in_turn, required=True),
    Pass("compact_embedding_gradients", Stage.POST_GRAD, compact_embedding_gradients),
    Pass("patches_as_matmuls", Stage.POST_GRAD, patches_as_matmuls.rewrite, _EPILOGUES),
    Pass("respell_rotations", Stage.POST_GRAD, respell_rotations, _EPILOGUES),
    Pass("widen_partial_rotations", Stage.POST_GRAD, widen_partial_rotations, _EPILOGUES),
    Pass("move_concatenations", Stage.POST_GRAD, move_concatenations, _EPILOGUES),
    Pass("drop_second_softmax", Stage.POST_GRAD, _beside_kernels(drop_second_softmax), _EPILOGUES),
    Pass("spell_moments_as_means", Stage.POST_GRAD, spell_moments_as_means, _EPILOGUES),
    Pass("share_padded_copies", Stage.POST_GRAD, _beside_kernels(share_padded_copies), _EPILOGUES),
    Pass("arrange_adapters", Stage.POST_GRAD, _beside_kernels(arrange_adapters), _EPILOGUES),
    Pass("share_quantized_operands", Stage.POST_GRAD, share_quantized_operands, _EPILOGUES),
    Pass("scale_after_matmuls", Stage.POST_GRAD, scale_after_matmuls, (*_EPILOGUES, "few_row_matmuls")),
    Pass("transpose_in_casts", Stage.POST_GRAD, transpose_in_casts),
    Pass("fuse_row_casts", Stage.POST_GRAD, fuse_row_casts),
    Pass("pack_interleaved", Stage.POST_GRAD, pack_interleaved, _EPILOGUES),
    Pass("fuse_epilogues", Stage.POST_GRAD, fuse_epilogues.rewrite),
    Pass("join_siblings", Stage.POST_GRAD, None, _EPILOGUES),
    Pass("read_chosen_weights", Stage.POST_GRAD, None, _EPILOGUES),
    Pass("store_in_concatenations", Stage.POST_GRAD, None, _EPILOGUES),
    Pass("fuse_gathers", Stage.POST_GRAD, None, _EPILOGUES),
    Pass("few_row_matmuls", Stage.POST_GRAD, None, _EPILOGUES),
    Pass("unroll_gathered_sums", Stage.POST_GRAD, unroll_gathered_sums),
    Pass("fold_around_few_rows", Stage.POST_GRAD, fold_around_few_rows, _EPILOGUES),
    Pass("fold_norms", Stage.POST_GRAD, None, _EPILOGUES),
    Pass("write_caches", Stage.POST_GRAD, None, _EPILOGUES),
    Pass("load_weights_early", Stage.POST_GRAD, None, _EPILOGUES),
    Pass("find_maxima_by_tiles", Stage.POST_GRAD, find_maxima_by_tiles),
    Pass("join_counters", Stage.POST_GRAD, join_counters, _EPILOGUES),
    Pass("multiply_outer_products", Stage.POST_GRAD, multiply_outer_products, _EPILOGUES),
    Pass("store_decoding_masks", Stage.POST_GRAD, store_decoding_masks),
    Pass("fuse_norms", Stage.POST_GRAD, fuse_norms),
    Pass("fuse_column_sums", Stage.POST_GRAD, fuse_column_sums),
    Pass("store_tables", Stage.POST_GRAD, store_tables, _EPILOGUES),
    Pass("cast_weights_together", Stage.POST_GRAD, cast_weights_together),
    Pass("account_for_other_products", Stage.POST_GRAD, account_for_other_products, required=True),
)
SKIPPABLE = tuple(each.name for each in PASSES if not each.required)


def check_skips(options: Options) -> None:
    if unknown := [name for name in options.skip if name not in SKIPPABLE]:
        known = ", ".join(SKIPPABLE)
        raise ValueError(f"the option 'bufops.skip' holds {unknown[0]!r}; pass a list of names from {known}")


def run_stage(stage: Stage, graph: Any, options: Options) -> None:
    for each in PASSES:
        if each.stage is stage and each.run and {each.name, *each.serves}.isdisjoint(options.skip):
            start = time.perf_counter()
            each.run(graph, options)
            log.debug("%s took %.0f ms", each.name, 1e3 * (time.perf_counter() - start))
