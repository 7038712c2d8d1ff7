"""What elementwise steps of Dynamo's graph compute, as a tree; and that tree as an epilogue program."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from ....epilogue.aten import Term, is_known, translate
from ....epilogue.builder import Builder, Unsupported, Value
from ..masks.internals import AtenCall, example, fixed, linear_size, literal_value
from ..masks.logic import ONE, ZERO, Linear
from ..masks.program import Program, Trace

MAX_INLINED_DEPTH = 12
_COPIES = ("clone", "alias", "lift_fresh", "lift_fresh_copy")
_RESHAPES = ("view", "_unsafe_view", "reshape", "_reshape_alias", "unsqueeze", "squeeze", "expand", "slice")
_KEYWORDS = ("rounding_mode", "value", "dtype", "layout", "device", "pin_memory")
_SCORE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


@dataclass(frozen=True, eq=False)
class Side:
    """A tensor that does not come from the scores, as `reader` finds it."""

    node: Node
    reader: Node
    folded: bool = False  # it meets the scores where they have one batch axis

    @property
    def example(self) -> torch.Tensor:
        return example(self.node)


@dataclass(frozen=True, eq=False)
class Step:
    """An ATen operator on steps, sides and numbers; or "products", "softmax" or "constant"."""

    name: str
    operands: tuple[Any, ...]
    example: torch.Tensor
    keywords: tuple[tuple[str, Any], ...] = ()


def has_scores(tree: Any) -> bool:
    return any(isinstance(each, Step) and each.name == "products" for each in walk(tree))


def walk(tree: Any, seen: set[Any] | None = None) -> Iterator[Step | Side]:
    seen = set() if seen is None else seen
    if isinstance(tree, Step | Side) and tree not in seen:
        seen.add(tree)
        yield tree
        for operand in tree.operands if isinstance(tree, Step) else ():
            yield from walk(operand, seen)


def shape_of(tensor: torch.Tensor) -> tuple[Linear, ...]:
    return tuple(map(linear_size, tensor.shape))


def follow(trace: Trace, read: Callable[[Node], Any]) -> dict[int, Any]:
    """The tree in each tensor of a trace once it has run, by the tensor's identity."""
    contents = {id(stand_in): read(source) for source, stand_in in trace.inputs.items()}

    def operand(argument: Any) -> Any:
        if not isinstance(argument, torch.Tensor):
            if argument is not None and fixed(argument) is None:
                raise Unsupported("a number in it depends on a tensor's data")
            return fixed(argument)
        if id(argument) not in contents and literal_value(argument) is not None:
            return Step("constant", (literal_value(argument),), argument)
        return contents[id(argument)]

    for call in trace.calls:
        if call.written and not any(call.written[0] is each for each in trace.inputs.values()):
            raise Unsupported(f"`{call.name}` writes through a view")
        contents[id(call.result)] = _step(call, operand)
    return contents


def _step(call: AtenCall, operand: Callable[[Any], Any]) -> Any:
    name, result = call.name.removesuffix("_"), call.result
    source = next(iter(call.arguments.values()), None)
    if name in _COPIES:
        return operand(source)
    if name in _RESHAPES:
        return _reshaped(name, operand(source), source, result)  # type: ignore[arg-type]
    if name == "_to_copy":
        if not has_scores(operand(source)):
            return Step("convert_element_type", (operand(source), result.dtype), result)
        if result.dtype not in _SCORE_DTYPES or result.device != source.device:  # type: ignore[union-attr]
            raise Unsupported(f"the scores become {result.dtype} on {result.device}")
        return operand(source)
    if name == "_softmax":
        if call.arguments["dim"] % result.dim() != result.dim() - 1:
            raise Unsupported("the softmax is not over the keys")
        return Step("softmax", (operand(source),), result)
    if name not in ("masked_fill", "rsub") and not is_known(_operator(name)):
        dropout = "dropout" in name or name in ("empty_like", "bernoulli")
        raise Unsupported("the kernel has no dropout" if dropout else f"`{name}` is not an elementwise operation")
    if name == "full":
        return Step("constant", (operand(call.arguments["fill_value"]),), result)
    if name == "scalar_tensor":
        return Step("constant", (operand(source),), result)
    arguments = {key: operand(value) for key, value in call.arguments.items()}
    if any(has_scores(tree) and shape_of(call.arguments[key]) != shape_of(result) for key, tree in arguments.items()):
        raise Unsupported(f"`{name}` broadcasts the scores")
    if name == "masked_fill":
        return Step("where", (arguments["mask"], arguments["value"], arguments["self"]), result)
    if name == "rsub":
        return Step("sub", (arguments["other"], arguments["self"], arguments["alpha"]), result)
    keywords = tuple((key, arguments.pop(key)) for key in _KEYWORDS if key in arguments)
    return Step(name, tuple(arguments.values()), result, keywords)


def _reshaped(name: str, tree: Any, source: torch.Tensor, result: torch.Tensor) -> Any:
    """The scores may regroup their batch axes. Anything else must broadcast as it did."""
    before, after = shape_of(source), shape_of(result)
    if has_scores(tree):
        same = before == after or (before[-2:] == after[-2:] and name not in ("expand", "slice"))
    else:
        same = name == "expand" or (ONE,) * len(after) + before == (ONE,) * len(before) + after
    if not same:
        raise Unsupported(f"`{name}` rearranges the scores")
    return tree


def _operator(name: str) -> Any:
    packet = getattr(torch.ops.prims if name == "convert_element_type" else torch.ops.aten, name, None)
    return packet and getattr(packet, packet.overloads()[0])


def is_full_size(tensor: torch.Tensor) -> bool:
    """Whether it varies with both the query and the key."""
    return tensor.dim() >= 2 and all(
        linear_size(tensor.shape[axis]) != ONE and linear_size(tensor.stride(axis)) != ZERO for axis in (-2, -1)
    )


def from_vectors(program: Program, side: Side, depth: int = 0) -> Any:
    """A tree for `side` with no full-size tensor in it, such as ALiBi's from its slopes and positions; or None."""
    if not is_full_size(side.example):
        return side
    node = side.node
    trace, history = program.trace(node), program.history(node)
    if isinstance(trace, str) or trace.written or history.writers or history.suspect or depth > MAX_INLINED_DEPTH:
        return None
    inputs = {source: from_vectors(program, Side(source, node, side.folded), depth + 1) for source in trace.inputs}
    if None in inputs.values():
        return None
    try:
        tree = follow(trace, inputs.__getitem__)[id(trace.result)]
        to_value(build := Builder(), tree, lambda each: build.input(each.example.dtype, ""))
    except Unsupported:
        return None  # the side stays a tensor of its own
    return tree


def to_value(build: Builder, tree: Any, value_of: Callable[[Side], Value]) -> Value:
    values: dict[Any, Value] = {}

    def argument(operand: Any) -> Any:
        if not isinstance(operand, Step | Side):
            return operand
        if operand not in values:
            values[operand] = value_of(operand) if isinstance(operand, Side) else of_step(operand)
        return Term(values[operand], operand.example)

    def of_step(step: Step) -> Value:
        if step.name == "products":
            return build.accumulator()
        if step.name == "softmax":
            raise Unsupported("the scores pass through two softmaxes")
        target = _operator("scalar_tensor" if step.name == "constant" else step.name)
        operands, keywords = tuple(map(argument, step.operands)), {key: argument(each) for key, each in step.keywords}
        return translate(build, target, operands, keywords, step.example.dtype, explicit=False)

    return argument(tree).value
