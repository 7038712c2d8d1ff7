"""Follow a matrix product through elementwise steps and a softmax into a second product."""

from typing import Any

import torch
from torch.fx import Node

from ....epilogue.builder import Unsupported
from ..masks.internals import example, fixed, is_plain, storage_of, target_name, tensors_in
from ..masks.program import Program
from .expressions import Side, Step, follow, has_scores, shape_of, walk
from .found import Found
from .products import Product, as_product

SEARCH_DEPTH = 24


def is_softmax(node: Node) -> bool:
    return node.op in ("call_function", "call_method") and target_name(node) == "softmax"


def products_around(softmax: Node) -> tuple[Node, Node] | None:
    """The nearest products before and after a softmax that can be attention's, by their shapes alone."""
    if not is_plain(example(softmax)):
        return None
    lengths = shape_of(example(softmax))[-2:]

    def carries_scores(node: Node) -> bool:
        return is_plain(example(node)) and shape_of(example(node))[-2:] == lengths

    def nearest(backwards: bool) -> Node | None:
        nodes = [softmax]
        for _ in range(SEARCH_DEPTH):
            reached = dict.fromkeys(
                each for node in nodes for each in (node.all_input_nodes if backwards else node.users)
            )
            nodes = list(filter(carries_scores, reached))
            if product := next(filter(as_product, nodes if backwards else reached), None):
                return product
        return None

    first, last = nearest(backwards=True), nearest(backwards=False)
    return (first, last) if first and last else None


def from_products(program: Program, first: Node, last: Node) -> Found:
    """Raises Unsupported, with the reason, unless the two products are attention's."""
    opening, closing = as_product(first), as_product(last)
    assert opening and closing
    if first not in program.position or not program.has_stable_example(last):
        raise Unsupported("it is in a subgraph, or its result changes shape in place")
    trees = _follow_scores(program, first, last, _start(first, opening))
    sources = [index for index, operand in enumerate(closing.operands) if operand in trees]
    weights = trees[closing.operands[sources[0]]] if len(sources) == 1 else None
    if weights is None or weights.name != "softmax" or closing.addend is not None:
        raise Unsupported("something other than a cast stands between the softmax and the second product")

    batch, query, key = opening.result[:-2], opening.result[-2], opening.result[-1]
    summed = "".join(set("".join(opening.letters)) - set(opening.result))
    owner = int(query not in opening.letters[0])
    q, k = opening.oriented(owner, batch + query + summed), opening.oriented(1 - owner, batch + key + summed)
    of_weights = closing.letters[sources[0]]
    size = "".join(set(closing.result) - set(of_weights))
    v, result = closing.oriented(1 - sources[0], of_weights[:-2] + of_weights[-1] + size), of_weights[:-1] + size
    if not (q and k and v and len(summed) == len(size) == 1 and sorted(result) == sorted(closing.result)):
        raise Unsupported("its products do not have the axes of attention")
    axes = tuple(map(result.index, closing.result))
    own = shape_of(example(closing.operands[sources[0]]))
    if any(size != own[axis] for axis, size in zip(axes, shape_of(example(last)), strict=True) if axis < len(own) - 1):
        raise Unsupported("the second product broadcasts the weights")
    scores = weights.operands[0]
    return Found(first, last, (q, k, v), scores, axes, frame=_frame(scores))


def _start(first: Node, product: Product) -> Step:
    result = example(first)
    scores = Step("products", (), result)
    if product.addend is None:
        return scores
    alpha, beta = (fixed(example(each) if isinstance(each, Node) else each) for each in (product.alpha, product.beta))
    if alpha is None or beta is None:
        raise Unsupported("a number in it depends on a tensor's data")
    scores = Step("mul", (scores, alpha), result)
    return Step("add", (scores, Side(product.addend, first, result.dim() == 3), beta), result) if beta else scores


def _follow_scores(program: Program, first: Node, last: Node, start: Step) -> dict[Node, Any]:
    """The tree in each node that the first product leads to, as it stands when the second product runs."""
    trees: dict[Node, Any] = {first: start}
    done = {last}
    while pending := {user for node in trees for user in node.users} - done:
        node = min(pending, key=program.position.__getitem__)
        done.add(node)
        name = target_name(node)
        if name in ("size", "dim", "getattr") and not tensors_in(example(node)):
            continue
        if name.endswith("_like") or name.startswith("new_"):
            continue
        if program.position[node] > program.position[last]:
            raise Unsupported("the scores or the weights are used elsewhere too")
        trace = program.trace(node)
        if isinstance(trace, str):
            raise Unsupported(f"`{node.name}` cannot be traced: {trace}")
        folded = any(example(source).dim() == 3 for source in trace.inputs if source in trees)
        read = {source: trees.get(source) or Side(source, node, folded) for source in trace.inputs}
        contents = follow(trace, read.__getitem__)
        for source in trace.written:
            if source not in trees:
                raise Unsupported(f"`{node.name}` writes the scores into another tensor")
            aliases = [each for each in trees if storage_of(example(each)) == storage_of(example(source))]
            trees.update(dict.fromkeys(aliases, contents[id(trace.inputs[source])]))
        if has_scores(tree := contents.get(id(trace.result))):
            if not program.has_stable_example(node) or example(node).requires_grad != example(first).requires_grad:
                raise Unsupported("a gradient starts or stops within it, as with a learned bias")
            trees[node] = tree
    return trees


def _frame(scores: Step) -> Any:
    """The scores where a side with batch axes meets them."""
    frames = {
        shape_of(step.example): step.example
        for step in walk(scores)
        if isinstance(step, Step) and has_scores(step)
        for operand in step.operands
        if not has_scores(operand) and any(each.example.dim() > 2 for each in walk(operand))
    }
    if len(frames) > 1 and sorted(map(len, frames)) != [3, 4]:
        raise Unsupported("its biases and masks group the batch and the heads in different ways")
    return max(frames.values(), key=torch.Tensor.dim, default=None)
