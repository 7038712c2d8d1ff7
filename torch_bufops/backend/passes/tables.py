"""Store small tables of costly functions, such as RoPE's cosines, which Inductor would compute anew for each head."""

from torch.fx import Graph, Node

from ...epilogue.aten import operator_name
from ...epilogue.table import OPERATIONS
from ...toolchain.inductor import hint_of, stored_with_strides
from ..options import Options
from .epilogues.regions.branches import COSTLY
from .epilogues.regions.elementwise import is_elementwise
from .epilogues.regions.nodes import add_call, consumers, example, is_tensor

REUSE = 8  # times that each element must be read to repay a launch
LARGE = 2**22  # elements, over all that read it


def store_tables(graph: Graph, options: Options) -> None:
    for node in list(graph.nodes):
        operation = OPERATIONS.get(operator_name(node.target))
        if not operation or operation.instructions < COSTLY or not is_tensor(node):
            continue
        table = _end_of_chain(node)
        reads = sum(_elements(user) for user in consumers(table) if is_elementwise(user))
        is_fixed = all(isinstance(step, int) for step in example(table).stride())
        if (
            is_fixed
            and options.runs_kernels_on(example(table).device)
            and reads >= max(LARGE, REUSE * _elements(table))
        ):
            with graph.inserting_after(table):
                stored = add_call(table, stored_with_strides, table, list(example(table).stride()))
            for user in [user for user in table.users if user is not stored]:
                user.replace_input_with(table, stored)


def _end_of_chain(node: Node) -> Node:
    """The last of the elementwise steps that keep to the table's size."""
    users = list(node.users)
    goes_on = len(users) == 1 and is_elementwise(users[0]) and _elements(users[0]) == _elements(node)
    return _end_of_chain(users[0]) if goes_on else node


def _elements(node: Node) -> int:
    return hint_of(example(node).numel()) if is_tensor(node) else 0
