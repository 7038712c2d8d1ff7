"""See through what Inductor pads onto a matmul for cuBLAS's sake, and share the padded copies that stay.

Our kernel stores any width, so it needs neither the padded copy of the weight nor the copy that unpads the result.
"""

import contextlib
from collections.abc import Iterator, Set

import sympy
import torch
from torch.fx import Graph, Node

from ....toolchain.inductor import expect_strides, returned_tensors
from ....toolchain.origin import stream_of
from ....toolchain.sizes import hint_of
from .regions.nodes import (
    MATMULS,
    add_call,
    argument,
    aten,
    base_of,
    example,
    first_input,
    is_view,
    matmul_operands,
    reachable,
    shape_of,
)

_PADS = (aten.cat.default, aten.constant_pad_nd.default)


@contextlib.contextmanager
def unpadded(graph: Graph) -> Iterator[Set[Node]]:
    """Inside, such matmuls have their true sizes; afterwards, those still in use are padded again.

    Yields those whose result the user gets, and which would then need a copy.
    """
    restore, widened = {}, set()
    for cut in graph.find_nodes(op="call_function", target=aten.slice.Tensor):
        if matmul := _padded_matmul(cut):
            narrow = _narrowed(matmul, shape_of(cut))
            cut.replace_all_uses_with(narrow)
            restore[narrow] = cut
            widened |= {narrow} if shape_of(cut)[1] != shape_of(matmul)[1] else set()
    returned = returned_tensors(graph)
    for index, node in returned.items():
        if node in widened:
            expect_strides(graph, index, example(node).stride())
    visible = {base_of(node) for node in returned.values()} & widened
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
        if len({stream_of(user) for user in (matrix, *reachable(matrix, is_view))}) > 1:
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
                    view = add_call(pad, aten.slice.Tensor, pad, -1, 0, int(shape_of(matrix)[1]))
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


def _padded_matmul(cut: Node) -> Node | None:
    """The matmul whose padding `cut` is the last to take off."""
    if any(_takes_padding_off(user) for user in cut.users) and len(cut.users) == 1:
        return None
    matmul = cut
    while _takes_padding_off(matmul) and len(first_input(matmul).users) == 1:
        matmul = first_input(matmul)
    if matmul.target not in (aten.mm.default, aten.addmm.default):
        return None
    pairs = zip(matmul_operands(matmul), shape_of(cut), shape_of(matmul), strict=False)
    return matmul if all(kept == whole or (each and each.target in _PADS) for each, kept, whole in pairs) else None


def _takes_padding_off(cut: Node) -> bool:
    if cut.target is not aten.slice.Tensor or example(cut).dim() != 2:
        return False
    axis = argument(cut, 1, "dim", 0)
    kept, padded = shape_of(cut)[axis], shape_of(first_input(cut))[axis]
    from_start = not argument(cut, 2, "start") and argument(cut, 4, "step", 1) == 1
    return from_start and kept.is_Integer and padded.is_Integer and 0 < padded - kept < 8


def _narrowed(matmul: Node, shape: tuple[sympy.Expr, ...]) -> Node:
    a, b, addend = matmul_operands(matmul)
    rows, columns = ({axis: shape[axis]} if shape[axis] != shape_of(matmul)[axis] else {} for axis in (-2, -1))
    with matmul.graph.inserting_before(matmul):
        addends = [_leading_part(addend, rows | columns)] if addend else []
        operands = _leading_part(a, rows), _leading_part(b, columns)
        return add_call(matmul, matmul.target, *addends, *operands, **matmul.kwargs)


def _leading_part(tensor: Node, sizes: dict[int, sympy.Expr]) -> Node:
    """What was padded, if TMA can address that as it is; else a view of the padded copy."""
    shape = list(shape_of(tensor))
    sizes = {axis: size for axis, size in sizes.items() if -axis <= len(shape) and shape[axis] != 1}
    for axis, size in sizes.items():
        shape[axis] = size
    extended = tensor.target is aten.cat.default or (
        tensor.target is aten.constant_pad_nd.default and not any(argument(tensor, 1, "pad")[::2])
    )
    if sizes and extended and list(shape_of(original := first_input(tensor))) == shape:
        aligned = all(step % 8 == 0 or step == 1 for step in map(hint_of, example(original).stride()))
        if aligned and example(original).dtype == example(tensor).dtype:
            return original
    for axis, size in sizes.items():
        tensor = add_call(tensor, aten.slice.Tensor, tensor, axis, 0, int(size))
    return tensor
