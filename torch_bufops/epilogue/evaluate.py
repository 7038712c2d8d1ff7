"""Run a spec's program with PyTorch's own operators. This defines what a kernel must compute."""

from collections.abc import Sequence

import torch

from .spec import Spec
from .table import OPERATIONS


def evaluate(spec: Spec, accumulators: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """A tensor for each of `spec.stored`. `inputs` must broadcast against the fp32 accumulators."""
    values: list[torch.Tensor] = []
    for step in spec.program:
        operands = [values[index] for index in step.operands]
        if step.op in ("acc", "input"):
            values.append((accumulators if step.op == "acc" else inputs)[int(step.literal or 0)])
        elif step.op == "const":
            values.append(torch.tensor(step.literal, dtype=step.dtype, device=accumulators[0].device))
        elif step.op == "cast":
            values.append(operands[0].to(step.dtype))
        else:
            values.append(OPERATIONS[step.op].reference(*operands))
    return [values[index] for index in spec.stored]
