"""Store a decoding step's mask once. Inductor would compute it anew for each layer, in a launch between two of ours."""

from torch.fx import Graph

from ....kernels.decode.attention_template import is_decoding
from ....ops.attention_fused import summarize_mask
from ....toolchain.inductor import stored_with_strides
from ....toolchain.sizes import hint_of
from ...options import Options
from ..epilogues.regions.nodes import add_call, argument, base_of, example, inductor_fuses


def store_decoding_masks(graph: Graph, options: Options) -> None:
    summaries = graph.find_nodes(op="call_function", target=summarize_mask)
    lengths = {each: (hint_of(argument(each, 1, "queries")), hint_of(argument(each, 2, "keys"))) for each in summaries}
    for mask in dict.fromkeys(base_of(each.args[0]) for each in summaries if is_decoding(*lengths[each])):
        strides = example(mask).stride()
        if inductor_fuses(mask) and all(isinstance(each, int) for each in strides):
            with graph.inserting_after(mask):
                stored = add_call(mask, stored_with_strides, mask, strides)
            mask.replace_all_uses_with(stored, lambda user: user is not stored)  # noqa: B023  # called at once
