"""Keep the attention that stays with PyTorch away from two of its faults."""

from typing import Any

import torch
from torch.fx import Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..masks import edits
from ..masks.calls import Arguments, Kernel, KernelChooser
from ..masks.consumers import gradient_may_be_a_slice, last_layout_free_view
from ..masks.internals import example, is_plain, target_name
from ..masks.program import Program

_SEARCH_DEPTH = 6


def misleads_inductor(softmax: Node) -> bool:
    """Inductor's attention patterns overlook the softmax's axis, and its kernels give NaN for an unusual scale."""
    axis = softmax.args[1] if len(softmax.args) > 1 else softmax.kwargs.get("dim")
    if not is_plain(example(softmax)):
        return False
    if axis not in (-1, example(softmax).dim() - 1):
        return True
    node = softmax
    for _ in range(_SEARCH_DEPTH):
        if not node.all_input_nodes:
            break
        node = node.all_input_nodes[0]
        name = target_name(node).removeprefix("i").removesuffix("_")
        for number in (each for each in node.args if isinstance(each, int | float)):
            if (name == "mul" and not 0 < number <= 1) or (name in ("truediv", "div") and number < 1):
                return True
    return False


def hide_from_inductor(softmax: Node) -> None:
    """Two negations change no bit and cost nothing once fused, but no pattern holds them."""
    users, build = list(softmax.users), edits.Builder(softmax.next, softmax)
    hidden = build("neg", build("neg", softmax))
    for user in users:
        user.replace_input_with(softmax, hidden)


def faults_in_cudnn(program: Program, call: Node) -> bool:
    """cuDNN's backward faults on a gradient that starts off a 16-byte boundary."""
    result = example(call)
    if call not in program.position or not program.has_stable_example(call):
        return False
    if not (result.is_cuda and result.requires_grad and gradient_may_be_a_slice(program, call)):
        return False
    return KernelChooser().choose(Arguments.of(call).examples(), result.dtype, program.backends[call]) is Kernel.CUDNN


def avoid_cudnn(program: Program, call: Node) -> None:
    last_view = last_layout_free_view(program, call)
    call.target = attention_without_cudnn
    edits.restore_result(call, last_view, empty_rows=None, copy=True)


def attention_without_cudnn(*args: Any, **kwargs: Any) -> torch.Tensor:
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)
