"""Keep the attention that stays with PyTorch away from its faults."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..masks import edits
from ..masks.calls import Arguments, Kernel
from ..masks.consumers import gradient_may_be_a_slice, last_layout_free_view
from ..masks.internals import example, is_plain, target_name
from ..masks.program import Program, is_attention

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
    is_differentiated = is_plain(example(call)) and example(call).requires_grad
    return is_differentiated and _goes_to_cudnn(program, call) and gradient_may_be_a_slice(program, call)


def fills_empty_rows(program: Program, call: Node) -> bool:
    """PyTorch gives cuDNN a finite number for a boolean mask's false, so a row that sees no key sees them all."""
    mask = Arguments.of(call).examples().attn_mask
    return is_plain(mask) and mask.dtype == torch.bool and _goes_to_cudnn(program, call)


def is_returned_by_position(program: Program, call: Node) -> bool:
    """Such a call follows the kernel that gets its rows right, whose result lies as [batch, length, heads, size]."""
    is_returned = [user.op for user in call.users] == ["output"] and call.graph not in program.checkpoints
    return is_returned and is_attention(call) and fills_empty_rows(program, call) and program.backends[call] is None


def keep_rows_empty(program: Program, calls: Iterable[Node]) -> None:
    """Under -inf cuDNN gives zeros. Each mask is converted once, for all its layers."""
    biases: dict[Any, Node] = {}
    for call in calls:
        arguments, build = Arguments.of(call), edits.Builder(call, call)
        mask, dtype = arguments.attn_mask, example(call).dtype
        key = mask, program.last_write(mask, call), dtype
        if key not in biases or program.history(mask).suspect:
            zeros = build(torch.zeros_like, mask, dtype=dtype, memory_format=torch.contiguous_format)
            biases[key] = build("where", zeros, mask, -torch.inf)
        replace(arguments, attn_mask=biases[key]).assign_to(call)


def return_by_position(result: Node) -> None:
    output = result.graph.output_node()
    build = edits.Builder(output, result)
    output.replace_input_with(result, build("transpose", build("contiguous", build("transpose", result, 1, 2)), 1, 2))


def _goes_to_cudnn(program: Program, call: Node) -> bool:
    if call not in program.position or not program.has_stable_example(call):
        return False
    return program.kernel_for(call, Arguments.of(call).examples()) is Kernel.CUDNN


def avoid_cudnn(program: Program, call: Node) -> None:
    last_view = last_layout_free_view(program, call)
    call.target = attention_without_cudnn
    edits.restore_result(call, last_view, empty_rows=None, copy=True)


def attention_without_cudnn(*args: Any, **kwargs: Any) -> torch.Tensor:
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]):
        return torch.nn.functional.scaled_dot_product_attention(*args, **kwargs)
