"""See through the columns that Inductor pads onto a matmul for cuBLAS's sake, and share the padded copies that stay.

Our kernel stores any width, so it needs neither the padded copy of the weight nor the copy that unpads the result.
"""

import contextlib
from collections.abc import Iterator, Set

import torch
from torch.fx import Graph, Node

from .inductor import expect_strides, hint_of, returned_tensors
from .regions.nodes import (
    MATMULS,
    add_call,
    argument,
    aten,
    base_of,
    example,
    first_input,
    matmul_operands,
    shape_of,
)


@contextlib.contextmanager
def unpadded(graph: Graph) -> Iterator[Set[Node]]:
    """Inside, such matmuls have their true width; afterwards, those still in use are padded again.

    Yields those whose result the user gets, and which would then need a copy.
    """
    restore = {}
    for cut in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        if matmul := _padded_matmul(cut):
            narrow = _narrowed(matmul, int(shape_of(cut)[1]))
            if (rows := first_input(cut)) is not matmul:
                with graph.inserting_before(rows):
                    narrow = add_call(rows, rows.target, narrow, *rows.args[1:])
            cut.replace_all_uses_with(narrow)
            restore[narrow] = cut
    returned = returned_tensors(graph)
    for index, node in returned.items():
        if node in restore:
            expect_strides(graph, index, example(node).stride())
    visible = {base_of(node) for node in returned.values()} & set(map(base_of, restore))
    yield visible
    for narrow, cut in restore.items():
        if base_of(narrow).target not in MATMULS:
            continue  # fused
        if base_of(narrow) in visible:  # torch 2.11 would return it with padded rows, which eager does not have
            with graph.inserting_after(cut):
                cut = add_call(cut, aten.clone.default, cut, memory_format=torch.contiguous_format)
        narrow.replace_all_uses_with(cut)


def share_padded_copies(graph: Graph) -> None:
    """Inductor pads a matrix anew for each matmul, transposing it if need be. The gradient of logits feeds two."""
    for pad in graph.find_nodes(op="call_function", target=aten.constant_pad_nd.default):
        matrix = first_input(pad)
        is_computed = matrix.op == "call_function" and example(matrix).is_contiguous()
        if not pad.users or not is_computed or not _pads(pad, columns=True):
            continue
        matrix.append(pad)
        transposes = [
            user for user in matrix.users if (user.target, user.args[1:]) == (aten.permute.default, ([1, 0],))
        ]
        for twin in [user for each in transposes for user in each.users if _pads(user, columns=False)]:
            if shape_of(twin) == shape_of(pad)[::-1]:
                with graph.inserting_before(twin):
                    twin.replace_all_uses_with(add_call(twin, aten.permute.default, pad, [1, 0]))
        # The others can read the padded copy too. Its rows are aligned, and the matrix itself is then never stored.
        for source in (matrix, *transposes):
            for user in [user for user in source.users if user.target in (*MATMULS, aten.sum.dim_IntList)]:
                with graph.inserting_before(user):
                    view = _columns(pad, int(shape_of(matrix)[1]))
                    view = view if source is matrix else add_call(source, aten.permute.default, view, [1, 0])
                user.replace_input_with(source, view)
    graph.eliminate_dead_code()


def _pads(node: Node, columns: bool) -> bool:
    """Whether `node` adds zeros after a matrix's last column, or else its last row, for matmuls alone."""
    if node.target is not aten.constant_pad_nd.default or example(node).dim() != 2 or argument(node, 2, "value", 0):
        return False
    amounts = [*argument(node, 1, "pad"), 0, 0][:4]
    extra = amounts.pop(1 if columns else 3)
    is_fixed = shape_of(node)[columns].is_Integer and isinstance(extra, int)
    return is_fixed and extra > 0 and amounts == [0, 0, 0] and all(user.target in MATMULS for user in node.users)


def may_be_padded(matmul: Node) -> bool:
    return matmul_operands(matmul)[1].target in (aten.cat.default, aten.constant_pad_nd.default)


def _padded_matmul(cut: Node) -> Node | None:
    """The matmul whose padding `cut` takes off the columns. That of its rows may have come off first."""
    source = first_input(cut)
    cuts_rows = source.target is aten.slice.Tensor and argument(source, 1, "dim", 0) == 0 and len(source.users) == 1
    matmul = first_input(source) if cuts_rows else source
    if matmul.target not in (aten.mm.default, aten.addmm.default) or len(matmul.users) > 1:
        return None
    kept, padded = shape_of(cut)[1], shape_of(matmul)[1]
    from_start = argument(cut, 1, "dim", 0) in (1, -1) and not argument(cut, 2, "start")
    whole = kept.is_Integer and padded.is_Integer and 0 < padded - kept < 8 and argument(cut, 4, "step", 1) == 1
    return matmul if may_be_padded(matmul) and from_start and whole else None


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
    return _columns(tensor, columns)


def _columns(tensor: Node, count: int) -> Node:
    return add_call(tensor, aten.slice.Tensor, tensor, -1, 0, count)
