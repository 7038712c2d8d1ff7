"""Lower an operator to one direct call in Inductor's Python wrapper, with outputs that Inductor allocates."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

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


def settled(operand: Any) -> Any:
    """In memory, with strides that will not change."""
    operand = ir.ExternKernel.realize_input(operand)
    ir.as_storage_and_layout(operand, freeze=True)
    return operand


class DirectCall(ir.ExternKernel):
    """`callee(*tensors)`, which fills `outputs`. The lines in `definitions` define it, once for the whole module."""

    def __init__(self, callee: str, definitions: Sequence[str], tensors: list[Any], outputs: list[Any]) -> None:
        layout = ir.NoneLayout(device=outputs[0].get_device())
        super().__init__(None, layout, self.unwrap_storage(tensors))
        self.callee, self.definitions = callee, definitions
        self.mutation_outputs = [ir.MutationOutput(layout, output, self) for output in outputs]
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
