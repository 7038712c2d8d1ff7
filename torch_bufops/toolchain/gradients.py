"""See which ATen operators autograd calls to differentiate a function."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.utils._python_dispatch import TorchDispatchMode

from .autograd import plain_gradients

Tensor = torch.Tensor
Call = tuple[str, dict[str, Any], Tensor]  # the operator's name, its arguments by name, and its result


def trace_gradients(
    function: Callable[..., Tensor], dtypes: list[torch.dtype]
) -> tuple[list[Tensor], list[Call], list[Tensor | None]]:
    """The operands, followed by the result and its gradient; the calls of both passes; and the operands' gradients."""

    def trace() -> Any:
        operands = [torch.ones(1, dtype=dtype, device="cpu", requires_grad=dtype.is_floating_point) for dtype in dtypes]
        upstream, leaves = (
            torch.ones(1, dtype=torch.float32, device="cpu"),
            [each for each in operands if each.requires_grad],
        )
        with _Recorder() as recorder:
            result = function(*operands)
            gradients = iter(plain_gradients(result, leaves, upstream))
        return (
            [*operands, result, upstream],
            recorder.calls,
            [next(gradients) if each.requires_grad else None for each in operands],
        )

    # A new thread has autograd on and no modes, even if this one is compiling, or inside an operator.
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(trace).result()


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls: list[Call] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if name.endswith("_backward"):
            with self:
                return decomposition_table[op](*args, **kwargs)
        defaults = {each.name: each.default_value for each in op._schema.arguments}
        result = op(*args, **kwargs)
        is_alias = isinstance(args[0], Tensor) and args[0].data_ptr() == result.data_ptr() and not name.endswith("_")
        if not is_alias:
            arguments = defaults | dict(zip(defaults, args, strict=False)) | kwargs
            self.calls.append((name.removesuffix("_"), arguments, result))
        return result
