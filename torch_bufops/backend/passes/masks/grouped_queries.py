"""Find the keys and values that were repeated to give every query head a copy."""

from __future__ import annotations

from ....epilogue.builder import Unsupported
from ...dynamo import Rewrite, Step, Value
from .calls import SDPA
from .interpreter import Interpreter, data_like, sizes_of
from .logic import Linear, all_of, any_index, equal, implies

MAX_STEPS = 12
HEAD_AXIS = 1
NATURAL = (0, 1, 2, 3)


def unrepeated(rewrite: Rewrite, keys: Value, values: Value, key_axes: tuple[int, ...] = NATURAL) -> list[Value] | None:
    """The two tensors whose head `h // groups` is head `h` of these, short of a cast; `rewrite` may then read them."""
    chains = [_chain(rewrite, keys, key_axes), _chain(rewrite, values, NATURAL)]
    if not all(chains) or len({chain[-1].source.shape[HEAD_AXIS] for chain in chains}) > 1:
        return None
    try:
        rewrite.look_through([*chains[0], *chains[1]])
    except Unsupported:
        return None
    return [chain[-1].source for chain in chains]


def _chain(rewrite: Rewrite, repeated: Value, axes: tuple[int, ...]) -> list[Step]:
    """The steps back to the original. Another user would keep the copy alive, and may be a hook on its gradient."""
    chain: list[Step] = []
    value, device = repeated, repeated.example.device
    while len(chain) < MAX_STEPS and len(set(value.step.inputs)) == 1 and not value.step.is_draft:
        if not all(user in chain or user in rewrite.steps or user.name == SDPA for user in value.users):
            break
        chain.append(value.step)
        value = value.step.source
        if len(chain) == 1 and chain[0].name == "_to_copy":
            repeated = value
        elif value.example.device == device and _repeats_heads(value, repeated, axes):
            return chain
    return []


def _repeats_heads(source: Value, repeated: Value, axes: tuple[int, ...]) -> bool:
    if not source.rank == repeated.rank == 4 or source.dtype != repeated.dtype:
        return False
    narrow, wide = data_like(source, "keys or values"), [sizes_of(repeated)[axis] for axis in axes]
    if any(narrow.shape[axis] != wide[axis] for axis in NATURAL if axis != HEAD_AXIS):
        return False
    heads, all_heads = narrow.shape[HEAD_AXIS], wide[HEAD_AXIS]
    groups = _leading_factor(all_heads) // max(_leading_factor(heads), 1)
    if groups < 2 or heads * groups != all_heads:
        return False
    index = tuple(map(any_index, wide))
    element = Interpreter({source: narrow}).read(repeated).at(tuple(index[axes.index(axis)] for axis in NATURAL))
    expected = (index[0], index[HEAD_AXIS] // groups, *index[2:])
    positions = {value: position for position, read in narrow.elements_read() for _, value in read}
    return all(
        value in positions and implies(condition, all_of(map(equal, positions[value], expected)))
        for condition, value in element
    )


def _leading_factor(size: Linear) -> int:
    return max((factor for _, factor in size.terms), default=size.offset)
