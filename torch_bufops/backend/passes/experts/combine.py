"""Write each sum over a token's k choices, of their gathered rows above all, as k terms that are added in order.

Inductor makes that one vectorized kernel, into which the residual and the next norm fuse. It would run a sum over 8 or
more rows as a reduction, which takes several times as long as its bytes do.
"""

from functools import partial, reduce
from typing import Any

import torch
from torch.fx import Graph, Node

from ....epilogue.spec import MATMUL_DTYPES
from ....ops.routing import top_k
from ...options import Options
from ..epilogues.regions.nodes import RESHAPES, argument, aten, example, first_input, shape_of
from ..writer import Writer
from .rows import has_experts

MAX_TERMS = 16


def unroll_gathered_sums(graph: Graph, options: Options) -> None:
    if not has_experts(graph, options):
        return
    choices = {argument(node, 1, "k") for node in graph.find_nodes(op="call_function", target=top_k)}
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        with graph.inserting_before(total):
            write = Writer(total)
            if terms := _gathered_terms(total, write) or _sliced_terms(total, write, choices):
                whole = reduce(partial(write, aten.add.Tensor), (write.cast(each, torch.float32) for each in terms))
                total.replace_all_uses_with(write.cast(whole, example(total).dtype))
    graph.eliminate_dead_code()


def _gathered_terms(total: Node, write: Writer) -> list[Node]:
    if not (gather := _summed_gather(total)):
        return []
    count, (table, (index,)) = int(shape_of(first_input(total))[1]), gather.args
    by_token = write(aten.reshape.default, index, [-1, count])
    return [write(aten.index.Tensor, table, [write(aten.select.int, by_token, 1, term)]) for term in range(count)]


def _sliced_terms(total: Node, write: Writer, choices: set[int]) -> list[Node]:
    """Of a sum over a token's choices, such as the one that normalizes their scores."""
    terms, axes = first_input(total), list(argument(total, 1, "dim") or ())
    if len(axes) != 1 or example(terms).dim() < 2 or axes[0] % example(terms).dim() != 1 or not _is_narrow(total):
        return []
    if (count := shape_of(terms)[1]) not in choices or count == 1 or not example(terms).is_contiguous():
        return []
    if argument(total, 2, "keepdim"):
        return [write(aten.slice.Tensor, terms, 1, term, term + 1) for term in range(count)]
    return [write(aten.select.int, terms, 1, term) for term in range(count)]


def _is_narrow(total: Node) -> bool:
    return {example(each).dtype for each in (total, first_input(total))} <= {*MATMUL_DTYPES, torch.float32}


def _summed_gather(total: Node) -> Any:
    """The gather of rows whose result, as [tokens, k, width], `total` sums over k."""
    terms = gather = first_input(total)
    shape = shape_of(terms)
    if len(shape) != 3 or list(argument(total, 1, "dim") or ()) not in ([1], [-2]) or argument(total, 2, "keepdim"):
        return None
    while gather.target in RESHAPES:
        gather = first_input(gather)
    if gather.target is not aten.index.Tensor or len(gather.args[1]) != 1:  # type: ignore[arg-type]
        return None
    table, index = map(example, gather.all_input_nodes)
    is_plain = table.dim() == 2 and table.is_contiguous() and index.dtype in (torch.int32, torch.int64)
    is_short = shape[1].is_Integer and 1 < shape[1] <= MAX_TERMS and shape[0] != 0
    return gather if is_plain and _is_narrow(total) and is_short and shape_of(gather)[-1] == shape[2] else None
