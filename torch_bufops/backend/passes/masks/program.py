"""Dynamo's graph as one sequence of steps, with the ATen calls of each step and the writes to each storage."""

from __future__ import annotations

import operator
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.nn.attention import SDPBackend

from . import internals
from .calls import Arguments, Kernel, KernelChooser
from .internals import AtenCall, Untraceable, example, is_plain, storage_of, tensors_in

# What most often reads attention's tensors. Tracing these would be a large part of a warm start.
_NEVER_WRITE: tuple[Any, ...] = (operator.getitem, operator.add, operator.mul, torch.nn.functional.linear)
_NEVER_WRITE += ("view", "reshape", "expand", "transpose", "contiguous")


@dataclass(frozen=True)
class Trace:
    """What one node does, found by running it on stand-ins for its inputs."""

    inputs: dict[Node, torch.Tensor]
    calls: list[AtenCall]
    result: Any
    written: tuple[Node, ...]


@dataclass(frozen=True)
class History:
    """The nodes that write to a storage, in order, and any node that may do so at a time we cannot tell."""

    writers: tuple[Node, ...] = ()
    suspect: Node | None = None


def is_attention(node: Node) -> bool:
    aten = torch.ops.aten.scaled_dot_product_attention
    return node.op == "call_function" and node.target in (
        torch.nn.functional.scaled_dot_product_attention,
        aten,
        aten.default,
    )


def callable_of(node: Node) -> Any:
    if node.op == "call_method":
        return lambda receiver, *args, **kwargs: getattr(receiver, str(node.target))(*args, **kwargs)
    return node.target


class Program:
    """A graph with its activation checkpoints inlined. It describes the graph as it was before any edit."""

    def __init__(self, module: GraphModule) -> None:
        self.position: dict[Node, int] = {}
        # The innermost `sdpa_kernel` setting at each attention call, where the graph has one.
        self.backends: dict[Node, tuple[tuple[SDPBackend, ...], bool] | None] = {}
        self._chooser = KernelChooser()
        self._operands: dict[Node, Node] = {}
        self.checkpoints: dict[torch.fx.Graph, Node] = {}
        self._transparent: set[Node] = set()
        self._aliases: dict[int, list[Node]] = defaultdict(list)
        self._reshaped: set[int] = set()
        self._traces: dict[Node, Trace | str] = {}
        self._histories: dict[int, History] = {}
        self._inline(module)
        selection = None
        for node in self.position:
            selection = internals.selected_backends(node) or selection
            if is_attention(node):
                self.backends[node] = selection
            if internals.changes_metadata(node):
                self._reshaped.update(*map(_storages, [node, *node.all_input_nodes]))
            for storage in _storages(node):
                self._aliases[storage].append(node)

    def definition(self, node: Node) -> Node:
        """The node itself or, for an input of a checkpoint, what is passed for it."""
        while node in self._operands:
            node = self._operands[node]
        return node

    def has_stable_example(self, node: Node) -> bool:
        """Whether a node's example is a plain tensor with the shape that it had when the node ran."""
        return is_plain(example(node)) and not _storages(node) & self._reshaped

    def kernel_for(self, call: Node, examples: Arguments) -> Kernel:
        """What PyTorch would pick for an attention call, were these its arguments."""
        return self._chooser.choose(examples, example(call).dtype, self.backends[call])

    def trace(self, node: Node) -> Trace | str:
        """The node's trace, or why it has none."""
        if node not in self._traces:
            try:
                self._traces[node] = self._run(node)
            except Untraceable as error:
                self._traces[node] = str(error)
        return self._traces[node]

    def history(self, node: Node) -> History:
        """The writes to a tensor, through any alias."""
        if not self.has_stable_example(node):
            return History(suspect=node)
        storage = storage_of(example(node))
        if storage not in self._histories:
            self._histories[storage] = self._find_writes(storage)
        return self._histories[storage]

    def last_write(self, node: Node, reader: Node) -> Node | None:
        """The last write to a tensor after it is made and before `reader` runs."""
        span = range(self.position[node] + 1, self.position[reader])
        return next((w for w in reversed(self.history(node).writers) if self.position[w] in span), None)

    def may_change(self, node: Node, first: Node, last: Node) -> bool:
        """Whether a step after `first` and before `last` may write to a tensor."""
        if not self.has_stable_example(node):
            return True
        storage, span = storage_of(example(node)), range(self.position[first] + 1, self.position[last])
        for user in {user for alias in self._aliases[storage] for user in alias.users}:
            if self.position[user] in span and not self._only_passes_on(user, storage):
                trace = self.trace(user)
                if isinstance(trace, str) or any(storage in _storages(source) for source in trace.written):
                    return True
        return False

    def _inline(self, module: GraphModule) -> None:
        mentions = Counter(node.target for node in module.graph.nodes if node.op == "get_attr")
        for node in module.graph.nodes:
            if internals.is_checkpoint(node):
                reference = node.args[0]
                body = module.get_submodule(reference.target)
                # A body that serves several calls cannot be rewritten for one of them.
                if isinstance(body, GraphModule) and mentions[reference.target] == len(reference.users) == 1:
                    self._inline_checkpoint(node, body)
            self.position[node] = len(self.position)

    def _inline_checkpoint(self, call: Node, body: GraphModule) -> None:
        placeholders, operands = body.graph.find_nodes(op="placeholder"), call.args[1:]
        if len(placeholders) != len(operands):
            return
        pairs = {inner: outer for inner, outer in zip(placeholders, operands, strict=True) if isinstance(outer, Node)}
        # Writes in the body show up in the operands' histories only if the examples share storage.
        if all(_storages(inner) == _storages(outer) for inner, outer in pairs.items()):
            self._operands.update(pairs)
            self.checkpoints[body.graph] = call
            self._transparent.add(call)
            self._inline(body)

    def _run(self, node: Node) -> Trace:
        if node.op not in ("call_function", "call_method") or internals.is_higher_order(node):
            raise Untraceable("it is not a tensor operation")
        sources = [source for source in node.all_input_nodes if tensors_in(example(source))]
        examples = [*map(example, sources), *tensors_in(example(node))]
        if not examples or not all(map(is_plain, examples)) or not all(map(self.has_stable_example, sources)):
            raise Untraceable("it does not work on plain tensors")
        if any(example(source) is None for source in node.all_input_nodes):
            raise Untraceable("it has an argument of unknown value")
        with internals.faking(examples[0]), torch.no_grad():
            inputs = {source: _stand_in(example(source)) for source in sources}
            args, kwargs = map_arg((node.args, node.kwargs), lambda source: inputs.get(source, example(source)))
            try:
                result, calls = internals.trace_to_aten(callable_of(node), args, kwargs)
            except Untraceable:
                # Under autocast, a matmul's operands need not agree in type.
                last = examples[-1]
                if last.dtype not in (torch.float16, torch.bfloat16) or last.device.type not in ("cpu", "cuda"):
                    raise
                with torch.autocast(last.device.type, last.dtype, cache_enabled=False):
                    result, calls = internals.trace_to_aten(callable_of(node), args, kwargs)
        if any(call.changes_metadata for call in calls):
            raise Untraceable("it changes a tensor's shape in place")
        storages = {storage_of(tensor) for call in calls for tensor in call.written}
        return Trace(inputs, calls, result, tuple(s for s, tensor in inputs.items() if storage_of(tensor) in storages))

    def _find_writes(self, storage: int) -> History:
        users = {user for alias in self._aliases[storage] for user in alias.users}
        writers = []
        for user in sorted(users, key=self.position.__getitem__):
            if self._only_passes_on(user, storage):
                continue
            trace = self.trace(user)
            if isinstance(trace, str):
                return History(suspect=user)
            if any(storage in _storages(source) for source in trace.written):
                writers.append(user)
        return History(tuple(writers))

    def _only_passes_on(self, user: Node, storage: int) -> bool:
        """Whether `user` is known without tracing to write nothing, and to hide no alias from us."""
        if user.op == "output":
            return user.graph not in self.checkpoints or storage in _storages(self.checkpoints[user.graph])
        if internals.is_checkpoint(user):
            return user in self._transparent
        if user.target is operator.getitem and isinstance(example(user.all_input_nodes[0]), tuple | list):
            return True
        return is_attention(user) or (user.target in _NEVER_WRITE and not user.kwargs and is_plain(example(user)))


def _storages(node: Node) -> set[int]:
    return {storage_of(tensor) for tensor in tensors_in(example(node)) if is_plain(tensor)}


def _stand_in(tensor: torch.Tensor) -> torch.Tensor:
    """Equal strides make PyTorch take the branches that Dynamo already guards on."""
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=tensor.device)
