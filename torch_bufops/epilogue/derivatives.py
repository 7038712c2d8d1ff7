"""The derivative of one operation of the table, as further operations."""

from typing import Any

import torch

from ..toolchain.gradients import trace_gradients
from .aten import Term
from .builder import Builder, Unsupported, Value
from .calls import translate_call
from .table import OPERATIONS


def operand_gradients(
    build: Builder, op: str, operands: list[Value], result: Value, upstream: Value
) -> list[Value | None]:
    """Autograd's own formula, traced from the operation's meaning in PyTorch. None stands for zero."""
    if op == "cast":
        return [upstream]
    given, calls, gradients = trace_gradients(OPERATIONS[op].reference, [each.dtype for each in operands])
    # Autograd unpacks what it saved as new tensors, so a value is known by its address.
    known = dict(zip((each.data_ptr() for each in given), (*operands, result, upstream), strict=True))

    def argument(each: Any) -> Any:
        return Term(known[each.data_ptr()], each) if isinstance(each, torch.Tensor) else each

    try:
        for name, arguments, tensor in (call for call in calls if call[2] is not given[-2]):
            terms = {key: argument(each) for key, each in arguments.items()}
            known[tensor.data_ptr()] = translate_call(build, name, terms, tensor.dtype)
    except (Unsupported, KeyError):
        raise Unsupported(f"the backward kernel has no derivative of {op}") from None
    parts = [None if each is None else known[each.data_ptr()] for each in gradients]
    return [None if part is None or build.literal(part) == 0 else part for part in parts]
