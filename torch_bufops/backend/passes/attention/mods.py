"""FlexAttention's subgraphs, which compute one score, as programs over a tile."""

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from ....epilogue.aten import Term, operator_name
from ....epilogue.builder import Builder, Unsupported, Value, working_dtype
from ....epilogue.calls import COPIES, translate_call
from ....epilogue.spec import Spec
from ....toolchain.sizes import expression_of, hint_of
from ....toolchain.tracing import by_name

Tensor = torch.Tensor
_ARITHMETIC = {operator.add: "add", operator.sub: "sub", operator.mul: "mul", operator.neg: "neg"}
_ARITHMETIC |= {operator.floordiv: "floor_divide", operator.mod: "remainder"}


@dataclass(frozen=True)
class Reading:
    """How a program reads a captured tensor or number."""

    source: int  # which of the captured values
    # For each dimension: the axis of the scores that indexes it, or as a string a constant. None for a table.
    axes: tuple[int | str, ...] | None = ()
    size_of: int | None = None  # it reads only the size of this dimension

    def tensor(self, captured: Sequence[Any], shape: Sequence[Any], device: torch.device) -> Tensor:
        """The kernel's input, for scores of `shape`. Those of tensors are views."""
        value = captured[self.source] if self.size_of is None else captured[self.source].shape[self.size_of]
        if not isinstance(value, Tensor):
            return torch.full((1, 1, 1, 1), value, dtype=torch.int64, device=device)
        if self.axes is None:
            return value.reshape(1, 1, 1, -1).to(device)
        value = value[tuple(int(axis) if isinstance(axis, str) else slice(shape[axis]) for axis in self.axes)]
        axes = [axis for axis in self.axes if isinstance(axis, int)]
        ordered = value.permute([axes.index(axis) for axis in sorted(axes)])
        return ordered[tuple(slice(None) if axis in axes else None for axis in range(4))].to(device)


@dataclass(frozen=True)
class _Captured:
    """A captured tensor, of which some dimensions may have been indexed."""

    source: int
    indices: tuple[Term | int | None, ...]

    def indexed(self, indices: Sequence[Term | int | None]) -> "_Captured":
        rest = iter(indices)
        return replace(self, indices=tuple(next(rest, None) if each is None else each for each in self.indices))


class Translator:
    """Builds the programs of one call, which share their inputs. `captured` and `shape` are examples."""

    def __init__(self, captured: Sequence[Any], shape: Sequence[Any]) -> None:
        self.build, self.readings = Builder(), dict[Reading, Value]()
        self._captured, self._shape = captured, shape
        build, heads = self.build, shape[1]
        flat_head = build.index("batch")
        self._positions = [build("quotient", flat_head, heads), build("rest", flat_head, heads)]
        self._positions += [build.index("row"), build.index("column")]
        self._of_score: set[Node] = set()

    def run(self, module: GraphModule, score: Sequence[Value], gradient: Sequence[Value], first: int) -> Value:
        """The subgraph's first result. It takes any score, the positions, any gradient, and captured values."""
        placeholders = module.graph.find_nodes(op="placeholder")
        given = [*score, *self._positions, *gradient]
        known: dict[Node, Any] = dict(zip(placeholders, given, strict=False))
        self._of_score = {node for node, value in known.items() if value not in self._positions}
        for source, node in enumerate(placeholders[len(given) :], first):
            known[node] = _Captured(source, (None,) * len(getattr(self._captured[source], "shape", ())))
        result, *others = _leaves(module.graph.output_node().args)
        if not isinstance(result, Node) or any(others):
            raise Unsupported("the kernel finds no gradient for a bias" if gradient else "its function gives no tensor")
        for node in module.graph.nodes:
            if node.op == "call_function" and node.users:
                known[node] = self._call(node, lambda each: self._term(each, known), known)
        if score and result not in self._of_score:
            raise Unsupported("its score_mod ignores the score")
        return self._term(result, known).value

    def finish(self, value: Value, dtype: torch.dtype, accumulators: int = 1) -> Spec:
        """Call it once all subgraphs have run."""
        return self.build.finish("attention", dtype, [(torch.float32, "bmn", [value])], accumulators)

    def _call(self, node: Node, term: Callable[[Any], Any], known: dict[Node, Any]) -> Any:
        name = operator_name(node.target) or _ARITHMETIC.get(node.target, "")  # type: ignore[arg-type]
        source, *rest = node.args or (None,)
        if not self._of_score.isdisjoint(node.all_input_nodes):
            self._of_score.add(node)
        if isinstance(source, Node) and isinstance(held := known.get(source), _Captured):
            arguments: Any = rest
            if name in (*COPIES, "detach"):
                return held
            if name == "index":
                return held.indexed([self._index(term(each)) for each in arguments[0]])
            if name == "select":
                return held.indexed([None] * (arguments[0] % held.indices.count(None)) + [term(arguments[1])])
            if name == "sym_size":
                return self._size(held.source, [at for at, each in enumerate(held.indices) if each is None][rest[0]])  # type: ignore[index]
        if not name or _example(node).dim():
            raise Unsupported(f"`{node.name}` in its score_mod or mask_mod is not an elementwise operation")
        if node.target in _ARITHMETIC:
            named = dict(zip(("self", "other"), node.args, strict=False))
        else:
            named = by_name(node.target, node.args, node.kwargs)
        return translate_call(self.build, name, {key: term(each) for key, each in named.items()}, self._dtype(node))

    def _dtype(self, node: Node) -> torch.dtype:
        """The trace gives the score the queries' type, but every implementation passes float32."""
        dtype = _example(node).dtype
        return working_dtype(dtype) if node in self._of_score else dtype

    def _term(self, argument: Any, known: dict[Node, Any]) -> Any:
        if not isinstance(argument, Node):
            return argument
        if argument not in known:
            raise Unsupported("its score_mod or mask_mod makes a tensor of its own")
        value = self._element(known[argument]) if isinstance(known[argument], _Captured) else known[argument]
        return Term(value, torch.empty((), dtype=self._dtype(argument), device="meta"))

    def _index(self, index: Term | None) -> Term | None:
        if index and index.value.dtype in (torch.bool, torch.uint8):
            raise Unsupported("its score_mod or mask_mod indexes by a mask")
        return index

    def _element(self, held: _Captured) -> Value:
        example = self._captured[held.source]
        if not isinstance(example, Tensor):
            if not isinstance(example, int | torch.SymInt):
                raise Unsupported("a number in it changes from call to call")
            return self._number(example, Reading(held.source))
        if None in held.indices or not 0 < hint_of(example.numel()) < 2**31:
            raise Unsupported("its score_mod or mask_mod reads a captured tensor that is empty, huge or not indexed")
        axes = [self._axis(index, size) for index, size in zip(held.indices, example.shape, strict=True)]
        spread = [axis for axis in axes if not isinstance(axis, str)]
        if None not in spread and len(set(spread)) == len(spread):
            return self._read(Reading(held.source, tuple(axes)), example.dtype)
        build = self.build
        offset = build.constant(0, torch.int32)
        for dimension, index in enumerate(held.indices):
            size = build.cast(self._size(held.source, dimension), torch.int32)
            value = index.value if isinstance(index, Term) else build.constant(index or 0, torch.int32)
            if (value := build.cast(value, torch.int32)) not in self._positions:
                value = build("where", build("lt", value, 0), build("add", value, size), value)
            offset = build("add", build("mul", offset, size), value) if dimension else value
        self._read(table := Reading(held.source, None), example.dtype)
        return build.look_up(list(self.readings).index(table), offset)

    def _axis(self, index: Any, size: Any) -> Any:
        """What a view needs to stand for this index; None if none can."""
        if isinstance(index, int):
            return str(index)

        for axis, position in enumerate(self._positions):
            if index.value in (position, self.build.cast(position, torch.int64)):
                return axis if statically_known_true(size >= self._shape[axis]) else None
        return None

    def _size(self, source: int, dimension: int) -> Value:
        return self._number(self._captured[source].shape[dimension], Reading(source, size_of=dimension))

    def _number(self, number: Any, reading: Reading) -> Value:
        if expression_of(number).is_Integer:
            return self.build.constant(hint_of(number), torch.int64)
        return self._read(reading, torch.int64)

    def _read(self, reading: Reading, dtype: torch.dtype) -> Value:
        if reading not in self.readings:
            self.readings[reading] = self.build.input(dtype, "bmn")
        return self.readings[reading]


def hidden_unless(build: Builder, visible: Value) -> Value:
    """The result of a mask program."""
    return build("where", build.cast(visible, torch.bool), build.accumulator(), -math.inf)


def _example(node: Node) -> Tensor:
    value = node.meta.get("val")
    if isinstance(value, int | torch.SymInt):
        return torch.empty((), dtype=torch.int64, device="meta")
    if not isinstance(value, Tensor):
        raise Unsupported(f"`{node.name}` in its score_mod or mask_mod gives no tensor")
    return value


def _leaves(tree: Any) -> list[Any]:
    return [leaf for each in tree for leaf in _leaves(each)] if isinstance(tree, list | tuple) else [tree]
