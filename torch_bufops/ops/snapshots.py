"""`bufops::_snapshot`: a copy for backward to read, where eager would not need the caller's tensor again.

A compiler would remove a `clone` and save the original, which the caller may then overwrite.
"""

from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ..runtime.native import operators
from ..toolchain.autograd import Derivative, needs_derivative, redispatch
from ..toolchain.torch_private import below_autograd
from .batching import register_batching
from .fused import library

Tensor = torch.Tensor
snapshot = operators._snapshot.default


class _Snapshot(Derivative):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        return redispatch(snapshot, tensor)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Tensor | None:
        return gradient


def _with_autograd(tensor: Tensor) -> Tensor:
    """Broadcast dimensions take no memory, unless each element needs a gradient of its own."""
    if needs_derivative(tensor):
        return _Snapshot.apply(tensor)
    distinct = tuple(slice(1) if statically_known_true(step == 0) else slice(None) for step in tensor.stride())
    with below_autograd():  # a view could not be changed in place
        return snapshot(tensor[distinct]).expand(tensor.shape) if slice(1) in distinct else snapshot(tensor)


library.impl("_snapshot", torch.clone, "CompositeExplicitAutograd")
library.impl("_snapshot", _with_autograd, "Autograd")
register_batching(snapshot, lambda op, batch: op(*batch.arguments))
