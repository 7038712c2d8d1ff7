"""`bufops::linear_cross_entropy`: a language model's loss, without its logits.

For a scalar loss the gradients are formed in the forward pass and only scaled in backward, so there are three matmuls,
as in eager. With `reduction="none"` each token's upstream gradient is unknown until backward, which takes a fourth for
a trained weight. Where the gradients would take more memory than the logits, the logits are kept.
"""

from functools import lru_cache
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Shard

from ..epilogue.rows import RowBuilder, RowProgram
from ..runtime.native import operators
from ..toolchain.autograd import redispatch, under_torch_func
from .batching import Batch
from .losses.likelihoods import cross_entropy
from .losses.programs import bias_of, result_name
from .losses.row_results import Way, differentiable_results, logits_are_smaller, only_results
from .registration import register
from .sharding import Split, choose, on_shards, summed
from .snapshots import snapshot

Tensor = torch.Tensor
linear_cross_entropy = operators.linear_cross_entropy.default
_IGNORE_INDEX = -100


@lru_cache(maxsize=1024)
def _program(has_bias: bool, ignore_index: int, smoothing: float, softcap: float | None) -> RowProgram:
    build = RowBuilder()
    scores, target = build.read("logits", "mn"), build.read("target", "t", torch.int64)
    scores = build("add", scores, build.read(bias_of("logits"), "n")) if has_bias else scores
    if softcap:
        cap = build.number(softcap)
        scores = build("mul", build("tanh", build("mul", scores, build("div_exact", 1, cap))), cap)
    build.write(result_name(0, True), "t", cross_entropy(build, scores, target, ignore_index, smoothing, None))
    return build.program("cross_entropy")


def _as_program(
    x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None, options: Any
) -> tuple[RowProgram, list[Tensor]]:
    settings = options.get("ignore_index", _IGNORE_INDEX), options.get("label_smoothing", 0.0), options.get("softcap")
    operands = [x.reshape(target.numel(), x.shape[-1]), weight, target.reshape(-1)]
    return _program(bias is not None, *settings), operands if bias is None else [*operands, bias]


def loss_only(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    return _reduced(only_results(*_as_program(x, weight, target, bias, options)).view(target.shape), target, options)


def _way(x: Tensor, weight: Tensor, bias: Tensor | None, is_scalar: bool) -> Way:
    if under_torch_func():
        return Way.RECOMPUTED
    if logits_are_smaller(x, weight, weight.requires_grad or not x.requires_grad):
        return Way.KEPT
    trains_layer = weight.requires_grad or (bias is not None and bias.requires_grad)
    return Way.EXPECTED if is_scalar else Way.RECOMPUTED if trains_layer else Way.BY_TOKEN


def _differentiate(x: Tensor, weight: Tensor, target: Tensor, bias: Tensor | None = None, **options: Any) -> Tensor:
    program, operands = _as_program(x, weight, target, bias, options)
    way, expected = _way(operands[0], weight, bias, options.get("reduction") != "none"), []
    if way is Way.EXPECTED:  # dividing now spares 16-bit gradients a second rounding
        counted = _counted(operands[2], options)
        expected = [
            torch.where(
                counted,
                _from_sum(x.new_ones((), dtype=torch.promote_types(x.dtype, torch.float32)), counted.sum(), options),
                0,
            )
        ]
    # The caller may overwrite what eager does not save before backward reads it.
    if way is Way.RECOMPUTED:
        operands[:2] = (
            operands[0] if weight.requires_grad else snapshot(operands[0]),
            weight if x.requires_grad else snapshot(weight),
        )
    if way in (Way.KEPT, Way.RECOMPUTED):
        operands[3:] = map(snapshot, operands[3:])

    def by_token() -> Tensor:
        return redispatch(lambda: linear_cross_entropy(*operands, **options | {"reduction": "none"})[None])

    (losses,) = differentiable_results(program, operands, way, expected, by_token)
    return _reduced(losses.view(target.shape), target, options)


def _reduced(losses: Tensor, target: Tensor, options: Any) -> Tensor:
    if options.get("reduction") == "none":
        return losses
    return _from_sum(losses.sum(), _counted(target, options).sum(), options)


def _counted(target: Tensor, options: Any) -> Tensor:
    return target != options.get("ignore_index", _IGNORE_INDEX)


def _from_sum(total: Tensor, count: Tensor, options: Any) -> Tensor:
    """The scalar loss. The mean of no labels is NaN; its gradients are 0, since ignored tokens pass none on."""
    return total if options.get("reduction") == "sum" else total / count


def _batched(op: Any, batch: Batch, **options: Any) -> Tensor:
    if batch.varies(1) or batch.varies(3):
        return batch.one_by_one(op, **options)  # each sample has a layer of its own
    target = batch.expanded(2)
    losses = op(batch.expanded(0), batch.arguments[1], target, *batch.arguments[3:], **options | {"reduction": "none"})
    if options.get("reduction") == "none":
        return losses
    total, count = (each.unsqueeze(-1).flatten(1).sum(1) for each in (losses, _counted(target, options)))
    return _from_sum(total, count, options)


def _sharded(x: Tensor, weight: Tensor, target: Any, bias: Tensor | None = None, **options: Any) -> Tensor:
    tensors, is_scalar = (x, weight, target, bias), options.get("reduction") != "none"
    by_tokens = [
        Split((axis, None, axis, None), Partial() if is_scalar else Shard(axis)) for axis in range(x.dim() - 1)
    ]
    chosen = choose("linear_cross_entropy", tensors, by_tokens)
    if not is_scalar:
        return on_shards(linear_cross_entropy, tensors, chosen, **options)
    total = on_shards(linear_cross_entropy, tensors, chosen, **options | {"reduction": "sum"})
    if options.get("reduction") == "sum":
        return summed(total)
    count: Any = _counted(target, options).sum()
    return DTensor.from_local(_from_sum(total.full_tensor(), count.full_tensor(), options), total.device_mesh)


register(
    "linear_cross_entropy",
    operators._check_linear_cross_entropy.default,
    loss_only,
    differentiate=_differentiate,
    batched=_batched,
    sharded=_sharded,
)
