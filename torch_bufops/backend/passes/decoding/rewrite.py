"""Fold the work around a matmul of few rows into its launch: the norm in front, cache writes, and early loads."""

import logging
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from ....kernels.decode.gemm_problem import Folded, Group
from ....kernels.decode.gemm_template import FewRowTemplate
from ....kernels.gemm.call import specs_in
from ....ops.few_row_gemm import few_row_gemm, with_caches
from ....ops.fused import by_spec, in_kernel_order
from ....runtime import tuning
from ....runtime.views import View
from ....toolchain.descriptors import TMA_ALIGNMENT
from ....toolchain.origin import stream_of
from ....toolchain.sizes import hint_of
from ...options import Options
from ...workers import compile_in_workers
from ..epilogues.regions.nodes import add_call, aten, example
from ..epilogues.regions.splice import hoist
from ..norms import Norm, norm_to_fold
from .cache_writes import FoundWrite, assert_in_range, cache_writes
from .early_loads import early_launches

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Folding:
    call: Node
    early: bool
    norm: Norm | None = None
    writes: tuple[FoundWrite, ...] = ()

    @property
    def folded(self) -> Folded:
        return Folded(self.early, self.norm and self.norm.normalization, tuple(each.write for each in self.writes))

    @property
    def template(self) -> FewRowTemplate:
        arguments: Any = self.call.args
        operands, text, timed = list(map(example, arguments[0])), arguments[3], arguments[-1]
        results = with_caches(self.call.meta["val"], [example(each.cache) for each in self.writes], str(self.folded))
        extras = list(map(example, self.norm.vectors)) if self.norm else []
        extras += [example(each.positions).reshape(-1) for each in self.writes]
        views = tuple(map(_view, *zip(*enumerate([*in_kernel_order(text, operands, results), *extras]), strict=True)))
        return FewRowTemplate(Group(specs_in(text), self.folded, views, operands[0].device), tuning.Policy(timed=timed))


def fold_around_few_rows(graph: Graph, options: Options) -> None:
    calls = graph.find_nodes(op="call_function", target=few_row_gemm)
    if not calls:
        return
    early = set() if "load_weights_early" in options.skip else early_launches(graph)
    foldings = [_find(call, call in early, options) for call in calls]
    templates = {each.template for each in foldings if each.norm or each.writes}
    compile_in_workers(launch for template in templates for launch in tuning.launches_needed(template))
    applied = [_apply(each if _has_a_kernel(each) else _Folding(each.call, each.early)) for each in foldings]
    assert_in_range(found for writes in applied for found in writes)
    graph.eliminate_dead_code()
    graph.lint()


def _find(call: Node, early: bool, options: Options) -> _Folding:
    """Siblings read one left operand, so they share its norm."""
    operands: Any = call.args[0]
    norm = None if "fold_norms" in options.skip else norm_to_fold(operands[0])
    if norm and any(stream_of(node) != stream_of(call) for node in norm.nodes):
        norm = None
    return _Folding(call, early, norm, () if "write_caches" in options.skip else tuple(cache_writes(call)))


def _has_a_kernel(folding: _Folding) -> bool:
    try:
        return not (folding.norm or folding.writes) or bool(tuning.choose(folding.template))
    except tuning.NoKernel as refusal:
        log.info("nothing is folded in: %s", refusal)
        return False


def _apply(folding: _Folding) -> tuple[FoundWrite, ...]:
    call, norm, writes = folding.call, folding.norm, folding.writes
    arguments: Any = call.args
    operands, _, _, text, _, *policy = arguments
    hoist([each.positions for each in writes], call)
    with call.graph.inserting_before(call):
        extras = [add_call(each.positions, aten.reshape.default, each.positions, [-1]) for each in writes]
        if norm:
            rows = add_call(operands[0], aten.reshape.default, norm.x, [-1, example(operands[0]).shape[1]])
            operands = [each for _, own in by_spec(text, operands) for each in (rows, *own[1:])]
            extras = [*norm.vectors, *extras]
    call.args = (operands, extras, [each.cache for each in writes], text, str(folding.folded), *policy)
    call.meta["val"] = with_caches(call.meta["val"], [example(each.put) for each in writes], str(folding.folded))
    for each in writes:
        each.item.meta["val"] = example(each.put)
        each.put.replace_all_uses_with(each.item)
    return writes


def _view(source: int, tensor: torch.Tensor) -> View:
    misalignment = hint_of(tensor.storage_offset()) * tensor.dtype.itemsize % TMA_ALIGNMENT
    return View(
        source, tensor.dtype, tuple(map(hint_of, tensor.shape)), tuple(map(hint_of, tensor.stride())), misalignment
    )
