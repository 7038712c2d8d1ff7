"""Replay a decoding step as a plain CUDA graph, where the user has asked for CUDA graphs.

Inductor's trees of graphs track which outputs are still alive, and that costs the host more than the launch does. A
decoding step returns little, so its outputs can be copied instead. The trees also search all that they have recorded in
each step, and `generate` brings a new cache, and so a new recording, in each call.
"""

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import torch
from torch.fx import GraphModule

from ..runtime.views import View
from ..toolchain import dynamo, inductor
from .dynamo import Editor, Step
from .dynamo.steps import INPUT, OUTPUT
from .options import Options

Tensor = torch.Tensor
Compiled = Callable[..., Sequence[Tensor]]

MAX_COPIED_BYTES = 2**25  # of inputs and outputs: the logits of 64 tokens
KEPT_RECORDINGS = 16


@dataclass(frozen=True)
class InputKinds:
    """How a recording treats a graph's inputs, by their positions."""

    fixed: tuple[int, ...]  # a recording holds their addresses
    written: tuple[int, ...]  # some of those
    copied: tuple[int, ...]  # into its own buffers, before each replay


def input_kinds(module: GraphModule, editor: Editor, inputs: Sequence[Any], options: Options) -> InputKinds | None:
    """None unless the graph writes to inputs, as a decoding step does, and can be recorded whole."""
    are_plain = all(type(each) in (Tensor, torch.nn.Parameter) for each in inputs)
    if not are_plain or "replay_decoding_steps" in options.skip:
        return None
    given = {step.node: step.result for step in editor.steps if step.name == INPUT}
    values, results = [given.get(node) for node in module.graph.find_nodes(op="placeholder")], editor.steps[-1].operands
    memories = [each.memory for each in (*values, *results) if each]
    written = tuple(index for index, each in enumerate(values) if each and each.memory.writes)
    returned = module.graph.output_node().args[0]
    if not written or len(set(memories)) != len(inputs) + len(returned):  # type: ignore[arg-type]
        return None  # a copy would not share its memory
    device = inputs[0].device
    if not (options.runs_kernels_on(device) and all(_can_be_recorded(step, device) for step in editor.steps)):
        return None
    if not all(each.example.is_contiguous() for each in results):
        return None
    fixed = tuple(index for index, each in enumerate(inputs) if index in written or dynamo.has_static_address(each))
    copied = tuple(index for index in range(len(inputs)) if index not in fixed)
    tensors = [*(inputs[index] for index in copied), *(each.example for each in results)]
    if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
        return None  # autograd would follow the copies
    is_small = sum(View(0, each.dtype, each.shape, each.stride()).span_bytes for each in tensors) <= MAX_COPIED_BYTES
    return InputKinds(fixed, written, copied) if is_small else None


def _can_be_recorded(step: Step, device: torch.device) -> bool:
    """Another library's operator may do anything, such as wait for the device."""
    is_static = all(isinstance(size, int) for each in step.results for size in each.example.shape)
    if step.context.stream or not is_static or any(each.example.device != device for each in step.results):
        return False
    if step.op is None:
        return step.name in (INPUT, OUTPUT)
    if step.context.modes.grad and any(each.requires_grad for each in step.results):
        return False
    if "indices" in step.arguments and step.name in ("index", "index_put"):
        return not any(each and each.dtype in (torch.bool, torch.uint8) for each in step["indices"])
    return step.op.namespace in ("aten", "prims", "bufops") and not inductor.breaks_cuda_graphs(step.op)


@dataclass
class _Recording:
    """Of the step at one set of fixed addresses. It is made in the second call."""

    is_warm: bool = False
    replay: Callable[[], None] | None = None
    buffers: Sequence[tuple[View, Tensor]] = ()  # for each copied input, its geometry and the memory that it spans
    results: Sequence[Tensor] = ()


class Replayer:
    """Each set of fixed addresses runs once as it is, which also tunes and loads the kernels, and is then recorded."""

    def __init__(self, compiled: Compiled, kinds: InputKinds) -> None:
        self._compiled, self._kinds = compiled, kinds
        self._recording_for: Callable[..., _Recording] = lru_cache(KEPT_RECORDINGS)(lambda *key: _Recording())

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        kinds, stream = self._kinds, _stream_for(inputs[0].device)
        if stream is None:
            return self._compiled(*inputs)
        # Steps that may run at the same time must not share a recording's memory.
        addresses = [inputs[each].data_ptr() for each in kinds.fixed]
        recording = self._recording_for(threading.get_ident(), stream, *addresses)
        if not recording.is_warm:
            recording.is_warm = True
            return self._compiled(*inputs)
        replay = recording.replay or self._record(recording, inputs)
        for index, (view, buffer) in zip(kinds.copied, recording.buffers, strict=True):
            buffer.copy_(view.flat(inputs[index]))
        replay()
        torch.autograd.graph.increment_version([inputs[each] for each in kinds.written])
        return [each.clone() for each in recording.results]

    def _record(self, recording: _Recording, inputs: Sequence[Tensor]) -> Callable[[], None]:
        """It keeps none of the fixed inputs alive, so a cache is freed when its owner drops it."""
        copies = {index: _buffer_like(inputs[index]) for index in self._kinds.copied}
        arguments = [copies.get(index, each) for index, each in enumerate(inputs)]
        views = [View.of(0, each) for each in copies.values()]
        recording.buffers = [(view, view.flat(each)) for view, each in zip(views, copies.values(), strict=True)]
        recording.replay, recording.results = _captured(lambda: self._compiled(*arguments), inputs[0].device)
        return recording.replay


@torch.inference_mode(False)  # or later calls outside that mode could not write to it
def _buffer_like(tensor: Tensor) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, tensor.stride())


def _stream_for(device: torch.device) -> torch.cuda.Stream | None:
    """None in the simulator, and while the caller is recording a graph of its own."""
    can_record = device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
    return torch.cuda.current_stream(device) if can_record else None


@cache
def _capture_stream(device: torch.device, thread: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _captured(call: Callable[[], Any], device: torch.device) -> tuple[Callable[[], None], Any]:
    """`torch.cuda.graph` would also wait for the device and empty the allocator's cache."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream(device)
    with torch.cuda.stream(side := _capture_stream(device, threading.get_ident())):
        side.wait_stream(stream)  # beginning a capture writes the state of the random numbers, which replays read
        graph.capture_begin(capture_error_mode="thread_local")
        try:
            return graph.replay, call()
        finally:
            graph.capture_end()
            stream.wait_stream(side)
