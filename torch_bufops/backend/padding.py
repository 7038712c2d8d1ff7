"""See through the columns that Inductor pads onto a matmul for cuBLAS's sake.

Our kernel stores any width, so it needs neither the padded copy of the weight nor the copy that unpads the result.
"""

import contextlib
from collections.abc import Iterator, Set

import torch
from torch.fx import Graph, Node

from .inductor import expect_strides, hint_of, returned_tensors
from .regions.nodes import add_call, argument, aten, base_of, example, first_input, matmul_operands, shape_of


@contextlib.contextmanager
def unpadded(graph: Graph) -> Iterator[Set[Node]]:
    """Inside, such matmuls have their true width; afterwards, those still in use are padded again.

    Yields those whose result the user gets, and which would then need a copy.
    """
    restore = {}
    for cut in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        matmul = first_input(cut)
        if matmul.target in (aten.mm.default, aten.addmm.default) and len(matmul.users) == 1 and _drops_padding(cut):
            narrow = _narrowed(matmul, int(shape_of(cut)[1]))
            cut.replace_all_uses_with(narrow)
            restore[narrow] = cut
    returned = returned_tensors(graph)
    for index, node in returned.items():
        if node in restore:
            expect_strides(graph, index, example(node).stride())
    visible = {base_of(node) for node in returned.values()} & restore.keys()
    yield visible
    for narrow, cut in restore.items():
        if narrow in visible:  # torch 2.11 would return it with padded rows, which eager does not have
            with graph.inserting_after(cut):
                cut = add_call(cut, aten.clone.default, cut, memory_format=torch.contiguous_format)
        narrow.replace_all_uses_with(cut)


def _drops_padding(cut: Node) -> bool:
    kept, padded = shape_of(cut)[1], shape_of(first_input(cut))[1]
    from_start = (
        argument(cut, 1, "dim", 0) in (1, -1) and not argument(cut, 2, "start") and argument(cut, 4, "step", 1) == 1
    )
    was_padded = matmul_operands(first_input(cut))[1].target in (aten.cat.default, aten.constant_pad_nd.default)
    return was_padded and from_start and kept.is_Integer and padded.is_Integer and 0 < padded - kept < 8


def _narrowed(matmul: Node, columns: int) -> Node:
    a, b, addend = matmul_operands(matmul)
    with matmul.graph.inserting_before(matmul):
        addends = [_first_columns(addend, columns)] if addend else []
        return add_call(matmul, matmul.target, *addends, a, _first_columns(b, columns), **matmul.kwargs)


def _first_columns(tensor: Node, columns: int) -> Node:
    """What was padded, if TMA can address that as it is; else a view of the padded copy."""
    if shape_of(tensor)[-1:] in ((), (1,)):
        return tensor
    extended = tensor.target is aten.cat.default or (
        tensor.target is aten.constant_pad_nd.default and not any(argument(tensor, 1, "pad")[::2])
    )
    if extended and shape_of(original := first_input(tensor)) == (*shape_of(tensor)[:-1], columns):
        aligned = all(step % 8 == 0 or step == 1 for step in map(hint_of, example(original).stride()))
        if aligned and example(original).dtype == example(tensor).dtype:
            return original
    return add_call(tensor, aten.slice.Tensor, tensor, -1, 0, columns)
