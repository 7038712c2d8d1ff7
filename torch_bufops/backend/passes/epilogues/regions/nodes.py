"""Questions about single FX nodes."""

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import sympy
import torch
from torch.fx import Node
from torch.fx.node import map_arg

from .....epilogue.aten import operator_name
from .....ops.indexed_mm import indexed_mm
from .....toolchain.origin import inherit_origin
from .....toolchain.sizes import expression_of, hint_of
from .....toolchain.torch_private import parameter_names
from .....toolchain.tracing import writes_an_argument

aten = torch.ops.aten

CONVERT = torch.ops.prims.convert_element_type.default
GROUPED_MM = aten._grouped_mm.default
MATMULS: tuple[Any, ...] = (
    aten.mm.default,
    aten.bmm.default,
    aten.addmm.default,
    aten.baddbmm.default,
    aten.mm.dtype,
    aten.bmm.dtype,
)
SCALED_MMS = (aten._scaled_mm.default, aten._scaled_mm_v2.default)
SCALED_GROUPED_MMS = (aten._scaled_grouped_mm.default, aten._scaled_grouped_mm_v2.default)
FP8_MMS = (*SCALED_MMS, *SCALED_GROUPED_MMS)
GROUPED_MMS = (GROUPED_MM, *SCALED_GROUPED_MMS, indexed_mm)  # the last has each row's group in the place of offsets
MATMULS += (*GROUPED_MMS, *SCALED_MMS)
RESHAPES: tuple[Any, ...] = (aten.reshape.default, aten.view.default, aten._unsafe_view.default, aten.alias.default)
RESHAPES += (aten.unsqueeze.default, aten.squeeze.dim, aten.squeeze.dims, aten.squeeze.default)
SPLITS = (aten.split.Tensor, aten.split_with_sizes.default, aten.unbind.int)
# Inductor expresses these by strides alone. A reshape can become a copy, which a kernel in flight would be writing.
_FREE_VIEWS = (aten.permute.default, aten.slice.Tensor, aten.select.int, *SPLITS)
_ALSO_FUSED_BY_INDUCTOR = {"cat", "convert_element_type", "copy", "fma", "slice_scatter", "constant_pad_nd", "var_mean"}
_ALSO_FUSED_BY_INDUCTOR |= {"gather"}


def example(node: Node) -> torch.Tensor:
    return node.meta["val"]


def is_tensor(value: Any) -> bool:
    return isinstance(value, Node) and isinstance(value.meta.get("val"), torch.Tensor)


def first_input(node: Node) -> Node:
    return node.all_input_nodes[0]


def argument(node: Node, position: int, name: str, default: Any = None) -> Any:
    """An argument that is no tensor, however it was passed."""
    value = node.args[position] if position < len(node.args) else node.kwargs.get(name, default)
    return value.meta["val"] if isinstance(value, Node) else value


def named_arguments(node: Node) -> dict[str, Any]:
    """Those that were passed, by their names in the operator's schema."""
    return dict(zip(parameter_names(node.target), node.args, strict=False)) | dict(node.kwargs)


def reduces_last_axis(node: Node) -> bool:
    return list(argument(node, 1, "dim") or ()) in ([-1], [example(first_input(node)).dim() - 1])


def add_call(origin: Node, target: Any, *args: Any, **kwargs: Any) -> Node:
    """A new node at the graph's insertion point, with its example."""
    node = origin.graph.call_function(target, args, kwargs)
    inherit_origin(node, origin)
    with example(origin).fake_mode:  # type: ignore[attr-defined]
        update_example(node)
    return node


def update_example(node: Node) -> None:
    """From those of its inputs."""
    target: Any = node.target
    node.meta["val"] = target(*map_arg(node.args, lambda each: each.meta["val"]), **node.kwargs)


def shape_of(node: Node) -> tuple[sympy.Expr, ...]:
    return tuple(map(expression_of, example(node).shape))


def bytes_of(node: Node) -> int:
    """At the sizes of the call that is being compiled."""
    return math.prod(map(hint_of, example(node).shape)) * example(node).dtype.itemsize


def matmul_operands(matmul: Node) -> tuple[Node, Node, Node | None]:
    """a, b and the addend."""
    arguments = matmul.args[:2] if matmul.target in GROUPED_MMS else matmul.args
    if matmul.target in SCALED_MMS:
        arguments = (named_arguments(matmul).get("bias"), *matmul.args[:2])
    tensors: list[Any] = [each for each in arguments if isinstance(each, Node)]
    return tensors[-2], tensors[-1], tensors[0] if len(tensors) == 3 else None


def offsets_of(matmul: Node) -> Node | None:
    if matmul.target in SCALED_GROUPED_MMS:
        return named_arguments(matmul).get("offs")
    offsets: Any = (*matmul.args, matmul.kwargs.get("offs"))[2] if matmul.target in GROUPED_MMS else None
    return offsets


def ragged_axis(matmul: Node) -> str:
    """Which of m, n and k the offsets of a grouped matmul cut. Empty where there are none."""
    a, b, _ = matmul_operands(matmul)
    return "" if not offsets_of(matmul) else "n" if example(a).dim() == 3 else "m" if example(b).dim() == 3 else "k"


def take_rows(table: torch.Tensor, index: torch.Tensor, offsets: torch.Tensor | None = None) -> torch.Tensor:
    """The target of a node that stands for a gather while regions grow. An index of -1 gives zeros.

    With a matmul's `offsets`, the table has a row for each of its groups, and `index` holds each row's group.
    """
    return torch.where(index[:, None] < 0, 0, table[index])


def matmul_sizes(matmul: Node) -> tuple[sympy.Expr, ...]:
    """(M, N, K), or (B, M, N, K). A ragged size is that of all groups together, and they are no B."""
    return (*shape_of(matmul)[-2 if offsets_of(matmul) else 0 :], shape_of(matmul_operands(matmul)[0])[-1])


def addend_of(matmul: Node) -> Node | None:
    """With beta = 0 the addend is not read, even if it holds NaN."""
    return matmul_operands(matmul)[2] if matmul.kwargs.get("beta", 1) != 0 else None


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return first_input(node).target in SPLITS
    return node.target in RESHAPES or (getattr(node.target, "is_view", False) and node.target is not aten.view.dtype)


def base_of(node: Node) -> Node:
    while is_view(node):
        node = first_input(node)
    return node


def unwidened(node: Node) -> Node:
    widens = node.target is CONVERT and node.args[1] == torch.float32
    return first_input(node) if widens else node


def reachable(node: Node, through: Callable[[Node], bool]) -> Iterator[Node]:
    """Whatever reads the data of `node`, or of a reader that `through` accepts."""
    found = [node]
    seen = set(found)
    for source in found:  # which grows
        for user in source.users:
            if user not in seen and not isinstance(user.meta.get("val"), torch.SymInt):
                seen.add(user)
                found += [user] if through(user) else []
                yield user


def consumers(node: Node) -> Iterator[Node]:
    """Whatever reads the data of `node`, directly or through views."""
    return (user for user in reachable(node, is_view) if not is_view(user))


def is_settled(weight: Node) -> bool:
    """Whether it is a view of an input that the graph never writes."""
    while weight.target in _FREE_VIEWS or (weight.target is operator.getitem and is_view(weight)):
        weight = first_input(weight)
    is_given = weight.op in ("placeholder", "get_attr")
    return is_given and not any(writes_an_argument(user.target) for user in reachable(weight, is_view))


def inductor_fuses(node: Node) -> bool:
    """Whether Inductor generates this node's code, and so needs no tensor in memory between it and its like."""
    tags = getattr(node.target, "tags", ())
    name = operator_name(node.target)
    return (
        torch.Tag.pointwise in tags
        or torch.Tag.reduction in tags
        or name in _ALSO_FUSED_BY_INDUCTOR
        or name.startswith("inductor_")
    )


def is_matmul_or_attention(node: Node) -> bool:
    return node.target in MATMULS or "attention" in getattr(node.target, "__name__", "")


def target_name(node: Node) -> str:
    """For a reason, such as "aten.add.Tensor" or "getitem"."""
    return str(node.target) if hasattr(node.target, "namespace") else getattr(node.target, "__name__", node.name)


def source_name(node: Node) -> str:
    """The operator that the user's code called, which a decomposition may have turned into this node."""
    return operator_name(node.meta.get("original_aten")) or operator_name(node.target) or node.name
