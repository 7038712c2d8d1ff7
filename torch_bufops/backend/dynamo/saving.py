"""Backward must see the values that forward saw, whatever the graph or its caller overwrites in between."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from ...ops.snapshots import snapshot
from .steps import Memory, Step, Value

aten = torch.ops.aten


def aliases(memory: Memory) -> list[Memory]:
    """It, and the memories that it becomes if Inductor removes the copies that change no stride."""
    chain = [memory]
    while (step := chain[-1].first.step).name in ("clone", "_to_copy") and _layout(step.source) == _layout(step.result):
        chain.append(step.source.memory)
    return chain


def saved_by(steps: Iterable[Step]) -> set[Memory]:
    return {alias for step in steps for memory in step.saved for alias in aliases(memory)}


def copy_for(operand: Value, place: Step, drafts: list[Step], saved_by_eager: Callable[[], set[Memory]]) -> Any:
    """The operator that must copy an operand where eager read it, for `drafts` at `place` to read; or None.

    A clone only orders writes within the graph, and compiles to nothing. It is enough in a checkpoint, which saves its
    own inputs whatever runs inside.
    """
    is_saved, writes = operand.memory in saved_by(drafts), operand.later_writes
    exposed = [each for each in aliases(operand.memory) if each.is_input or each.is_returned]
    is_at_risk = is_saved and exposed and not place.context.recomputed
    if is_at_risk and (writes or not _raises_as_eager(operand, drafts, exposed, saved_by_eager())):
        return snapshot
    return aten.clone.default if any(is_saved or each.position <= place.position for each in writes) else None


def _raises_as_eager(operand: Value, drafts: list[Step], exposed: list[Memory], saved_by_eager: set[Memory]) -> bool:
    """Autograd notices a write to a saved input, or to a saved result that is returned as it is, but not as a view."""
    is_viewed = any(each.memory is operand.memory for step in drafts for each in step.results)
    is_returned_whole = operand.is_returned and operand is operand.memory.first and not is_viewed
    return all(each in saved_by_eager and (each.is_input or is_returned_whole) for each in exposed)


def _layout(value: Value) -> tuple[Any, ...]:
    return value.strides, value.dtype, value.example.device
