"""Carry out the rewrites that passes commit, and keep the rules that all of them must keep."""

from collections import defaultdict
from collections.abc import Callable, Collection
from functools import cache, partial, reduce
from typing import Any

import torch
from torch.fx import GraphModule, Node

from ...epilogue.builder import Unsupported
from ...ops.snapshots import snapshot
from ...toolchain import dynamo, tracing
from ...toolchain.dynamo import example
from . import layouts, saving
from .drafts import Drafts, drafts_behind, leaves_of
from .emitter import Emitter
from .outside import Wrapper, followers_of, hollow_outputs, move_outside
from .reader import read, run_node
from .rewrite import Rewrite
from .steps import OUTPUT, Memory, Step, Value, steps_behind

aten = torch.ops.aten
_AsEager = tuple[dict[Value, Value], set[Memory]]


class Editor:
    """Passes find steps with `find`, and replace them through `join`. The graph changes only in `finish`."""

    def __init__(self, module: GraphModule, allows_outside: bool = True) -> None:
        self.drafts = Drafts(tracing.fake_mode_of([example(node) for node in module.graph.nodes]))
        self.emitter = Emitter(self.drafts)
        self.steps = read(module, self.drafts.fake_mode)
        self.replaced: set[Step] = set()
        self.owners: dict[Step, Rewrite] = {}  # of the drafts that are committed
        self._module, self._allows_outside = module, allows_outside
        self._rewrites: list[Rewrite] = []
        self._outside: tuple[Rewrite, list[Node]] | None = None
        self._discarded: dict[Value, Callable[[torch.Tensor], Any]] = {}
        self._steps_of: dict[Node, list[Step]] = defaultdict(list)
        for step in self.steps:
            self._steps_of[step.node].append(step)
            for value in step.operands if step.name == OUTPUT else ():
                for memory in saving.aliases(value.memory):
                    memory.is_returned = True

    def find(self, *names: str) -> list[Step]:
        """The steps with these names, in order, as the rewrites so far leave them."""
        steps = (step for step in (*self.steps, *self.owners) if step.name in names and step not in self.replaced)
        return sorted(steps, key=lambda step: step.position)

    def join(
        self,
        steps: list[Step],
        *results: Value,
        cancelling: Collection[Step] = (),
        stopping: Collection[Step] = (),
        place: Step | None = None,
    ) -> Rewrite:
        """Start to replace `steps`. The drafts will stand at the step `place`, or where the first result is made.

        The results do not depend on the values of the `cancelling` steps, so a gradient may stop among those. The
        drafts themselves stop the gradients that the `stopping` steps do, so those may run in any mode.
        """
        return Rewrite(self, steps, list(results), cancelling, stopping, place)

    def discard(self, value: Value, stand_in: Callable[[torch.Tensor], Any]) -> None:
        """The graph no longer returns `value`. Its caller gets `stand_in` of a tensor with that shape and no memory."""
        output = self.steps[-1]
        for size in value.example.shape:
            self.emitter.check_number(output.context.graph, size)
        self._discarded[value] = stand_in
        unused = [(output, value)]
        while unused:
            user, value = unused.pop()
            value.users[:] = [each for each in value.users if each is not user]
            if not (value.step.obstacle or value.step.written or any(each.users for each in value.step.results)):
                unused += [(value.step, each) for each in value.step.inputs]

    def accept(self, rewrite: Rewrite, outside: bool) -> None:
        if outside:
            if self._outside or not self._allows_outside:
                raise Unsupported("CUDA graphs or another rewrite rule out steps outside the graph")
            self._outside = rewrite, followers_of(rewrite, self._steps_of, self.steps[-1].context, self.drafts)
        owner = rewrite.parent or rewrite
        if rewrite.parent:
            owner.steps.update(rewrite.steps)
            self._substitute(owner, dict(zip(rewrite.results, rewrite.new, strict=True)))
        else:
            self._rewrites.append(rewrite)
        self.replaced.update(rewrite.joined)
        self.owners = {step: each for step, each in self.owners.items() if each is not owner}
        self.owners.update(dict.fromkeys(drafts_behind(owner.new), owner))

    def finish(self) -> Wrapper:
        """Edit the graph. Returns what completes its compiled form. Old nodes stay, for AOTAutograd to remove."""
        rewrites = sorted(self._rewrites, key=lambda each: each.anchor.position)
        eagers = {each: cache(partial(self._as_eager, each, leaves_of(drafts_behind(each.new)))) for each in rewrites}
        for rewrite in rewrites:
            self._protect_operands(rewrite, eagers[rewrite])
            self._order_gradients(rewrite, eagers[rewrite])
        # All new nodes come first, because one rewrite's result may be another's operand.
        inside = [each for each in rewrites if not self._outside or each is not self._outside[0]]
        for new in (each for rewrite in inside for each in rewrite.new):
            self.emitter.node_of(new)
        hollowed = hollow_outputs(self._discarded, self.steps[-1], self.drafts, self.emitter)
        wrapper = self._outside and move_outside(*self._outside, self.emitter)
        for rewrite in inside:
            for original, new in zip(rewrite.results, rewrite.new, strict=True):
                self._replace(rewrite, original, new, eagers[rewrite])
        for body in {self._module, *(each.anchor.context.graph.owning_module for each in rewrites)}:
            if dynamo.has_policy(body):
                dynamo.extend_policy(body)
            body.recompile()
        return lambda compiled: hollowed(wrapper(compiled) if wrapper else compiled)

    def _as_eager(self, rewrite: Rewrite, leaves: list[Value]) -> _AsEager:
        """The steps that it replaces, under autograd: their results, and what they save."""
        steps = steps_behind(rewrite.results, lambda each: each.step in rewrite.steps and each not in leaves)
        try:
            copies = self.drafts.again(steps, {}, layouts.reference_context)
        except Unsupported:  # eager's steps write to what they save, for instance
            return {each: each for each in rewrite.results}, set()
        return copies, {memory for each in copies.values() for memory in each.step.saved}

    def _substitute(self, rewrite: Rewrite, substitutes: dict[Value, Value]) -> None:
        new = self.drafts.again(
            [each for each in drafts_behind(rewrite.new) if each.result not in substitutes], substitutes
        )
        rewrite.new = [new.get(each, each) for each in rewrite.new]

    def _builder(self, place: Step, shared: bool) -> Callable[..., Value]:
        return lambda op, *args: self.drafts.add(place, op, tracing.by_name(op, args, {}), shared).result

    def _protect_operands(self, rewrite: Rewrite, eager: Callable[[], _AsEager]) -> None:
        drafts, copies = drafts_behind(rewrite.new), {}
        for operand in leaves_of(drafts):
            if op := saving.copy_for(operand, rewrite.anchor, drafts, lambda: eager()[1]):
                copies[operand] = self._builder(rewrite.reader_of(operand), shared=True)(op, operand)
        self._substitute(rewrite, copies)

    def _order_gradients(self, rewrite: Rewrite, eager: Callable[[], _AsEager]) -> None:
        leaves = list(filter(layouts.gradient_layout_shows, leaves_of(drafts_behind(rewrite.new))))
        if (
            not leaves
            or not rewrite.original.requires_grad
            or not (as_eager := eager()[0][rewrite.original]).step.is_draft
        ):
            return
        try:
            gradients = [self.drafts.gradients(result, leaves) for result in (rewrite.new[0], as_eager)]
        except Unsupported:
            return
        views = {
            leaf: layouts.with_gradient_order(
                self._builder(rewrite.reader_of(leaf), False), leaf, layouts.memory_order(theirs)
            )
            for leaf, ours, theirs in zip(leaves, *gradients, strict=True)
            if ours is not None and theirs is not None and not layouts.lie_alike(ours, theirs, exactly=True)
        }
        self._substitute(rewrite, views)

    def _replace(self, rewrite: Rewrite, original: Value, new: Value, eager: Callable[[], _AsEager]) -> None:
        """Later views were traced against eager's strides, so those are restored: where it is free, if possible."""
        old, context = original.step.node, original.step.context
        path = self._layout_free_path(original)
        is_only_returned = [user.op for user in path[-1][0].users] == ["output"] and not context.recomputed
        ours, theirs = new.example, (eager()[0][original] if is_only_returned else original).example
        node, value = path.pop(0)
        while path and not layouts.lie_alike(ours, theirs):
            ours, theirs = (self._through(path[0][0], node, each, rewrite) for each in (ours, theirs))
            node, value = path.pop(0)
        is_saved = tracing.storage_of(ours) == tracing.storage_of(new.example) and layouts.may_lie_alike(ours, theirs)
        is_saved = is_saved and not saving.saved_by(drafts_behind([new])).isdisjoint(saving.aliases(new.memory))
        # Within the graph, the stride of an axis of size 1 does not matter.
        exactly = value.memory.is_returned and layouts.has_exact_example(original)
        is_alike = layouts.lie_alike(ours, theirs, exactly)
        is_as_eager = node is old and value.is_returned and new is new.memory.first and is_alike
        users, build = list(node.users), partial(self.emitter.add_call, node.next, old, context)
        copies: list[Callable[[Node], Node]] = []
        if is_saved and value.memory.is_returned and not (is_as_eager and eager()[0][original].memory in eager()[1]):
            copies.append(partial(build, snapshot))
        if not is_alike or (value.later_writes and not copies):
            copies.append(partial(build, aten.clone.default, memory_format=torch.contiguous_format))
        if copies:
            order = layouts.memory_order(theirs)
            restored = layouts.in_order(build, node, order, lambda each: reduce(lambda x, copy: copy(x), copies, each))
            for user in users:
                user.replace_input_with(node, restored)
        old.replace_all_uses_with(new.nodes[context.graph])
        if context.is_selective:  # its policy must judge the old step first, so that the new ones can inherit that
            while dynamo.is_added(old.prev) and old.prev not in old.all_input_nodes:
                old.prev.prepend(old)
        elif not any(step.written for step in self._steps_of[old]):
            context.graph.erase_node(old)

    def _layout_free_path(self, value: Value) -> list[tuple[Node, Value]]:
        """The node of `value` and each sole user after it that accepts any strides, with what they hold."""
        path = [(value.step.node, value)]
        while len(users := [each for each in path[-1][0].users if not _is_size(example(each))]) == 1:
            steps = self._steps_of.get(users[0], [])
            is_free = all(s.name in layouts.TAKE_ANY_LAYOUT and s.context == value.step.context for s in steps)
            if not is_free or not tracing.is_dense_fake(example(users[0])) or dynamo.is_added(users[0]):
                break
            path.append((users[0], steps[-1].result if steps else path[-1][1]))
        return path

    def _through(self, user: Node, operand: Node, tensor: torch.Tensor, rewrite: Rewrite) -> torch.Tensor:
        def value_of(node: Node) -> Any:
            return tensor if node is operand else example(node)

        return self.drafts.run(rewrite.anchor.context, lambda: run_node(user, value_of))


def _is_size(value: Any) -> bool:
    return isinstance(value, int | torch.SymInt | torch.Size)
