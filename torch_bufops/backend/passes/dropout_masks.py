"""Draw four elements of a large dropout mask from one random number.

Inductor runs Philox for each element, which takes ten times as long as writing the mask.
"""

import functools
from typing import Any

import torch
from torch.fx import Graph, Node

from ...toolchain.inductor import run_eagerly
from ...toolchain.sizes import hint_of
from ..options import Options
from .epilogues.regions.nodes import aten, example, first_input, source_name
from .writer import Writer

DRAWS, BITS = 4, 15  # in one number, and of each. Inductor's random integers have at most 63 bits.
LARGE = 2**20  # elements that repay a launch of their own
TOLERANCE = 1e-3  # relative, of the probabilities to drop and to keep


def pack_dropout_draws(graph: Graph, options: Options) -> None:
    for kept in [] if options.fallback_random else graph.find_nodes(op="call_function", target=aten.gt.Scalar):
        uniform, probability = first_input(kept), kept.args[1]
        if _is_large_draw(uniform, options) and isinstance(probability, float):
            threshold = round(probability * 2**BITS)
            if abs(threshold / 2**BITS - probability) <= TOLERANCE * min(probability, 1 - probability):
                with graph.inserting_before(kept):
                    kept.replace_all_uses_with(_mask(uniform, threshold, Writer(kept)))
                graph.erase_node(kept)
                graph.erase_node(uniform)


def _is_large_draw(node: Node, options: Options) -> bool:
    if node.target is not aten.rand.default or source_name(node) != "native_dropout" or len(node.users) > 1:
        return False
    drawn = example(node)
    is_large = options.runs_kernels_on(drawn.device) and hint_of(drawn.numel()) >= LARGE
    return is_large and isinstance(drawn.shape[-1], int) and drawn.shape[-1] % DRAWS == 0


def _mask(uniform: Node, threshold: int, write: Writer) -> Node:
    """Each number becomes a word of four booleans, so that one thread computes them all."""
    sizes: Any = uniform.args[0]
    shape, device = [*sizes[:-1], example(uniform).shape[-1] // DRAWS], example(uniform).device
    numbers = write(aten.randint.low, 0, 2 ** (DRAWS * BITS), shape, device=device)

    def byte(index: int) -> Node:
        draw = write(aten.bitwise_and.Scalar, write(aten.__rshift__.Scalar, numbers, index * BITS), 2**BITS - 1)
        is_kept = write.cast(write(aten.ge.Scalar, draw, threshold), torch.int32)
        return write(aten.mul.Tensor, is_kept, 256**index)

    words = functools.reduce(functools.partial(write, aten.add.Tensor), map(byte, range(DRAWS)))
    mask = write(aten.view.dtype, words, torch.bool)
    run_eagerly(mask)  # torch 2.11 fails to lower a view as booleans
    return mask
