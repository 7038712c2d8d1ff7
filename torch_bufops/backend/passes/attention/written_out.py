"""Follow a matrix product through elementwise steps and a softmax into a second product."""

from dataclasses import replace

from ....epilogue.builder import Unsupported
from ....epilogue.calls import COPIES
from ...dynamo import Editor, Step, Value
from ...dynamo.steps import steps_behind
from .dropouts import dropout_at
from .found import SAME_DTYPES, Found, Side, number
from .products import as_product
from .softmaxes import RESHAPES, SCORE_DTYPES, Softmax, gate_after

SEARCH_DEPTH = 32
MAX_STEPS = 128  # a kernel with more would spill


def products_around(softmax: Softmax) -> tuple[Step, Step] | None:
    """The nearest products before and after a softmax that can be attention's, by their shapes alone."""

    def nearest(backwards: bool) -> Step | None:
        values = [softmax.scores if backwards else softmax.weights]
        for _ in range(SEARCH_DEPTH):
            scores = [each for each in values if each.shape[-2:] == softmax.scores.shape[-2:]]
            steps = list(dict.fromkeys(step for each in scores for step in ([each.step] if backwards else each.users)))
            if product := next(filter(as_product, steps), None):
                return product
            values = [each for step in steps for each in (step.inputs if backwards else step.results)]
        return None

    first, last = nearest(backwards=True), nearest(backwards=False)
    return (first, last) if first and last else None


def from_products(editor: Editor, softmax: Softmax, first: Step, last: Step) -> Found:
    """Raises Unsupported, with the reason, unless the two products are attention's."""
    opening, closing = as_product(first), as_product(last)
    assert opening and closing
    before, after = _steps_between(first.result, [softmax.scores]), _steps_between(softmax.weights, closing.operands)
    gate = None if softmax.sinks else gate_after(softmax, last.result)
    dropout = next(filter(None, map(dropout_at, after)), None)
    dropping = dropout.steps if dropout else ()
    joined = dict.fromkeys([first, *before, *softmax.steps, *after, *dropping, last, *(gate.steps if gate else ())])
    result_value = gate.result if gate else last.result
    rewrite = editor.join(sorted(joined, key=lambda step: step.position), result_value, cancelling=softmax.shift)
    scores = {first.result, softmax.weights, *(each for step in (*before, *after) for each in step.results)}
    sources = [index for index, operand in enumerate(closing.operands) if operand in scores]
    steps = [step for step in (*before, *after) if step not in dropping and not _only_passes_on(step, scores)]
    if len(sources) != 1 or not set(after).isdisjoint(steps) or last.name == "baddbmm":
        raise Unsupported("something other than a cast or dropout stands between the softmax and the second product")
    if softmax.obstacle:
        raise Unsupported(softmax.obstacle)
    if first.result.dtype != last.result.dtype:
        raise Unsupported(SAME_DTYPES)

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
    if gate and list(axes) != sorted(axes):
        raise Unsupported("its result is rescaled along other axes than those of the scores")

    sinks = gate.column(rewrite) if gate else softmax.sinks
    found = Found(rewrite, first.result, (q, k, v), axes, first.result, steps=tuple(before))
    if dropout:
        found = replace(found, dropout=dropout.probability)
    if sinks:
        found = replace(found, sinks=Side(sinks, softmax.scores.rank == 3), zero_empty_rows=not gate)
    if first.name == "baddbmm":
        addend = Side(first["self"], folded=True) if number(first["beta"]) else None
        found = replace(found, scale=number(first["alpha"]), addend=addend, addend_scale=number(first["beta"]))
    return replace(found, frame=_frame(found, softmax.scores))


def _steps_between(start: Value, ends: list[Value]) -> list[Step]:
    behind = steps_behind(ends, lambda value: value.step.position > start.step.position)
    scores, between = {start}, []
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
    if (step.name == "_to_copy" and after.dtype not in SCORE_DTYPES) or (
        before in scores and after.example.device != before.example.device
    ):
        raise Unsupported(f"the scores become {after.dtype} on {after.example.device}")
    return step.name in (*RESHAPES, *COPIES, "_to_copy")


def _frame(found: Found, last_scores: Value) -> Value:
    """The scores where a side with batch axes meets them."""
    scores = found.scores
    met = [found.products] if found.addend and found.addend.value.rank > 2 else []
    met += [step.result for step in found.steps if any(each.rank > 2 and each not in scores for each in step.inputs)]
    met += [last_scores] if found.sinks and found.sinks.value.rank > 2 else []
    frames = {each.shape: each for each in met}
    if len(frames) > 1 and sorted(map(len, frames)) != [3, 4]:
        raise Unsupported("its biases and masks group the batch and the heads in different ways")
    return max(frames.values(), key=lambda each: each.rank, default=found.products)
