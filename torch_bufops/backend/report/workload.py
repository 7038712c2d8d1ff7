"""A user's call as a step that can be repeated, and that leaves no trace on the model or its arguments."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ...toolchain.tracing import map_tensors, tensors_in

SAMPLE = 2**16  # elements of each tensor, evenly spread, on which errors are measured

Results = list[Tensor]  # a sample of each result, and one of all gradients


class Workload:
    def __init__(self, model: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.model, self._call = model, (args, kwargs)
        candidates = (getattr(model, "__self__", model), *args, *kwargs.values())
        self._modules = [each for each in candidates if isinstance(each, nn.Module)]
        self._parameters: dict[Tensor, None] = dict.fromkeys(
            each for module in self._modules for each in module.parameters()
        )
        tensors = (*tensors_in(self._call), *self._parameters)
        self.device = next((each.device for each in tensors if each.is_cuda), torch.device("cpu"))
        self.has_backward = False

    def eager(self, *args: Any, **kwargs: Any) -> Any:
        with torch.compiler.set_stance("force_eager"):
            return self.model(*args, **kwargs)

    def step_of(self, function: Callable[..., Any], widen: bool = False) -> Callable[[], tuple[Any, Any]]:
        """It gives the results and, if there is a loss, the gradients. It works on copies of the arguments."""

        def own_copy(tensor: Tensor) -> Tensor:
            dtype = torch.float64 if widen and tensor.is_floating_point() else tensor.dtype
            return tensor.detach().to(dtype, copy=True).requires_grad_(tensor.requires_grad)

        args, kwargs = map_tensors(own_copy, self._call)
        inputs = dict.fromkeys(tensors_in((args, kwargs)))

        def step() -> tuple[Any, Any]:
            output = function(*map(_fresh, args), **{name: _fresh(each) for name, each in kwargs.items()})
            if (loss := _loss_in(output)) is None:
                return tensors_in(output), ()
            if not self.has_backward:  # a function that closes over its model names no parameter
                self._parameters.update(dict.fromkeys(each for each in _leaves_of(loss) if each not in inputs))
                self.has_backward = True
            leaves = [each for each in (*self._parameters, *inputs) if each.requires_grad]
            return tensors_in(output), torch.autograd.grad(loss, leaves, materialize_grads=True)

        return step

    def results_of(self, function: Callable[..., Any]) -> Results:
        with self.undone():
            return _sampled(*self.step_of(function)())

    def results_in_float64(self) -> Results | None:
        """None if they do not fit, or the model keeps to its own types."""
        buffers = (each for module in self._modules for each in module.buffers())
        narrow = {each: each.data for each in (*self._parameters, *buffers) if each.is_floating_point()}
        try:
            for tensor, data in narrow.items():
                tensor.data = data.double()
            with self.undone(), torch.autocast(self.device.type, enabled=False):
                outputs, gradients = self.step_of(self.eager, widen=True)()
        except RuntimeError:
            return None
        finally:
            for tensor, data in narrow.items():
                tensor.data = data
        is_wide = any(each.dtype == torch.float64 for each in (*outputs, *gradients))
        return _sampled(outputs, gradients) if is_wide else None

    def draws_random_numbers(self) -> bool:
        state = (lambda: torch.cuda.get_rng_state(self.device)) if self.device.type == "cuda" else torch.get_rng_state
        with self.undone():
            before = state()
            self.step_of(self.eager)()
            return not torch.equal(before, state())

    @contextlib.contextmanager
    def undone(self) -> Iterator[None]:
        """Afterwards the buffers and the random state are as they were."""
        buffers = {each: each.clone() for module in self._modules for each in module.buffers()}
        with torch.random.fork_rng([self.device] if self.device.type == "cuda" else []):
            try:
                yield
            finally:
                for buffer, contents in buffers.items():
                    buffer.data.copy_(contents)


def _fresh(argument: Any) -> Any:
    """An object such as a KV cache may grow with each call, so each call gets a copy."""
    is_stateful = hasattr(argument, "__dict__") and not (isinstance(argument, Tensor | Mapping) or callable(argument))
    return copy.deepcopy(argument) if is_stateful else argument


def _loss_in(output: Any) -> Tensor | None:
    """The entry "loss", or else the first result, if that is a scalar and needs a gradient."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    loss = next(iter(tensors_in(output if named is None else named)), None)
    return loss if loss is not None and loss.dim() == 0 and loss.requires_grad else None


def _leaves_of(loss: Tensor) -> Iterator[Tensor]:
    pending, seen = [loss.grad_fn], set()
    while pending:
        if (node := pending.pop()) is not None and node not in seen:
            seen.add(node)
            yield from [node.variable] if hasattr(node, "variable") else []
            pending += [each for each, _ in node.next_functions]


def _sampled(outputs: list[Tensor], gradients: tuple[Tensor, ...]) -> Results:
    """The gradients count together, since one that is zero in theory has no relative error."""

    def sample(tensor: Tensor) -> Tensor:
        return tensor.detach().flatten()[:: tensor.numel() // SAMPLE | 1].double().cpu()

    return [*map(sample, outputs), *([torch.cat(list(map(sample, gradients)))] if gradients else [])]
