"""Find the keys or values that were repeated to give every query head a copy."""

from __future__ import annotations

from torch.fx import Node

from .internals import example, tensors_in
from .interpreter import Interpreter, data_like
from .logic import Linear, all_of, any_index, equal, implies
from .program import Program, is_attention

MAX_STEPS = 6
HEAD_AXIS = 1


def unrepeated(program: Program, repeated: Node, call: Node) -> Node | None:
    """The tensor whose head `h // groups` is head `h` of `repeated`, if `call` can read it instead."""
    chain = [repeated]
    while len(chain) <= MAX_STEPS:
        step = chain[-1]
        inputs = [node for node in step.all_input_nodes if tensors_in(example(node))]
        if len(inputs) != 1 or not program.has_stable_example(inputs[0]) or _has_other_uses(step, [*chain, call]):
            return None
        source = inputs[0]
        if not _is_differentiated_normally(step, source):
            return None
        if _repeats_heads(program, source, repeated, call):
            # Even a write after the call counts, since backward now reads the source and not a copy.
            history = program.history(source)
            if history.suspect or any(program.position[w] >= program.position[step] for w in history.writers):
                return None
            return source
        chain.append(source)
    return None


def _is_differentiated_normally(step: Node, source: Node) -> bool:
    """Equal values do not make equal gradients: `detach` cuts them, and a user's function may have its own."""
    package = str(getattr(step.target, "__module__", "")).partition(".")[0]
    if step.op != "call_method" and package not in ("torch", "_operator", "einops"):
        return False
    result = example(step)
    return not result.is_leaf if example(source).requires_grad else not result.requires_grad


def _has_other_uses(step: Node, chain: list[Node]) -> bool:
    """Such a use keeps the copy alive, and may be a hook that expects its gradient."""
    return not all(
        user in chain or is_attention(user) or (example(user) is not None and not tensors_in(example(user)))
        for user in step.users
    )


def _repeats_heads(program: Program, source: Node, repeated: Node, call: Node) -> bool:
    narrow, wide = data_like(example(source), "keys or values"), data_like(example(repeated), "keys or values")
    if len(narrow.shape) != 4 or narrow.dtype != wide.dtype or example(source).device != example(repeated).device:
        return False
    if any(narrow.shape[axis] != wide.shape[axis] for axis in range(4) if axis != HEAD_AXIS):
        return False
    heads, all_heads = narrow.shape[HEAD_AXIS], wide.shape[HEAD_AXIS]
    groups = _leading_factor(all_heads) // max(_leading_factor(heads), 1)
    if groups < 2 or heads * groups != all_heads:
        return False
    index = tuple(map(any_index, wide.shape))
    element = Interpreter(program, {program.definition(source): narrow}).read(repeated, call).at(index)
    expected = (index[0], index[HEAD_AXIS] // groups, *index[2:])
    positions = {value: position for position, read in narrow.elements_read() for _, value in read}
    return all(
        value in positions and implies(condition, all_of(map(equal, positions[value], expected)))
        for condition, value in element
    )


def _leading_factor(size: Linear) -> int:
    return max((factor for _, factor in size.terms), default=size.offset)
