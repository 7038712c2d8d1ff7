"""The backward pass of a head and its loss whose logits the caller has too, outside the compiled graph.

A compiled backward would be handed a whole matrix of zeros for logits that nobody differentiates. This one is not.
"""

from typing import Any

import torch

from ...epilogue.rows import Port, parse_rows
from ...runtime.native import operators
from ...toolchain.autograd import Derivative
from ...toolchain.torch_private import watch_for_writes
from ...toolchain.tracing import is_dense_fake
from .chunks import check_labels
from .offload import finish_offload
from .row_results import in_eagers_layout, is_column_major
from .token_losses import Stage, evaluate, operand_ports

Tensor = torch.Tensor
OF_SHOWN = Port("of_shown", "tn")
MEAN = "mean"  # as a divisor: the number of tokens

_library = torch.library.Library("bufops", "FRAGMENT")
_library.define("_gradient_link(Tensor tensor) -> Tensor")
gradient_link = operators._gradient_link.default


class _GradientLink(Derivative):
    """Has the shape of a tensor, and hands its gradient on to it, but holds neither its values nor its memory."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor) -> Tensor:
        return tensor.new_empty_strided(tensor.shape, [0] * tensor.dim())

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


_library.impl("_gradient_link", _GradientLink.apply, "Autograd")


class _KeptLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, computed: Any, texts: Any, *operands: Tensor) -> tuple[Tensor, ...]:
        results, ctx.divisors, (logits, *statistics), ctx.offloaded = computed
        ctx.set_materialize_grads(False)
        # Eager saves no logits, so the caller may write to them. Backward then computes them again.
        ctx.save_for_backward(*operands, logits.data, *statistics)
        ctx.texts, ctx.logits_changed = texts, watch_for_writes(logits)
        shown, *ends = (each.detach() for each in results)
        ctx.mark_non_differentiable(*(end for end, divisor in zip(ends, ctx.divisors, strict=True) if divisor is False))
        return shown, *ends

    @staticmethod
    def backward(ctx: Any, of_shown: Tensor | None, *of_ends: Tensor | None) -> tuple[Tensor | None, ...]:
        if all(each is None for each in (of_shown, *of_ends)):
            return (None,) * len(ctx.needs_input_grad)
        names, saved = [name for name, _ in operand_ports(parse_rows(ctx.texts[0]))], ctx.saved_tensors
        given, (logits, *statistics) = dict(zip(names, saved, strict=False)), saved[len(names) :]
        logits, one = logits.flatten(0, -2), logits.new_ones((), dtype=torch.float32)
        kept = [] if ctx.logits_changed() else [logits, *(each[:, 0] for each in statistics)]
        x = given[names[0]] if kept or ctx.offloaded is None else ctx.offloaded.to(logits.device, non_blocking=True)
        tensors = given | {names[0]: x.flatten(0, -2)}
        pairs = ((each, divisor) for each, divisor in zip(of_ends, ctx.divisors, strict=True) if divisor is not False)
        upstream = [_for_each_token(one * 0 if each is None else each, divisor, len(logits)) for each, divisor in pairs]
        if of_shown is not None:
            tensors[OF_SHOWN.name] = of_shown.reshape(logits.shape)
            upstream.append(one.expand(len(logits)))
        program = parse_rows(ctx.texts[of_shown is not None])
        order = [name for name, _ in operand_ports(program)]
        trained = [order.index(name) for name, wants in zip(names, ctx.needs_input_grad[2:], strict=True) if wants]
        stage = Stage.RETURNED if kept else Stage.WHOLE
        known = evaluate(program, stage, [tensors[name] for name in order], trained, upstream, kept)[1]
        gradients = {order[place]: _like(each, order[place], given[order[place]]) for place, each in known.items()}
        return None, None, *map(gradients.get, names)


def _for_each_token(gradient: Tensor, divisor: Any, tokens: int) -> Tensor:
    gradient = (
        gradient.float() if divisor is None else gradient.float() / (tokens if isinstance(divisor, str) else divisor)
    )
    return gradient.reshape(-1).expand(tokens)


def _like(gradient: Tensor, name: str, operand: Tensor) -> Tensor:
    gradient = gradient.view(operand.shape).to(operand.dtype)
    return in_eagers_layout(gradient, name.startswith("w_") and is_column_major(operand))


def attach_backward(
    operands: list[Tensor],
    results: list[Tensor],
    divisors: list[Any],
    kept: list[Tensor],
    labels: Any,
    texts: Any,
    *,
    ahead: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Ties `results`, which were computed without autograd, to the loss's operands.

    They are the logits that the caller is shown, and then the loss's own. Each of the latter has a divisor for its
    gradient, which is False if it has none. `kept` are the layer's logits, and perhaps their softmax's maximum and
    total. `texts` are the loss's program, and that program with a gradient of the shown logits. `ahead` is an
    offloaded copy of the hidden states, where the first operand is only their gradient link.
    """
    if ahead is not None:
        finish_offload(ahead, kept[0].device)
    if labels is not None and not is_dense_fake(labels):  # a fake tensor has no labels to check
        check_labels(labels, kept[0].shape[-1])
    return _KeptLogits.apply((results, divisors, kept, ahead), texts, *operands)
