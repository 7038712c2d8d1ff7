"""See through the views that lie between a matrix and the steps that quantize it."""

from typing import Any, NamedTuple

from torch.fx import Node

from ....kernels.fp8.cast_templates import SOURCE_DTYPES
from ....kernels.fp8.recipe import ALIGNMENT
from ....toolchain.sizes import hint_of
from ..epilogues.regions.nodes import RESHAPES, example, first_input, shape_of
from ..experts.rows import transpose_of


class Matrix(NamedTuple):
    """A row-major matrix that our quantizing kernels can read."""

    node: Node
    is_flipped: bool  # whether the graph reads its transpose

    @property
    def identity(self) -> Any:
        """The same for all reshapes of one tensor into this shape."""
        base = self.node
        while base.target in RESHAPES:
            base = first_input(base)
        return base, shape_of(self.node)


def matrix_behind(node: Node) -> Matrix | None:
    if example(node).dim() != 2 or example(node).dtype not in SOURCE_DTYPES:
        return None
    node, is_flipped = untransposed(node)
    suits = hint_of(example(node).stride(1)) == 1 and shape_of(node)[1] % ALIGNMENT == 0 and 0 not in shape_of(node)
    return Matrix(node, is_flipped) if suits else None


def untransposed(node: Node) -> tuple[Node, bool]:
    """What `node` is made from by transposes, and whether their number is odd."""
    is_flipped = False
    while source := transpose_of(node):
        node, is_flipped = source, not is_flipped
    return node, is_flipped
