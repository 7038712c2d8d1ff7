"""Write the sum of each token's gathered rows as k gathers that are added in order.

Inductor makes that one vectorized kernel, into which the residual and the next norm fuse. It would run a sum over 8 or
more rows as a reduction, which takes several times as long as its bytes do.
"""

from functools import partial, reduce
from typing import Any

import torch
from torch.fx import Graph, Node

from ...options import Options
from ..epilogues.regions.nodes import RESHAPES, argument, aten, example, first_input, shape_of
from .rows import Writer, grouped_matmuls

MAX_TERMS = 16


def unroll_gathered_sums(graph: Graph, options: Options) -> None:
    if not grouped_matmuls(graph, options):
        return
    for total in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        if gather := _summed_gather(total):
            count, write = int(shape_of(first_input(total))[1]), Writer(total)
            table, (index,) = gather.args
            with graph.inserting_before(total):
                by_token = write(aten.reshape.default, index, [-1, count])
                picks = (write(aten.select.int, by_token, 1, term) for term in range(count))
                terms = (write.cast(write(aten.index.Tensor, table, [pick]), torch.float32) for pick in picks)
                total.replace_all_uses_with(
                    write.cast(reduce(partial(write, aten.add.Tensor), terms), example(total).dtype)
                )
    graph.eliminate_dead_code()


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
    is_narrow = {table.dtype, example(total).dtype} <= {torch.bfloat16, torch.float16, torch.float32}
    is_short = shape[1].is_Integer and 1 < shape[1] <= MAX_TERMS and shape[0] != 0
    return gather if is_plain and is_narrow and is_short and shape_of(gather)[-1] == shape[2] else None
