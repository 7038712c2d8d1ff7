"""Measure what FP8 costs each linear layer, on the input that `explain` was given."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Interpreter, Node

from ...ops.fp8_linear import fp8_linear, reference_product
from ...toolchain import dynamo
from ...toolchain.origin import module_path, source_of
from ..dynamo import Editor
from ..dynamo.steps import INPUT
from .sites import Fp8Layer, current_record


def measuring_errors(compiled: Callable[..., Any], module: GraphModule, editor: Editor) -> Callable[..., Any]:
    """Under `explain`, the graph's first call is preceded by an eager one in the model's own precision."""
    layers = [layer for layer in current_record().fp8 if not layer.reason and layer.error is None]
    if not layers:
        return compiled
    written = {step.node for step in editor.steps if step.name == INPUT and step.result.memory.writes}
    is_written = [node in written for node in module.graph.find_nodes(op="placeholder")]

    def measured(*inputs: Any) -> Any:
        if layers:
            with torch.no_grad(), torch.random.fork_rng({each.device for each in inputs if _is_on_gpu(each)}):
                copies = [each.clone() if copy else each for each, copy in zip(inputs, is_written, strict=True)]
                _Measuring(module, layers).run(*copies)
            layers.clear()
        return compiled(*inputs)

    return measured


def _is_on_gpu(value: Any) -> bool:
    return getattr(value, "is_cuda", False)


class _Measuring(Interpreter):
    """Later layers get the unquantized results, so that each error is the layer's own."""

    def __init__(self, module: GraphModule, layers: list[Fp8Layer]) -> None:
        super().__init__(module)
        self._layers = layers

    def run_node(self, node: Node) -> Any:
        args: Any = self.fetch_args_kwargs_from_env(node)[0]
        if dynamo.is_checkpoint(node):
            return _Measuring(args[0], self._layers).run(*args[1:])
        if node.target is not fp8_linear:
            return super().run_node(node)
        x, weight, bias = args
        rows = x.reshape(-1, x.shape[-1])
        wanted = F.linear(rows, weight).float()
        error = (reference_product(rows, weight) - wanted).norm() / wanted.norm().clamp(min=1e-30)
        place = module_path(node), source_of(node)
        if layer := next(
            (each for each in self._layers if (each.module, each.source, each.error) == (*place, None)), None
        ):
            layer.error = float(error.detach())
        return F.linear(x, weight, bias)
