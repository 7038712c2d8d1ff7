"""Follow a matrix product through elementwise steps and a softmax into a second product."""

from dataclasses import replace

import torch

from ....epilogue.builder import Unsupported
from ....epilogue.calls import COPIES
from ...dynamo import Editor, Step, Value
from ...dynamo.steps import steps_behind
from .found import Found, Side, number
from .products import as_product

SOFTMAX = "_softmax"
RESHAPES = ("view", "_unsafe_view", "reshape", "unsqueeze", "squeeze", "expand", "slice")
SEARCH_DEPTH = 32
MAX_STEPS = 128  # a kernel with more would spill
_SCORE_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def products_around(softmax: Step) -> tuple[Step, Step] | None:
    """The nearest products before and after a softmax that can be attention's, by their shapes alone."""

    def nearest(backwards: bool) -> Step | None:
        steps = [softmax]
        for _ in range(SEARCH_DEPTH):
            values = (each for step in steps for each in (step.inputs if backwards else step.results))
            scores = [each for each in values if each.shape[-2:] == softmax.result.shape[-2:]]
            steps = list(dict.fromkeys(step for each in scores for step in ([each.step] if backwards else each.users)))
            if product := next(filter(as_product, steps), None):
                return product
        return None

    first, last = nearest(backwards=True), nearest(backwards=False)
    return (first, last) if first and last else None


def from_products(editor: Editor, first: Step, last: Step) -> Found:
    """Raises Unsupported, with the reason, unless the two products are attention's."""
    opening, closing = as_product(first), as_product(last)
    assert opening and closing
    between = _steps_between(first, closing.operands)
    rewrite = editor.join([first, *between, last], last.result)
    scores = {first.result, *(each for step in between for each in step.results)}
    sources = [index for index, operand in enumerate(closing.operands) if operand in scores]
    steps = [step for step in between if not _only_passes_on(step, scores)]
    if any("dropout" in step.name or any("bernoulli" in each.step.name for each in step.inputs) for step in steps):
        raise Unsupported("the kernel has no dropout")
    if len(sources) != 1 or not steps or steps[-1].name != SOFTMAX or last.name == "baddbmm":
        raise Unsupported("something other than a cast stands between the softmax and the second product")
    if steps[-1]["dim"] not in (-1, steps[-1].result.rank - 1):
        raise Unsupported("the softmax is not over the keys")

    batch, query, key = opening.result[:-2], opening.result[-2], opening.result[-1]
    summed = "".join(set("".join(opening.letters)) - set(opening.result))
    owner = int(query not in opening.letters[0])
    q, k = opening.oriented(owner, batch + query + summed), opening.oriented(1 - owner, batch + key + summed)
    of_weights = closing.letters[sources[0]]
    size = "".join(set(closing.result) - set(of_weights))
    v, result = closing.oriented(1 - sources[0], of_weights[:-2] + of_weights[-1] + size), of_weights[:-1] + size
    if not (q and k and v and len(summed) == len(size) == 1 and sorted(result) == sorted(closing.result)):
        raise Unsupported("its products do not have the axes of attention")
    axes, own = tuple(map(result.index, closing.result)), closing.operands[sources[0]].shape
    if any(size != own[axis] for axis, size in zip(axes, last.result.shape, strict=True) if axis < len(own) - 1):
        raise Unsupported("the second product broadcasts the weights")

    found = Found(
        rewrite, first.result, (q, k, v), axes, first.result, steps=tuple(between[: between.index(steps[-1])])
    )
    if first.name == "baddbmm":
        addend = Side(first["self"], folded=True) if number(first["beta"]) else None
        found = replace(found, scale=number(first["alpha"]), addend=addend, addend_scale=number(first["beta"]))
    return replace(found, frame=_frame(found))


def _steps_between(first: Step, ends: list[Value]) -> list[Step]:
    behind = steps_behind(ends, lambda value: value.step.position > first.position)
    scores, between = {first.result}, []
    for step in sorted(behind, key=lambda step: step.position):
        if not scores.isdisjoint(step.inputs):
            scores.update(step.results)
            between.append(step)
    if len(between) > MAX_STEPS:
        raise Unsupported("too many steps stand between its products")
    return between


def _only_passes_on(step: Step, scores: set[Value]) -> bool:
    """Raises Unsupported unless each score stays in its place. Their batch axes may regroup."""
    before, after = step.source, step.result
    if step.name in RESHAPES:
        regroups = before.shape[-2:] == after.shape[-2:] and step.name not in ("expand", "slice")
        if before.shape != after.shape and not regroups:
            raise Unsupported(f"`{step.name}` rearranges the scores")
    elif any(each in scores and each.shape != after.shape for each in step.inputs):
        raise Unsupported(f"`{step.name}` broadcasts or reduces the scores")
    if (step.name == "_to_copy" and after.dtype not in _SCORE_DTYPES) or (
        before in scores and after.example.device != before.example.device
    ):
        raise Unsupported(f"the scores become {after.dtype} on {after.example.device}")
    return step.name in (*RESHAPES, *COPIES, "_to_copy")


def _frame(found: Found) -> Value:
    """The scores where a side with batch axes meets them."""
    scores = found.scores
    met = [found.products] if found.addend and found.addend.value.rank > 2 else []
    met += [step.result for step in found.steps if any(each.rank > 2 and each not in scores for each in step.inputs)]
    frames = {each.shape: each for each in met}
    if len(frames) > 1 and sorted(map(len, frames)) != [3, 4]:
        raise Unsupported("its biases and masks group the batch and the heads in different ways")
    return max(frames.values(), key=lambda each: each.rank, default=found.products)
