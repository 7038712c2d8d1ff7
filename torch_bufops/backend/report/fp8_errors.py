"""Measure what FP8 costs each linear layer, on the input that `explain` was given."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Interpreter, Node

from ...ops.fp8_experts import fp8_grouped_mm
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
        if node.target is fp8_linear:
            self._note(node, [(args[0].reshape(-1, args[0].shape[-1]), args[1])])
            return F.linear(*args)
        if node.target is fp8_grouped_mm:
            x, weights, offsets = args
            self._note(node, zip(x.tensor_split(offsets.tolist()), weights.mT, strict=False))
        return super().run_node(node)

    def _note(self, node: Node, products: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """Each of a layer's products is given by its rows and its weight."""
        norms = []
        for rows, weight in products:
            wanted = F.linear(rows, weight).float()
            norms.append(torch.stack([(reference_product(rows, weight) - wanted).norm(), wanted.norm()]))
        change, size = torch.stack(norms).norm(dim=0)
        error = change / size.clamp(min=1e-30)
        place = module_path(node), source_of(node)
        if layer := next(
            (each for each in self._layers if (each.module, each.source, each.error) == (*place, None)), None
        ):
            layer.error = float(error.detach())
