"""Try our kernels for one site while it compiles, and time them against PyTorch's."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from ....ops.attention_fused import allocate, forward_operands, fused_attention, fused_attention_backward
from ....runtime.attention import trial, tuning
from ....runtime.attention.call import addressable
from ....runtime.attention.problem import Operands, Problem
from ....runtime.attention.recipe import Recipe
from ....runtime.attention.reference import window_mask
from ....runtime.trial import race
from ....toolchain.torch_private import real_tensors
from ...workers import compile_in_workers
from ..masks.internals import hinted

Tensor = torch.Tensor


@dataclass(frozen=True)
class Contest:
    """The tensors are examples, of which only the geometry counts."""

    recipe: Recipe
    attending: list[Tensor]  # q, k and v
    mask: Tensor | None
    inputs: list[Tensor]
    heads_inner: bool
    differentiated: bool

    def tilings(self, timed: bool) -> list[str]:
        """Of forward, and of backward if there is one. Raises NoKernel if one is wrong, or fits no GPU."""
        with real_tensors(self.attending[0].device):
            problems = [self._problem(backward, staged=True) for backward in range(1 + self.differentiated)]
        compile_in_workers(launch for problem in problems for launch in tuning.launches_needed(problem, timed))
        return ["; ".join(map(str, tuning.choose(problem, timed))) for problem in problems]

    def times(self) -> list[float] | None:
        """Microseconds of our kernels and of `scaled_dot_product_attention`, with backward if there is one."""
        with real_tensors(self.attending[0].device):
            problem = self._problem(self.differentiated, staged=False)
        question = ("against PyTorch", problem.views.q.shape, problem.keys)
        return tuning.measured(problem, question, lambda: self._race(trial.scratch(problem)))

    def _problem(self, backward: int, staged: bool) -> Problem:
        q, k, v = (addressable(_meta(each)) if staged else _meta(each) for each in self.attending)
        masks = [] if self.mask is None else [_meta(self.mask)]
        if masks and self.recipe.summary_rule(masks[0].dtype):
            masks.append(masks[0].new_empty((*masks[0].shape[:2], 2, 4), dtype=torch.int32))
        tensors = forward_operands(q, k, v, masks, list(map(_meta, self.inputs)), self.heads_inner)
        if backward:
            gradients = (allocate(each, each.shape[3], self.heads_inner) for each in (tensors.out, q, k, v))
            tensors = tensors._replace(gradients=tuple(gradients))
        return replace(Problem.of(self.recipe, tensors), device=self.attending[0].device)

    def _race(self, tensors: Operands[Tensor]) -> list[float]:
        q, k, v = tensors[:3]
        recipe, options = self.recipe, (str(self.recipe), self.heads_inner)
        mask, summary = (*tensors.mask, None, None)[:2]
        is_causal = (recipe.left, recipe.right) == (None, 0)
        their_mask = mask
        if recipe.has_window and not is_causal:
            their_mask = window_mask(q.shape[2], k.shape[2], recipe.left, recipe.right, q.device)
        if their_mask is not None:
            # A graph converts a boolean mask once for all its layers, so that is not timed.
            is_boolean = their_mask.dtype == torch.bool
            their_mask = torch.where(their_mask, 0, -torch.inf).to(q.dtype) if is_boolean else their_mask.to(q.dtype)

        def ours() -> None:
            saved = fused_attention(q, k, v, mask, summary, [], *options, "")
            if self.differentiated:
                fused_attention_backward(tensors.gradients[0], q, k, v, *saved, mask, summary, [], *options)

        def theirs() -> None:
            leaves = [each.detach().requires_grad_(self.differentiated) for each in (q, k, v)]
            # The hooks keep these tensors out of a checkpoint that the compilation may have started in.
            with torch.enable_grad(), torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach):
                result = torch.nn.functional.scaled_dot_product_attention(
                    leaves[0],
                    leaves[1],
                    leaves[2],
                    their_mask,
                    is_causal=is_causal,
                    enable_gqa=k.shape[1] != q.shape[1],
                )
            if self.differentiated:
                with torch.autograd.set_multithreading_enabled(False):
                    torch.autograd.grad(result, leaves, tensors.gradients[0])

        with torch.inference_mode(False):  # a capture there would leave inference tensors in the random generator
            return list(race({"ours": _captured(ours), "theirs": _captured(theirs)}).values())


def _meta(tensor: Tensor) -> Tensor:
    shape, strides = ([hinted(number) for number in numbers] for numbers in (tensor.shape, tensor.stride()))
    return torch.empty_strided(shape, strides, dtype=tensor.dtype, device="meta")


def _captured(function: Callable[[], None]) -> Any:
    """As a CUDA graph, since a compiled graph will not pay eager's host time either."""
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        function()
    return graph.replay
