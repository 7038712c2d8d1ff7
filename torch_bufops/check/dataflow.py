"""Which values and conditions each op of a function depends on."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from .ir import Function, Op, Region, Value

LOOPS = ("scf.for", "scf.while")

Nesting = tuple[tuple[Op, Region], ...]  # the ops around one, outermost first, and its region in each


class Dataflow:
    def __init__(self, function: Function) -> None:
        self.ops = list(function.body.walk())
        self.parameters = dict(zip(function.body.entry.arguments, function.parameters, strict=True))
        self._position = {op: position for position, op in enumerate(self.ops)}
        self._nesting: dict[Op, Nesting] = {}
        self._conditions: dict[Op, list[Value]] = {}
        self._definition: dict[Value, Op] = {}  # control flow only hands values on, so it defines none
        self._inputs: dict[Value, list[Value]] = defaultdict(list)  # what a value is computed or copied from
        self._selectors: dict[Value, list[Value]] = defaultdict(list)  # what decides which input it is a copy of
        self._visit(function.body, (), [])

    def loops_around(self, op: Op) -> list[Op]:
        return [outer for outer, _ in self._nesting[op] if outer.name in LOOPS]

    def common_loops(self, a: Op, b: Op) -> list[Op]:
        return [loop for loop in self.loops_around(a) if loop in self.loops_around(b)]

    def may_precede(self, first: Op, second: Op) -> bool:
        """Whether both can run, in this order, without going round a loop."""
        for (outer, region), (other, other_region) in zip(self._nesting[first], self._nesting[second], strict=False):
            if outer is other and outer.name == "scf.if" and region is not other_region:
                return False
        return self._position[first] < self._position[second]

    def conditions(self, op: Op) -> list[Value]:
        """The values that decide whether, and how often, `op` runs."""
        return self._conditions[op]

    def slice(self, values: Iterable[Value], follow: Callable[[Op], list[Value]] | None = None) -> set[Value]:
        """`values` and all that they depend on. With `follow`, only the data, through the operands that it picks."""
        found, pending = set(), list(values)
        while pending:
            value = pending.pop()
            if value not in found:
                found.add(value)
                if follow is None:
                    pending += self._inputs[value] + self._selectors[value]
                else:
                    pending += follow(self._definition[value]) if value in self._definition else self._inputs[value]
        return found

    def definitions(self, values: Iterable[Value]) -> list[Op]:
        """The ops that compute `values`, in program order."""
        ops = {self._definition[value] for value in values if value in self._definition}
        return sorted(ops, key=self._position.__getitem__)

    def _visit(self, region: Region, nesting: Nesting, conditions: list[Value]) -> None:
        branched: list[Value] = []  # blocks come from early returns, so every branch leads forward
        for block in region.blocks:
            if block is not region.entry:
                for argument in block.arguments:
                    self._inputs[argument] += branched
            for op in block.ops:
                self._nesting[op], self._conditions[op] = nesting, conditions
                deciding = self._link(op)
                for inner in op.regions:
                    self._visit(inner, (*nesting, (op, inner)), conditions + deciding)
                if op.name.startswith("cf."):
                    branched = branched + op.operands
                if op.name == "cf.cond_br":
                    conditions = conditions + op.operands[:1]

    def _link(self, op: Op) -> list[Value]:
        """Records the inputs of the op's results and region arguments. Returns what controls its regions."""
        yields = [_yielded(region) for region in op.regions]
        if op.name == "scf.for":
            start, stop, step, *initial = op.operands
            counter, *carried = op.regions[0].entry.arguments
            self._inputs[counter] += [start, step]
            self._copy(carried, initial, *yields)
            self._copy(op.results, carried)
            deciding = [start, stop, step]
        elif op.name == "scf.while":
            (proceed, *forwarded), repeated = yields
            self._copy(op.regions[0].entry.arguments, op.operands, repeated)
            self._copy(op.regions[1].entry.arguments, forwarded)
            self._copy(op.results, forwarded)
            deciding = [proceed]
        elif op.name == "scf.if":
            self._copy(op.results, *yields)
            deciding = op.operands
        else:
            inner_uses = [value for region in op.regions for inner in region.walk() for value in inner.operands]
            for result in op.results:
                self._definition[result] = op
                self._inputs[result] += op.operands + inner_uses
            return []
        for result in op.results:
            self._selectors[result] += deciding
        return deciding

    def _copy(self, targets: list[Value], *alternatives: list[Value]) -> None:
        for sources in alternatives:
            for target, source in zip(targets, sources, strict=True):
                self._inputs[target].append(source)


def _yielded(region: Region) -> list[Value]:
    """An empty `scf.yield` is not printed."""
    ops = region.blocks[-1].ops
    return ops[-1].operands if ops and ops[-1].name in ("scf.yield", "scf.condition") else []
