"""The backward pass of a head and its cross-entropy whose logits the caller has too, outside the compiled graph.

A compiled backward would be handed a whole matrix of zeros for logits that nobody differentiates. This one is not.
"""

from typing import Any

import torch

from ...epilogue.rows import Port, parse_rows
from ...toolchain.torch_private import watch_for_writes
from ...toolchain.tracing import is_plain
from .chunks import check_labels
from .row_results import in_eagers_layout, is_column_major
from .token_losses import Stage, evaluate, operand_ports

Tensor = torch.Tensor
OF_SHOWN = Port("of_shown", "tn")


class _KeptLogits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, computed: Any, texts: Any, *operands: Tensor) -> tuple[Tensor, Tensor]:
        loss, logits, shown, statistics, divisor = computed
        ctx.set_materialize_grads(False)
        # Eager saves no logits, so the caller may write to them. Backward then computes them again.
        ctx.save_for_backward(divisor, *statistics, logits.data, *operands)
        ctx.texts, ctx.logits_changed = texts, watch_for_writes(logits)
        return loss.detach(), shown.detach()

    @staticmethod
    def backward(ctx: Any, of_loss: Tensor | None, of_shown: Tensor | None) -> tuple[Tensor | None, ...]:
        if of_loss is None and of_shown is None:
            return (None,) * len(ctx.needs_input_grad)
        (divisor, top, total, logits, *given), (alone, with_shown) = ctx.saved_tensors, ctx.texts
        tokens, classes, names = len(top), logits.shape[-1], [name for name, _ in operand_ports(parse_rows(alone))]
        tensors = dict(zip(names, given, strict=True)) | {names[0]: given[0].reshape(tokens, given[0].shape[-1])}
        upstream = top.new_zeros(()) if of_loss is None else of_loss.float() if divisor is None else of_loss / divisor
        upstreams, program = (
            [upstream.reshape(-1).expand(tokens)],
            parse_rows(alone if of_shown is None else with_shown),
        )
        if of_shown is not None:
            tensors[OF_SHOWN.name] = of_shown.reshape(tokens, classes)
            upstreams.append(top.new_ones(()).expand(tokens))
        stage, kept = (
            (Stage.WHOLE, [])
            if ctx.logits_changed()
            else (Stage.RETURNED, [top[:, 0], total[:, 0], logits.reshape(tokens, classes)])
        )
        order = [name for name, _ in operand_ports(program)]
        trained = [order.index(name) for name, wants in zip(names, ctx.needs_input_grad[2:], strict=True) if wants]
        known = evaluate(program, stage, [tensors[name] for name in order], trained, upstreams, kept)[1]
        gradients = (known.get(order.index(name)) for name in names)
        return (
            None,
            None,
            *(
                None
                if each is None
                else in_eagers_layout(
                    each.view(like.shape).to(like.dtype), name.startswith("w_") and is_column_major(like)
                )
                for name, each, like in zip(names, gradients, given, strict=True)
            ),
        )


def attach_backward(
    operands: list[Tensor],
    loss: Tensor,
    logits: Tensor,
    shown: Tensor,
    statistics: list[Tensor],
    divisor: Any,
    labels: Tensor,
    texts: Any,
) -> tuple[Tensor, Tensor]:
    """Ties a loss and the logits that the caller is `shown`, both computed without autograd, to the loss's operands.

    `logits` are the layer's own, and `statistics` their softmax's maximum and total. `texts` are the loss's program,
    and that program with a gradient of the shown logits.
    """
    if not is_plain(labels):  # a fake tensor has no labels to check
        check_labels(labels, logits.shape[-1])
    return _KeptLogits.apply((loss, logits, shown, statistics, divisor), texts, *operands)
