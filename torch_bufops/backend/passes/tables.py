"""Store small tables of costly functions, such as RoPE's cosines, which Inductor would compute anew for each head."""

from torch.fx import Graph, Node

from ...epilogue.aten import operator_name
from ...epilogue.table import OPERATIONS
from ...toolchain.inductor import stored_with_strides
from ...toolchain.sizes import hint_of
from ..options import Options
from .epilogues.regions.branches import COSTLY
from .epilogues.regions.elementwise import is_elementwise
from .epilogues.regions.nodes import add_call, consumers, example, is_tensor

REUSE = 8  # times that each element must be read to repay a launch
LARGE = 2**22  # elements, over all that read it


def store_tables(graph: Graph, options: Options) -> None:
    costly: set[Node] = set()
    for table in list(graph.nodes):
        operation = OPERATIONS.get(operator_name(table.target))
        if not is_tensor(table) or not (table in costly or (operation and operation.instructions >= COSTLY)):
            continue
        users = list(table.users)
        if len(users) == 1 and is_elementwise(users[0]) and _elements(users[0]) == _elements(table):
            costly.add(users[0])  # the table is the last of the steps that keep to its size
            continue
        reads = sum(_elements(user) for user in consumers(table) if is_elementwise(user))
        is_fixed = all(isinstance(step, int) for step in example(table).stride())
        if (
            is_fixed
            and options.runs_kernels_on(example(table).device)
            and reads >= max(LARGE, REUSE * _elements(table))
        ):
            with graph.inserting_after(table):
                stored = add_call(table, stored_with_strides, table, list(example(table).stride()))
            for user in users:
                user.replace_input_with(table, stored)
        else:  # as where a quantized model multiplies by the reciprocals of its scales too
            alike = (each for each in consumers(table) if _elements(each) == _elements(table))
            costly.update(filter(is_elementwise, alike))


def _elements(node: Node) -> int:
    return hint_of(example(node).numel()) if is_tensor(node) else 0
