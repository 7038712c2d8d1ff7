"""The step ahead of any matmul: it finds the tokens that are needed, and the labels to check."""

from functools import lru_cache, reduce

import torch

from ...epilogue.builder import Value
from ...epilogue.rows import RowBuilder, RowProgram
from .programs import Derivation, TrainedLoss


@lru_cache(maxsize=1024)
def screening(loss: TrainedLoss) -> RowProgram:
    """A token is needed unless side tensors alone make all its results zero.

    One with a NaN or an infinity among its inputs is needed too, so that this shows as in eager.
    """
    own = Derivation(loss)
    build, trained = own.build, {own.inputs[port] for port in loss.trained}
    conditions = [_where_nonzero(build, each, trained) for each in own.results]
    needed = [each for each in conditions if each] if all(conditions) else [build.constant(True, torch.bool)]
    if all(conditions):
        state = build.reduce("row_sum", build("mul", build.read(f"x_{loss.heads[0].name}", "tn"), 0))
        sides = (each for port, each in own.inputs.items() if port.axes == "t" and each.dtype.is_floating_point)
        needed += [build("ne", each, 0) for each in (state, *(build("mul", side, 0) for side in sides))]
    build.write("needed", "t", reduce(lambda one, other: build("or", one, other), needed))
    for index, column in enumerate(own.labels):
        build.write(f"labels{index}", "t", column)
    return build.runnable("loss_screening")


def _where_nonzero(build: RowBuilder, value: Value, trained: set[Value]) -> Value | None:
    """A condition on side tensors without which `value` and its gradients are zero, if there is one."""

    def is_given(each: Value) -> bool:
        return not any(build.is_wide(source) or source in trained for source in build.behind(each))

    def joined(op: str, parts: list[Value | None]) -> Value | None:
        known = [each for each in parts if each]
        return (
            None
            if not known or (op == "or" and len(known) < len(parts))
            else reduce(lambda *pair: build(op, *pair), known)
        )

    conditions: dict[Value, Value | None] = {}
    for each in build.behind(value, follows=lambda each: not (build.is_wide(each) or is_given(each))):
        op, operands = build.instruction(each).op, build.operands(each)
        own = [conditions.get(operand) for operand in operands]
        if build.literal(each) is not None or op == "number":
            conditions[each] = build.constant(False, torch.bool) if build.literal(each) == 0 else None
        elif is_given(each):
            conditions[each] = each if each.dtype == torch.bool else build("ne", build.cast(each, torch.float32), 0)
        elif op == "where" and is_given(operands[0]):
            sides = [joined("and", [operands[0], own[1]]), joined("and", [build("xor", operands[0], True), own[2]])]
            conditions[each] = joined("or", sides)
        elif op in ("mul", "cast", "detach", "add", "sub", "minimum", "maximum"):
            conditions[each] = joined("and" if op == "mul" else "or", own)
    return conditions.get(value)
