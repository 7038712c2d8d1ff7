"""Keep the attention that stays with PyTorch away from the faults of cuDNN and of Inductor's patterns."""

import contextlib

import torch

from ...epilogue.builder import Unsupported
from ...kernels.attention.problem import FEW_KEYS
from ...ops.attention_without_cudnn import attention_without_cudnn
from ...toolchain.modes import guard_on_sdpa_backends
from ...toolchain.sizes import fixed, hint_of
from ..dynamo import Editor, Rewrite, Step
from ..options import Options
from .attention.softmaxes import SOFTMAX, softmax_at
from .attention.written_out import products_around
from .masks import calls
from .masks.calls import SDPA, Kernel, gradient_may_be_a_slice

aten = torch.ops.aten
_SEARCH_DEPTH = 8


def guard_attention(editor: Editor, options: Options) -> None:
    if any(step.name == SDPA or _lies_between_products(step) for step in editor.steps):
        guard_on_sdpa_backends()
    for step in editor.find(SDPA, SOFTMAX):
        with contextlib.suppress(Unsupported):  # then it is as it would be under Inductor
            if step.name == SDPA:
                _guard_call(editor.join([step], step.result))
            elif _lies_between_products(step) and (hidden := _step_to_hide(step)):
                # Two negations change no bit and cost nothing once fused, but no pattern holds them.
                # After the softmax they would change what is saved for backward.
                rewrite = editor.join([hidden], hidden.result)
                scores = rewrite(aten.neg.default, rewrite(aten.neg.default, hidden.source))
                rewrite.commit(rewrite(hidden.op, **hidden.arguments | {"self": scores}))


def _lies_between_products(step: Step) -> bool:
    softmax = softmax_at(step)
    return bool(softmax and products_around(softmax))


def _step_to_hide(softmax: Step) -> Step | None:
    """The step ahead of which Inductor's attention patterns must be cut, if they would go wrong.

    They overlook the softmax's axis. Their kernels give NaN for an unusual scale, and with few keys, gradients with
    several times eager's error. Such a scale stays next to its softmax, where Inductor subtracts the maximum first.
    """
    if softmax.result.is_returned:  # no pattern fits then, and autograd must notice a write to the very tensor it saves
        return None
    if softmax["dim"] not in (-1, softmax.result.rank - 1):
        return softmax
    if softmax.result.requires_grad and hint_of(softmax.result.example.shape[-1]) <= FEW_KEYS:
        return softmax
    step, is_next = softmax, True
    for _ in range(_SEARCH_DEPTH):
        step = step.source.step if step.inputs else step
        number = fixed(step.arguments.get("other")) if step.name in ("mul", "div") else None
        if isinstance(number, int | float) and not (0 < number <= 1 if step.name == "mul" else number >= 1):
            return step if is_next and not (step.obstacle or step.written) else softmax
        is_next &= step.name == "_to_copy"
    return None


def _guard_call(rewrite: Rewrite) -> None:
    call, mask, once = rewrite.anchor, rewrite.anchor["attn_mask"], rewrite.once
    if calls.kernel_for(rewrite, call) is not Kernel.CUDNN:
        return
    # cuDNN's backward faults on a gradient that starts off a 16-byte boundary.
    faults = gradient_may_be_a_slice(rewrite.original) and not call.context.modes.names_sdpa_kernels
    if mask and mask.dtype == torch.bool:
        # PyTorch gives cuDNN a finite number for false, so a row that sees no key would see them all.
        layout = {"dtype": call.result.dtype, "memory_format": torch.contiguous_format}
        mask = once(aten.where.ScalarOther, mask, once(aten.zeros_like.default, mask, **layout), -torch.inf)
    if faults or mask:  # for any mask, the editor then gives the result and the gradients the other kernels' layouts
        rewrite.commit(rewrite(attention_without_cudnn if faults else call.op, **call.arguments | {"attn_mask": mask}))
