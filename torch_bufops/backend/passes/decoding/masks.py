"""Store a decoding step's mask once. Inductor would compute it anew for each layer, in a launch between two of ours."""

import torch
from torch.fx import Graph

from ....kernels.decode.attention_template import is_decoding
from ....ops.attention_fused import summarize_mask
from ....toolchain.inductor import stored_with_strides, trace_before
from ....toolchain.sizes import hint_of
from ...options import Options
from ..epilogues.regions.nodes import argument, base_of, example, inductor_fuses


def store_decoding_masks(graph: Graph, options: Options) -> None:
    summaries = graph.find_nodes(op="call_function", target=summarize_mask)
    lengths = {each: (hint_of(argument(each, 1, "queries")), hint_of(argument(each, 2, "keys"))) for each in summaries}
    for mask in dict.fromkeys(base_of(each.args[0]) for each in summaries if is_decoding(*lengths[each])):
        if inductor_fuses(mask) and example(mask).is_contiguous():
            users = list(mask.users)
            (stored,) = trace_before(mask.next, _stored, [mask])
            for user in users:
                user.replace_input_with(mask, stored)


def _stored(mask: torch.Tensor) -> list[torch.Tensor]:
    """Flat, since the strides must be numbers and the cache's length may be dynamic."""
    return [stored_with_strides(mask.flatten(), [1]).view(mask.shape)]
