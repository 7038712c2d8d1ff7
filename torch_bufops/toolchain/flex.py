"""The arguments of FlexAttention's higher-order operators."""

from dataclasses import dataclass
from operator import attrgetter
from typing import Any

from torch.fx import GraphModule, Node
from torch.nn.attention.flex_attention import _LARGE_SPARSE_BLOCK_SIZE as UNLIMITED_BLOCK

__all__ = ["UNLIMITED_BLOCK", "FlexCall"]


@dataclass(frozen=True)
class FlexCall:
    tensors: list[Any]  # q, k and v; in backward then the result, its log-sum-exp, and the gradients of both or None
    score_graph: GraphModule
    joint_graph: GraphModule | None  # backward's
    mask_graph: GraphModule
    lists: list[Node | None]  # counts and indices: of partial and of full blocks, by queries and then by keys
    block_size: list[Any]
    scale: Any
    kernel_options: dict[str, Any]
    score_captured: list[Any]
    mask_captured: list[Any]

    @classmethod
    def of(cls, node: Node) -> "FlexCall":
        def module(attribute: Node) -> GraphModule:
            return attrgetter(str(attribute.target))(node.graph.owning_module)

        arguments: Any = node.args
        count, graphs = (7, 2) if "backward" in str(node.target) else (3, 1)
        score, *joint = map(module, arguments[count : count + graphs])
        blocks, scale, options, of_score, of_mask = arguments[count + graphs :]
        programs = score, next(iter(joint), None), module(blocks[-1])
        # Newer releases put more entries between the lists and the block size.
        return cls(arguments[:count], *programs, blocks[2:10], blocks[-3:-1], scale, options, of_score, of_mask)
