"""Lower an operator to one direct call in Inductor's Python wrapper, with outputs that Inductor allocates."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from torch._inductor import ir, lowering
from torch._inductor.virtualized import V

from .sizes import expression_of

register = partial(lowering.register_lowering, type_promotion_kind=None)


def has_cpp_wrapper() -> bool:
    return V.graph.cpp_wrapper


def through_dispatcher(op: Any) -> Callable[..., Any]:
    return lowering.fallback_handler(op, add_to_fallback_set=False)


def new_outputs() -> list[Any]:
    """A buffer for each result of the node that is being lowered."""
    return [
        lowering.empty_strided(
            list(map(expression_of, fake.shape)),
            list(map(expression_of, fake.stride())),
            dtype=fake.dtype,
            device=fake.device,
        )
        for fake in V.graph.current_node.meta["val"]
    ]


def result_count() -> int:
    return len(V.graph.current_node.meta["val"])


def result_shape() -> list[Any]:
    return list(map(expression_of, V.graph.current_node.meta["val"].shape))


def current_meta() -> dict[str, Any]:
    return V.graph.current_node.meta


def reshaped_like(tensor: Any, other: Any) -> Any:
    return lowering.view(tensor, other.get_size())


def settled(operand: Any) -> Any:
    """In memory, with strides that will not change."""
    operand = ir.ExternKernel.realize_input(operand)
    ir.as_storage_and_layout(operand, freeze=True)
    return operand


class Concatenation:
    """A buffer that some parts are stored into as they are made. The others are copied."""

    def __init__(self, shape: Sequence[Any], like: Any) -> None:
        self.strides = ir.FlexibleLayout.contiguous_strides(shape)
        self.buffer = lowering.empty_strided(
            list(shape), self.strides, dtype=like.get_dtype(), device=like.get_device()
        )
        self.claimed: set[int] = set()

    def claim(self, position: int, shape: Sequence[Any], strides: Sequence[Any], offset: Any) -> Any:
        """The view that the caller is going to fill with one part."""
        self.claimed.add(position)
        return lowering.as_strided(self.buffer, shape, strides, offset)

    def complete(self, parts: Sequence[Any], dim: int) -> Any:
        offset = 0
        for position, part in enumerate(parts):
            if position not in self.claimed:
                lowering.copy_(self.claim(position, part.get_size(), self.strides, offset), part)
            offset += part.get_size()[dim] * self.strides[dim]
        return self.buffer


_concatenations: WeakKeyDictionary[Any, dict[str, Concatenation]] = WeakKeyDictionary()


def concatenation(name: str, shape: Sequence[Any], like: Any) -> Concatenation:
    """The one of that name in the graph that is being lowered."""
    known = _concatenations.setdefault(V.graph, {})
    if name not in known:
        known[name] = Concatenation(shape, like)
    return known[name]


class DirectCall(ir.ExternKernel):
    """`callee(*tensors)`, which fills `outputs`. The lines in `definitions` define it, once for the whole module."""

    def __init__(self, callee: str, definitions: Sequence[str], tensors: list[Any], outputs: list[Any]) -> None:
        layout = ir.NoneLayout(device=outputs[0].get_device())
        super().__init__(None, layout, self.unwrap_storage(tensors))
        self.callee, self.definitions = callee, definitions
        buffers = {output.get_name(): output for output in outputs}
        self.mutation_outputs = [ir.MutationOutput(layout, output, self) for output in buffers.values()]
        V.graph.register_operation(self)

    def get_outputs(self) -> list[ir.Buffer]:
        return list(self.mutation_outputs)

    def get_unbacked_symbol_defs(self) -> Any:
        return ir.OrderedSet()

    def codegen(self, wrapper: Any) -> None:
        root = wrapper.get_root_graph() if hasattr(wrapper, "get_root_graph") else wrapper
        for line in self.definitions:
            root.add_import_once(line)
        tensors: Any = self.inputs
        wrapper.writeline(f"{self.callee}({', '.join(tensor.codegen_reference() for tensor in tensors)})")
