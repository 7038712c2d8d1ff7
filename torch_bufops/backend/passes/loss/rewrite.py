"""A loss whose logits nothing else uses becomes one call of `_row_results`."""

import logging
from collections.abc import Collection, Iterator

import torch

from ....epilogue.builder import Unsupported
from ....epilogue.rows import RowProgram
from ....ops.losses.factored import is_factored
from ....ops.losses.programs import from_logits, result_name
from ....ops.losses.row_results import Way, logits_are_smaller, row_results
from ....ops.losses.token_losses import operand_ports, trained_loss, trains_a_weight
from ....toolchain.origin import leave_note
from ...dynamo import Editor, Rewrite, Step, Value
from ...dynamo.steps import mapped
from ...options import Options
from .chunking import is_one_chunk
from .regions import CUTS, LIKELIHOODS, PERMUTATIONS, RESHAPES, Loss, losses_in, needed_by_logits, row_steps
from .totals import expected_gradients, from_rows
from .translation import Translation

log = logging.getLogger(__name__)

# The steps through which no gradient of the logits outgrows its token's, apart from constant factors.
_MILD = {"clone", "_to_copy", "add", "neg", "tanh", "masked_fill", "_log_softmax", *RESHAPES, *PERMUTATIONS, *CUTS}


def fuse_losses(editor: Editor, options: Options) -> None:
    for loss in losses_in(editor, options):
        reasons = []
        for steps in _extents(loss, editor):
            try:
                _rewrite(editor, loss, steps, options)
                break
            except Unsupported as reason:
                reasons.append(reason)
        else:
            for layer in loss.layers:
                leave_note(layer.node, f"the loss keeps its logits: {reasons[0]}")
                log.info("%s keeps its logits: %s", layer.node.name, reasons[0])


def check_size(loss: Loss, options: Options) -> None:
    if not (options.force or options.discard_logits or loss.is_large):
        raise Unsupported("there are too few of them to repay its launches and copies")


def stopping_steps(steps: list[Step]) -> list[Step]:
    return [step for step in steps if not any(each.requires_grad for each in step.results)]


def replay(draft: Rewrite, steps: list[Step], new: dict[Value, Value]) -> None:
    """Drafts `steps` again, and adds their results to `new`, which has the operands that differ."""
    for step in steps:
        arguments = {
            name: mapped(
                lambda each: (new.get(each) or draft.in_time(each)) if isinstance(each, Value) else each, given
            )
            for name, given in step.arguments.items()
        }
        made = draft(step.op, **arguments)
        new.update(zip(step.results, made if isinstance(made, list) else [made], strict=True))


def _extents(loss: Loss, editor: Editor) -> Iterator[list[Step]]:
    """What the program could hold, the most first. The more it holds, the likelier the rest is linear."""
    cut, uncut = (row_steps(loss, editor.replaced, with_cuts) for with_cuts in (True, False))
    for rows in dict.fromkeys(map(tuple, (cut, uncut, needed_by_logits(loss, uncut)))):
        yield sorted([*loss.steps, *rows], key=lambda step: step.position)


def _rewrite(editor: Editor, loss: Loss, steps: list[Step], options: Options) -> None:
    if loss.obstacle or loss.returned:
        raise Unsupported(loss.obstacle or "they are used elsewhere too, by the graph's caller")
    check_size(loss, options)
    ends, rest = leaving(steps), _rest_of_calls(steps)
    if not (results := sorted(leaving([*steps, *rest]), key=lambda each: not each.requires_grad)):
        raise Unsupported("nothing uses the loss")
    first = min(each.step.position for each in results)
    places = [
        step
        for step in (*steps, *rest)
        if step.position <= first and (step.context.modes.grad or not results[0].requires_grad)
    ]
    if not places or any(step.written or step.obstacle or step.context != steps[-1].context for step in rest):
        raise Unsupported("one of its calls goes on in a way that cannot be followed")
    draft = editor.join([*steps, *rest], *results, stopping=stopping_steps(steps), place=places[-1])
    if draft.anchor.context.is_selective:
        raise Unsupported("a checkpoint's policy says whether to keep them")
    translation, differentiated = Translation(draft, loss, steps), [each for each in ends if each.requires_grad]
    outputs = {result_name(index, each.requires_grad): translation.of(each) for index, each in enumerate(ends)}
    program, operands = translation.finish(outputs, list(map(translation.of, differentiated)))
    way, expected = _way(draft, loss, steps, program, operands, differentiated, options)
    rows = draft(row_results, operands, expected, program.text, way.value)
    new = {each: from_rows(draft, loss, each, own) for each, own in zip(ends, rows, strict=True)}
    replay(draft, rest, new)
    draft.commit(*(new[each] for each in results))


def _way(
    draft: Rewrite,
    loss: Loss,
    steps: list[Step],
    program: RowProgram,
    operands: list[Value],
    ends: list[Value],
    options: Options,
) -> tuple[Way, list[Value]]:
    """A way with three matmuls and no more memory than Inductor's. A fourth is spent only for `discard_logits`."""
    trained = [place for place, each in enumerate(operands) if each.requires_grad]
    differentiated = trained_loss(program, [each.example for each in operands], trained)
    from_logits(differentiated, True)  # raises if a step has no derivative
    if not trained or draft.anchor.context.recomputed:  # a checkpoint would form the gradients twice
        return Way.RECOMPUTED, []
    x, weight = (each.example for each in operands[:2])
    names = [operand_ports(program)[place] for place in trained]
    trains_weight = trains_a_weight(program, trained)
    if not (options.force or options.discard_logits) and is_one_chunk(differentiated, x, weight, trains_weight):
        return Way.KEPT, []
    reason = "they are smaller than the gradients"
    if not logits_are_smaller(x, weight, trains_weight):
        try:
            if x.dtype == torch.float16 and not _is_mild(loss, steps):
                raise Unsupported("float16 gradients could overflow without the loss's scale")
            if len(ends) == 1 and not trains_weight and all(port.axes != "n" for _, port in names) and ends[0].rank:
                return Way.BY_TOKEN, []
            return Way.EXPECTED, expected_gradients(draft, loss, ends, steps, operands[0])
        except Unsupported as why:
            if options.discard_logits:
                return Way.RECOMPUTED, []
            reason = f"{why}, and computing them again is slower; bufops.discard_logits does that"
    if options.force or (is_factored(differentiated) and x.dtype == torch.bfloat16):
        return Way.KEPT, []
    raise Unsupported(reason)


def _is_mild(loss: Loss, steps: list[Step]) -> bool:
    """Whether no logit's gradient exceeds twice its token's."""
    factor, (last, *others) = 1.0, loss.reductions
    for step in (each for each in steps if each is not last and each not in loss.layers):
        number = step.arguments.get("other")
        if step.name in ("mul", "div") and isinstance(number, int | float) and number:
            factor *= abs(number) if step.name == "mul" else 1 / abs(number)
        elif step.name not in _MILD or sum(each.requires_grad for each in step.inputs) > 1:
            return False
    has_weights = any(each.dtype.is_floating_point for each in last.operands[1:])  # of classes, or probabilities
    return factor <= 2 and last.name in (*LIKELIHOODS, "gather", "index") and not (others or has_weights)


def leaving(steps: Collection[Step]) -> list[Value]:
    return [each for step in steps for each in step.results if any(user not in steps for user in each.users)]


def _rest_of_calls(steps: list[Step]) -> list[Step]:
    """The steps with which the user's calls go on after these, as `kl_div` does with a division."""
    rest: list[Step] = []
    while new := [
        user
        for value in leaving([*steps, *rest])
        for user in value.users
        if user.node is value.step.node and user not in (*steps, *rest)
    ]:
        rest += dict.fromkeys(new)
    return sorted(rest, key=lambda step: step.position)
