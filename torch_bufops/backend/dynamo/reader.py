"""Read Dynamo's graph as steps, by running each node on its examples and watching the dispatcher."""

import contextlib
from collections import Counter
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from ...toolchain import dynamo, tracing
from ...toolchain.dynamo import example
from ...toolchain.modes import Modes
from ...toolchain.origin import stream_of
from ...toolchain.tracing import AtenCall, Untraceable, is_dense_fake, storage_of, tensors_in
from .steps import INPUT, OUTPUT, Context, Memory, Step, Value, comparable, hints, mapped

# Composite operators that stay one step, since their parts depend on strides or on the choice of a kernel.
WHOLE = {"matmul", "linear", "einsum", "reshape", "scaled_dot_product_attention", "cross_entropy_loss", "nll_loss_nd"}


def read(module: GraphModule, fake_mode: Any) -> list[Step]:
    """Every step, in order, with those of checkpoints and other subgraphs."""
    unstable: set[int] = set()
    with tracing.faking(fake_mode):
        while True:
            known, reader = len(unstable), _Reader([], unstable)
            reader.read_graph(module)
            if len(unstable) == known:
                return reader.steps


def run_node(node: Node, value_of: Any = example) -> Any:
    args, kwargs = map_arg((node.args, node.kwargs), value_of)
    if node.op == "call_method":
        return getattr(args[0], str(node.target))(*args[1:], **kwargs)
    return node.target(*args, **kwargs)  # type: ignore[operator]


class _Reader:
    """`unstable` holds the storages of tensors whose metadata change in place. Their examples show only the last."""

    def __init__(self, steps: list[Step], unstable: set[int], obstacle: str = "") -> None:
        self.steps, self._unstable, self._obstacle = steps, unstable, obstacle
        self._values: dict[int, Value] = {}  # by the identity of a tensor
        self._memories: dict[int, Memory] = {}
        self._alive: list[Any] = []  # so that no identity is used twice
        self._switches: dict[Node, Any] = {}  # what the nodes that switch modes returned
        self._modes = Modes.current()
        self._node: Node
        self._context: Context

    def read_graph(self, module: GraphModule, recomputed: bool = False) -> None:
        with self._modes.applied():
            for node in module.graph.nodes:
                self._node, self._context = node, Context(self._modes, stream_of(node), module.graph, recomputed)
                if node.op in ("placeholder", "get_attr"):
                    self._read_input(node)
                elif node.op == "output":
                    self._read_output(node, recomputed)
                elif dynamo.is_higher_order(node):
                    self._read_subgraphs(node, module)
                else:
                    self._read_call(node)
        self._modes = Modes.current()

    def _read_input(self, node: Node) -> None:
        for tensor in tensors_in(example(node)):
            if id(tensor) not in self._values:
                self._new_value(tensor, self._new_step(INPUT, None, {}, f"the input `{node.name}`"))
        self._operands([node])

    def _read_output(self, node: Node, recomputed: bool) -> None:
        values = self._operands(node.all_input_nodes)
        if not recomputed:  # a checkpoint's results go on to the graph around it
            self._new_step(OUTPUT, None, {"values": values}, "the graph's output")
            for value in values:
                value.memory.is_returned = True

    def _read_subgraphs(self, node: Node, module: GraphModule) -> None:
        mentions = Counter(each.target for each in module.graph.find_nodes(op="get_attr") for _ in each.users)
        names = [str(each.target) for each in node.all_input_nodes if each.op == "get_attr"]
        bodies = [body for name in names if isinstance(body := getattr(module, name, None), GraphModule)]
        operands, context = self._operands(node.all_input_nodes), self._context
        if dynamo.is_checkpoint(node) and mentions[names[0]] == 1 and self._read_checkpoint(node, bodies[0]):
            return
        # The branches of control flow must agree in every stride, even of an axis of size 1.
        obstacle = self._obstacle if dynamo.is_plain_call(node) else f"a subgraph of `{node.name}`"
        for body in bodies:
            if not any(step.context.graph is body.graph for step in self.steps):
                _Reader(self.steps, self._unstable, obstacle).read_graph(body)
        self._node, self._context = node, context
        self._unknown(f"`{node.name}`, which runs a subgraph", operands, writes=True)

    def _read_checkpoint(self, node: Node, body: GraphModule) -> bool:
        """Its body's steps follow on from those around it, if Dynamo's examples show which tensors it shares."""
        inner = [tensors_in(example(each)) for each in body.graph.find_nodes(op="placeholder")]
        outer = [tensors_in(map_arg(each, example)) for each in node.args[1:]]
        returned, results = tensors_in(map_arg(body.graph.output_node().args, example)), tensors_in(example(node))
        if mapped(id, inner) != mapped(id, outer) or len(returned) != len(results):
            return False
        context = self._context
        self.read_graph(body, recomputed=True)
        self._node, self._context = node, context
        for tensor, result in zip(returned, results, strict=True):
            self._bind(result, self._value(tensor))
        return True

    def _read_call(self, node: Node) -> None:
        operands = self._operands(node.all_input_nodes)
        if not operands and not tensors_in(example(node)):
            return self._switch_modes(node) if example(node) is None else None
        tensors = [*(each.example for each in operands), *tensors_in(example(node))]
        obstacle = self._obstacle
        if not all(map(is_dense_fake, tensors)):
            obstacle = f"`{node.name}`, whose operands or result are no plain tensors"
        elif not self._unstable.isdisjoint(map(storage_of, tensors)):
            obstacle = f"`{node.name}`, whose operands or result change shape in place"
        try:
            result, calls = tracing.record(lambda: run_node(node, self._argument), WHOLE)
        except Untraceable as error:
            return self._unknown(f"`{node.name}`, which cannot be traced: {error}", operands, writes=True)
        self._alive += [result, calls]
        for call in calls:
            if call.changes_metadata and storage_of(call.result) in self._memories:
                self._unstable.add(storage_of(call.result))
        if any(call.changes_metadata for call in calls):
            obstacle = f"`{node.name}`, which changes a shape in place"
        for call in calls:
            self._add_call(call, obstacle)
        traced, wanted = tensors_in(result), tensors_in(example(node))
        # A call such as `register_hook` matters to autograd, but shows the dispatcher nothing.
        is_silent = not calls and example(node) is None
        if is_silent or len(traced) != len(wanted) or not all(map(self._stands_for, traced, wanted)):
            return self._unknown(obstacle or f"`{node.name}`, which is no ATen operator", operands, writes=False)
        for tensor, own in zip(traced, wanted, strict=True):
            self._bind(own, self._value(tensor))
        self._operands([node])
        return None

    def _argument(self, node: Node) -> Any:
        return self._switches[node] if node in self._switches else node.meta["example_value"]

    def _switch_modes(self, node: Node) -> None:
        """Nodes such as those for `no_grad` and `autocast` are run, and their effect is read back."""
        with contextlib.suppress(Exception):  # AOTAutograd will raise it again, if it is the graph's fault
            self._switches[node] = run_node(node, self._argument)
        self._modes = Modes.current()
        torch.set_autocast_cache_enabled(False)

    def _stands_for(self, traced: torch.Tensor, own: torch.Tensor) -> bool:
        same_kind = (traced.dtype, traced.device) == (own.dtype, own.device) and not own.is_nested
        return id(traced) in self._values and same_kind and hints(traced) == hints(own)

    def _add_call(self, call: AtenCall, obstacle: str) -> None:
        name = tracing.name_of(call.op)
        arguments = {key: mapped(self._value, argument) for key, argument in call.arguments.items()}
        step = self._new_step(name if name.endswith("__") else name.removesuffix("_"), call.op, arguments, obstacle)
        if call.grad_enabled != self._modes.grad:  # as inside an autograd.Function
            step.obstacle = f"`{step.node.name}`, which has a derivative of its own"
        if "out" in arguments:
            step.obstacle = f"`{step.node.name}`, which writes to `out`"
        for memory in {self._value(tensor).memory for tensor in call.written}:
            memory.writes.append(step)
        for tensor in tensors_in(call.result):
            self._new_value(tensor, step)

    def _unknown(self, obstacle: str, operands: list[Value], writes: bool) -> None:
        step = self._new_step("", None, {"operands": operands}, obstacle)
        for memory in {each.memory for each in operands} if writes else ():
            memory.writes.append(step)
        for tensor in tensors_in(example(self._node)):
            self._new_value(tensor, step).requires_grad = tensor.requires_grad
        self._operands([self._node])

    def _operands(self, nodes: list[Node]) -> list[Value]:
        """What the nodes hold at this point."""
        values: list[Value] = []
        for node in nodes:
            values += map(self._value, tensors_in(example(node)))
            if isinstance(example(node), torch.Tensor):
                values[-1].nodes.setdefault(node.graph, node)
        return values

    def _value(self, tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor):
            return tensor
        value = self._values.get(id(tensor))
        if value is None:
            return self._new_value(tensor, self._new_step("literal", None, {}, "a tensor literal"))
        return self._after_write(tensor, value) if value.later_writes else value

    def _after_write(self, tensor: torch.Tensor, old: Value) -> Value:
        """A write to one view is followed into another only if both hold all the same elements in the same order."""
        write = old.later_writes[-1]
        new = [each for each in write.results if each.memory is old.memory]
        if len(new) == 1 and not write.obstacle and _extent(new[0].example) == _extent(tensor) is not None:
            arguments = {"self": new[0], "size": list(tensor.shape)}
            step = self._new_step("view", torch.ops.aten.view.default, arguments, "")
        else:
            obstacle = f"a tensor that `{write.node.name}` may change in place, through a view"
            step = self._new_step("", None, {"operands": [old, *new]}, obstacle)
        value = self._new_value(tensor, step)
        value.requires_grad = tensor.requires_grad
        return value

    def _bind(self, own: torch.Tensor, value: Value) -> None:
        """Dynamo's example takes the place of a traced tensor: later nodes run on it, and it knows about autograd."""
        self._values[id(own)] = value
        memory = self._memories.setdefault(storage_of(own), value.memory)
        if value.step.node is self._node:
            value.example, value.requires_grad = own, own.requires_grad
            value.memory, value.version = memory, len(memory.writes)

    def _new_step(self, name: str, op: Any, arguments: dict[str, Any], obstacle: str) -> Step:
        self.steps.append(step := Step(name, op, arguments, self._node, self._context, len(self.steps), obstacle))
        for value in step.inputs:
            value.users.append(step)
        return step

    def _new_value(self, tensor: torch.Tensor, step: Step) -> Value:
        flows = step.context.modes.grad and step.name != "detach" and any(each.requires_grad for each in step.inputs)
        requires_grad = tensor.requires_grad or (flows and tensor.is_floating_point())
        value = self._values[id(tensor)] = Value(tensor, step, self._memories.get(storage_of(tensor)), requires_grad)
        self._memories[storage_of(tensor)] = value.memory
        self._alive.append(tensor)
        return value


def _extent(tensor: torch.Tensor) -> tuple[Any, ...] | None:
    """Where a contiguous tensor lies in its storage, and its type. None for any other."""
    is_dense = is_dense_fake(tensor) and tracing.is_contiguous(tensor)
    return (*comparable([tensor.storage_offset(), tensor.numel()]), tensor.dtype) if is_dense else None
