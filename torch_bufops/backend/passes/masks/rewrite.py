"""Decide, for each attention call, the cheapest arguments that are proven to give the same result; then edit."""

from __future__ import annotations

import enum
import itertools
import logging
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ....toolchain.origin import module_path
from . import edits
from .calls import Arguments, Kernel, is_misaligned
from .consumers import gradient_may_be_a_slice, last_layout_free_view
from .elements import SymbolicTensor
from .gradient_layouts import layout_reaches_an_input, with_gradient_order
from .grouped_queries import unrepeated
from .internals import example, fixed, linear_size
from .interpreter import Interpreter
from .logic import ONE, Linear, always, at_least
from .patterns import ALL_TRUE, CAUSAL, Pattern, Window, find_pattern
from .program import Program, is_attention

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


@dataclass(frozen=True)
class _Edit:
    call: Node
    arguments: Arguments  # still with the old mask
    change: MaskChange
    mask: SymbolicTensor | None
    last_view: Node
    result_is_written: bool


def recover_masks(module: GraphModule) -> list[MaskDecision]:
    """Simplify the attention calls in a graph from Dynamo, in place. Returns one record for each call."""
    graphs = [child for child in module.modules() if isinstance(child, GraphModule)]
    calls = [node for child in graphs for node in child.graph.nodes if is_attention(node)]
    if not calls:
        return []
    program = Program(module)
    planner = _Planner(program)
    calls.sort(key=lambda call: program.position.get(call, len(program.position)))
    decisions = [planner.decide(call) for call in calls]
    _apply(planner.edits)
    edited = {edit.call.graph for edit in planner.edits}
    for child in graphs:
        if child.graph in edited:
            child.recompile()
    for decision in decisions:
        logger.debug("%s: %s", decision.module_path or decision.node_name, decision)
    return decisions


class _Planner:
    def __init__(self, program: Program) -> None:
        self.edits: list[_Edit] = []
        self._program = program
        self._interpreter = Interpreter(program)
        self._patterns: dict[tuple[SymbolicTensor, Linear, Linear], Pattern] = {}

    def decide(self, call: Node) -> MaskDecision:
        decision = MaskDecision(module_path(call), call.name)
        arguments = Arguments.of(call)
        if refusal := self._unsupported(call, arguments):
            return replace(decision, reason=refusal)

        mask, pattern = None, Pattern()
        if arguments.attn_mask is not None:
            mask = self._interpreter.read(arguments.attn_mask, call)
            pattern = self._pattern(mask, arguments.examples())
        reasons = [pattern.obstacle]
        if pattern.window not in (None, ALL_TRUE, CAUSAL):
            reasons.append("PyTorch's kernels take a window only as a mask")

        changes = dict.fromkeys([self._wanted_change(call, arguments, pattern), MaskChange.NONE])
        for change, candidate in itertools.product(changes, [*self._ungrouped(call, arguments), arguments]):
            if change is MaskChange.NONE and candidate is arguments:
                break
            if objection := self._objection(call, candidate, change):
                reasons.append(objection)
                continue
            last_view = last_layout_free_view(self._program, call)
            history = self._program.history(last_view)
            self.edits.append(_Edit(call, candidate, change, mask, last_view, bool(history.writers or history.suspect)))
            decision = replace(decision, change=change, grouped_queries=candidate is not arguments)
            break
        return replace(decision, window=pattern.window, reason="; ".join(filter(None, dict.fromkeys(reasons))) or None)

    def _unsupported(self, call: Node, arguments: Arguments) -> str | None:
        if call not in self._program.position:
            return "the call is in a subgraph other than an activation checkpoint"
        tensors = [call, arguments.query, arguments.key, arguments.value, arguments.attn_mask]
        if not all(self._program.has_stable_example(node) for node in tensors if node is not None):
            return "an operand or the result is not a plain tensor, or changes shape in place"
        examples = arguments.examples()
        if not isinstance(arguments.is_causal, bool) or not isinstance(arguments.enable_gqa, bool):
            return "is_causal or enable_gqa is not a constant"
        scale = 1 if examples.scale is None else fixed(examples.scale)
        if not (isinstance(scale, int | float) and scale > 0):  # fused kernels scale after hiding, and would give NaN
            return "the scale is not a positive number"
        if _sizes(example(call))[:-1] != _sizes(examples.query)[:-1]:
            return "the query is broadcast"
        if examples.attn_mask is not None and arguments.is_causal:
            return "the call passes both a mask and is_causal"
        if examples.attn_mask is not None and examples.attn_mask.requires_grad:
            return "the mask needs a gradient"
        return None

    def _pattern(self, mask: SymbolicTensor, examples: Arguments) -> Pattern:
        key = mask, linear_size(examples.query.shape[-2]), linear_size(examples.key.shape[-2])
        if key not in self._patterns:
            self._patterns[key] = find_pattern(*key)
        return self._patterns[key]

    def _wanted_change(self, call: Node, arguments: Arguments, pattern: Pattern) -> MaskChange:
        if pattern.window == ALL_TRUE:
            return MaskChange.DROPPED
        if pattern.window == CAUSAL:
            return MaskChange.CAUSAL
        examples = arguments.examples()
        mask = examples.attn_mask
        if mask is None or mask.dim() < 2:
            return MaskChange.NONE
        if self._program.kernel_for(call, examples).is_fused:
            has_spare_rows = pattern.rows_are_equal and always(at_least(_sizes(mask)[-2], 2))
            return MaskChange.ONE_ROW if has_spare_rows else MaskChange.NONE
        # The fused CUDA kernels refuse a mask whose last stride is not 1.
        strided = linear_size(mask.stride(-1)) != ONE and _sizes(mask)[-1] == _sizes(examples.key)[-2]
        return MaskChange.DENSE if strided and mask.dtype == torch.bool else MaskChange.NONE

    def _ungrouped(self, call: Node, arguments: Arguments) -> list[Arguments]:
        """The arguments with keys and values as they were before being repeated, if they were."""
        query, key, value = (_sizes(example(node)) for node in (arguments.query, arguments.key, arguments.value))
        if not len(query) == len(key) == len(value) == 4 or not query[:2] == key[:2] == value[:2]:
            return []
        keys = unrepeated(self._program, arguments.key, call)
        values = keys and unrepeated(self._program, arguments.value, call)
        if keys is None or values is None or _sizes(example(keys))[1] != _sizes(example(values))[1]:
            return []
        return [replace(arguments, key=keys, value=values, enable_gqa=True)]

    def _objection(self, call: Node, candidate: Arguments, change: MaskChange) -> str | None:
        """Why PyTorch's kernels would serve the candidate worse than the call as it stands."""
        original = Arguments.of(call)
        examples, _ = _with_change(edits.on_examples, candidate.examples(), change)
        before, after = self._program.kernel_for(call, original.examples()), self._program.kernel_for(call, examples)
        ungrouped = candidate.key is not original.key
        subject = "without repeated keys and values" if ungrouped else f"with the {change}"
        mask_remains = examples.attn_mask is not None
        if after is Kernel.NONE or (after is Kernel.MATH and (before.is_fused or ungrouped or mask_remains)):
            return f"{subject}, PyTorch would pick {after.value}"
        if mask_remains and change is not MaskChange.DENSE and after is not before:
            return f"{subject}, PyTorch would pick {after.value}, which may treat fully masked rows differently"
        if examples.query.is_cuda and after.is_fused:
            rerouted = [examples.query] * (after is not before) + [examples.key, examples.value]
            if (ungrouped or after is not before) and any(map(is_misaligned, rerouted)):
                return f"{subject}, {after.value} would get a misaligned operand"
        newly_cudnn = after is Kernel.CUDNN and before is not Kernel.CUDNN
        if newly_cudnn and example(call).requires_grad and gradient_may_be_a_slice(self._program, call):
            return f"{subject}, cuDNN could get a misaligned gradient, on which it faults"
        return None


def _with_change(build: Any, arguments: Arguments, change: MaskChange) -> tuple[Arguments, Any]:
    """The changed arguments, and the rows of the result that must then be zeroed."""
    if change in (MaskChange.DROPPED, MaskChange.CAUSAL):
        return replace(arguments, attn_mask=None, is_causal=change is MaskChange.CAUSAL), None
    if change is MaskChange.ONE_ROW:
        return replace(arguments, attn_mask=edits.first_row(build, arguments.attn_mask)), None
    if change is MaskChange.DENSE:
        # The unfused path gives zeros for a row that sees no key, which not every fused kernel does.
        mask, empty_rows = edits.dense_without_empty_rows(build, arguments.attn_mask)
        return replace(arguments, attn_mask=mask), empty_rows
    return arguments, None


def _apply(planned: list[_Edit]) -> None:
    """The producers of dropped masks and copies stay behind, for AOTAutograd to remove as dead code."""
    shared: dict[Any, tuple[Arguments, Node | None]] = {}
    empty_rows = {}
    for edit in planned:
        arguments, build = edit.arguments, edits.Builder(edit.call, edit.call)
        if arguments.key is not Arguments.of(edit.call).key:
            arguments = replace(
                arguments, key=_as_summed(build, arguments.key), value=_as_summed(build, arguments.value)
            )
        if edit.change is not MaskChange.NONE:
            key = arguments.attn_mask, edit.mask, edit.change
            if key not in shared:
                shared[key] = _with_change(build, arguments, edit.change)
            changed, empty_rows[edit.call] = shared[key]
            arguments = replace(arguments, attn_mask=changed.attn_mask, is_causal=changed.is_causal)
        arguments.assign_to(edit.call)
    # Last, because one call's result may be among another's planned arguments.
    for edit in planned:
        edits.restore_result(
            edit.call, edit.last_view, empty_rows=empty_rows.get(edit.call), copy=edit.result_is_written
        )


def _as_summed(build: Any, original: Node) -> Node:
    """Eager sums the gradients of the copies, and that sum is contiguous."""
    return with_gradient_order(build, original, range(4)) if layout_reaches_an_input(original) else original


def _sizes(tensor: torch.Tensor) -> list[Linear]:
    return [linear_size(size) for size in tensor.shape]
