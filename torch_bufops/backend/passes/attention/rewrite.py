"""The `fuse_attention` rewrite: find every attention, decide on each, and only then edit the graph."""

import logging
import math
import operator
from collections.abc import Container, Iterator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ....epilogue.builder import Unsupported
from ....kernels.attention.source import BACKWARD_KERNEL, FORWARD_KERNEL
from ....ops.attention_fused import fused_attention, summarize_mask
from ....toolchain.origin import module_path
from ...options import Options
from ...report.sites import Site, current_record
from ..masks import edits
from ..masks.calls import Arguments
from ..masks.consumers import last_layout_free_view
from ..masks.gradient_layouts import with_gradient_order
from ..masks.internals import example, is_plain
from ..masks.patterns import CAUSAL
from ..masks.program import Program, is_attention
from . import hazards, operands
from .expressions import shape_of
from .found import from_call
from .planning import Decision, Planner
from .written_out import from_products, is_softmax, products_around

log = logging.getLogger(__name__)


def fuse_attention(module: GraphModule, options: Options) -> None:
    """Edits a graph from Dynamo in place. The old nodes stay behind, for AOTAutograd to remove as dead code."""
    graphs = [child for child in module.modules() if isinstance(child, GraphModule)]
    nodes = [node for child in graphs for node in child.graph.nodes]
    anchors = {node: products_around(node) if is_softmax(node) else None for node in nodes}
    anchors = {node: products for node, products in anchors.items() if products or is_attention(node)}
    if not anchors:
        return
    program = Program(module)
    planner = Planner(program, options)
    enabled = "fuse_attention" not in options.skip
    decisions = {node: enabled and _decide(program, planner, node, products) for node, products in anchors.items()}
    left = [node for node, decision in decisions.items() if not decision]
    misleading = [node for node in left if is_softmax(node) and hazards.misleads_inductor(node)]
    faulting = [node for node in left if is_attention(node) and hazards.faults_in_cudnn(program, node)]
    filling = [node for node in left if is_attention(node) and hazards.fills_empty_rows(program, node)]
    returned = [node for node in anchors if hazards.is_returned_by_position(program, node)]
    hazards.keep_rows_empty(program, filling)
    _Editor(program, returned).apply([decision for decision in decisions.values() if decision])
    for node in returned:
        if node.users:
            hazards.return_by_position(node)
    for node in faulting:
        hazards.avoid_cudnn(program, node)
    for node in misleading:
        hazards.hide_from_inductor(node)
    for child in graphs:
        child.recompile()


def _decide(program: Program, planner: Planner, anchor: Node, products: tuple[Node, Node] | None) -> Decision | None:
    """None where the graph stays as it is."""
    record, where = current_record(), module_path(anchor) or anchor.name
    try:
        decision = planner.decide(from_products(program, *products) if products else from_call(program, anchor))
    except Unsupported as reason:
        log.info("%s: attention is not fused: %s", where, reason)
        if products:
            record.unfused_attention.append(f"{where}: stays as separate matmuls: {reason}")
        else:
            given = Arguments.of(anchor).examples()
            if is_plain(given.query) and is_plain(given.key):
                record.sites += _sites(anchor, given.query, given.key, given.value, str(reason))
        return None
    log.info("%s: %s; microseconds: %s", where, decision.objection or decision.recipe, decision.times)
    q, k, v = operands.attending(edits.on_examples, decision.found, example)
    record.sites += _sites(decision.found.last, q, k, v, decision.objection, decision)
    return None if decision.objection and not products else decision


def _sites(node: Node, q: Any, k: Any, v: Any, reason: str, decision: Decision | None = None) -> Iterator[Site]:
    """One for each of the two matmuls, and of the four in backward. Times cover all of them together."""
    batch, queries, keys, size, value_size = math.prod(q.shape[:-2]), q.shape[-2], k.shape[-2], q.shape[-1], v.shape[-1]
    forward = [(queries, keys, size), (queries, value_size, keys)]
    backward = [(keys, value_size, queries), (queries, keys, value_size), (queries, size, keys), (keys, size, queries)]
    phases = [("forward", FORWARD_KERNEL, forward), ("backward", BACKWARD_KERNEL, backward)]
    times = decision.times if decision and decision.times else (None, None)
    for index, (phase, kernel, shapes) in enumerate(phases[: 1 + example(node).requires_grad]):
        ours = (("attention",), kernel, decision.tilings[index]) if decision and not reason else ((), "", "")
        for shape in shapes:
            sizes = tuple(each if isinstance(each, int) else str(each) for each in (batch, *shape))
            yield Site(module_path(node), phase, sizes, not reason, reason, *ours, *times)


class _Editor:
    def __init__(self, program: Program, keep_layout: Container[Node]) -> None:
        self._program, self._keep_layout = program, keep_layout
        self._masks: dict[tuple[Any, ...], tuple[Node, Node | None]] = {}

    def apply(self, decisions: list[Decision]) -> None:
        """New nodes come first, because one attention's result may be among another's operands."""
        program = self._program
        views = [last_layout_free_view(program, decision.found.last) for decision in decisions]
        histories = [program.history(view) for view in views]
        results = [self._add(decision) for decision in decisions]
        for decision, view, history, result in zip(decisions, views, histories, results, strict=True):
            old = decision.found.last
            if old not in self._keep_layout:
                edits.restore_result(old, view, empty_rows=None, copy=bool(history.writers or history.suspect))
            old.replace_all_uses_with(result)

    def _add(self, decision: Decision) -> Node:
        found, recipe = decision.found, decision.recipe
        build = edits.Builder(found.last, found.last)
        q, k, v = operands.attending(build, found, lambda node: node)
        if decision.objection:
            orders = [list(map(int, order)) for order in decision.gradient_orders.split(",")]
            q, k, v = (with_gradient_order(build, *pair) for pair in zip((q, k, v), orders, strict=True))
            options = {"is_causal": found.window == CAUSAL, "scale": recipe.scale}
            grouped = shape_of(example(q))[1] != shape_of(example(k))[1]
            result = build(torch.nn.functional.scaled_dot_product_attention, q, k, v, enable_gqa=grouped, **options)
        else:
            inputs = [operands.beside_scores(build, decision.found, side, side.node) for side in decision.inputs]
            settings = (str(recipe), decision.heads_inner, decision.gradient_orders)
            both = build(fused_attention, q, k, v, *self._mask(build, decision, q, k), inputs, *settings)
            result = build(operator.getitem, both, 0)
        return operands.as_result(build, found, result)

    def _mask(self, build: Any, decision: Decision, q: Node, k: Node) -> tuple[Node | None, Node | None]:
        """The mask and its summary, made once for all the layers that use them."""
        mask = decision.found.mask
        if mask is None:
            return None, None
        side, rule = mask.side, decision.recipe.summary_rule(mask.side.example.dtype)
        lengths = tuple(shape_of(example(each))[2] for each in (q, k))
        key = (
            side.node,
            self._program.last_write(side.node, side.reader),
            mask.inverted,
            rule,
            lengths,
            decision.found.batch,
        )
        if key not in self._masks or self._program.history(side.node).suspect:
            tensor = operands.beside_scores(build, decision.found, side, side.node)
            tensor = build("logical_not", tensor) if mask.inverted else tensor
            summary = rule and build(summarize_mask, tensor, build("size", q, 2), build("size", k, 2), *rule)
            self._masks[key] = tensor, summary
        return self._masks[key]
