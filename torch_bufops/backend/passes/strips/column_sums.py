"""Find the sums down the columns that one pass over the same rows can take, and the work that leads to them."""

import operator
from collections.abc import Iterable, Iterator

from torch.fx import Graph, Node

from ....kernels.strips.template import MAX_SUMMED_COLUMNS
from ....toolchain.sizes import hint_of
from ...options import Options
from ...report.sites import phase_of
from ..epilogues.regions.elementwise import is_elementwise
from ..epilogues.regions.nodes import (
    aten,
    base_of,
    bytes_of,
    consumers,
    example,
    first_input,
    inductor_fuses,
)
from .regions import (
    FLOATS,
    MAX_MEMBERS,
    Region,
    Rows,
    has_one_row_stride,
    is_column_sum,
    multiplies_matrices,
    producer_of,
    readers,
    tensor_inputs,
)
from .rewrite import fuse
from .translation import Fusion, translated

LARGE = 2**21  # elements, below which a kernel takes less time than its launch


def fuse_column_sums(graph: Graph, options: Options) -> None:
    """Inductor takes a norm's backward and one sum in a single pass too, so those stay with it."""
    sums = graph.find_nodes(op="call_function", target=aten.sum.dim_IntList)
    seeds = [each for each in sums if is_column_sum(each) and _suits(first_input(each), options)]
    if len(seeds) > 1 and phase_of(graph) == "backward":
        fuse(graph, _fusions(seeds, options))


def _suits(terms: Node, options: Options) -> bool:
    matrix, rows = example(terms), Rows(terms)
    if not (options.runs_kernels_on(matrix.device) and rows.have_width(2, MAX_SUMMED_COLUMNS)):
        return False
    return hint_of(matrix.numel()) > rows.columns and (options.force or hint_of(matrix.numel()) >= LARGE)


def _fusions(seeds: list[Node], options: Options) -> Iterator[Fusion]:
    stored: set[Node] = set()
    for seed in seeds:
        growth = None if seed in stored else Growth(seed, stored)
        region = growth.region() if growth and len(growth.sums) > 1 else None
        if region and (fusion := translated(region, options)):
            stored.update(region.sums, fusion.outputs)
            yield fusion


def is_stored_anyway(node: Node) -> bool:
    return any(not inductor_fuses(user) for user in consumers(node))


class Growth:
    """Grows a region from one column sum, up to the next matmul. It stops at what earlier regions have `stored`."""

    def __init__(self, seed: Node, stored: set[Node]) -> None:
        self._rows, self._seed, self._stored = Rows(first_input(seed)), seed, stored
        self._next_matmul = seed
        while not (self._next_matmul.op == "output" or multiplies_matrices(self._next_matmul)):
            self._next_matmul = self._next_matmul.next
        self._members: set[Node] = set()
        self._leaves: set[Node] = set()
        tried, pending = {seed}, [seed]
        for node in pending:  # which grows
            new = {each for source in self._admit(node) for each in self._neighbours(source)} - tried
            tried |= new
            pending += sorted(new)
        self.sums = sorted(filter(is_column_sum, self._members))

    def region(self) -> Region | None:
        """None if the kernel would need more memory traffic than Inductor's."""
        reduced = self._rows.after_reductions(self._members)
        members = self._trimmed(self._behind([*self.sums, *reduced]))
        results = [each for each in sorted(members - {*self.sums}) if self._must_store(each, members, each in reduced)]
        matrices = [each for each, axes in self._rows.leaves_of(sorted(members)).items() if axes == "mn"]
        is_flat = all(self._rows.axes(each) == "mn" and example(each).is_contiguous() for each in results)
        is_flat &= all(map(has_one_row_stride, matrices))
        are_floats = all(example(each).dtype in FLOATS for each in results)
        is_free = all(self._is_in_memory(base_of(each)) for each in matrices)
        is_small = sum(map(bytes_of, set(map(base_of, results)))) <= sum(map(bytes_of, matrices))
        if not (matrices and is_flat and are_floats and is_free and is_small):
            return None
        reread = [first_input(each) for each in self.sums if each in reduced]
        return Region("column_sums", self._rows, sorted(members), results, self._next_matmul, self.sums, reread)

    def _admit(self, node: Node) -> set[Node]:
        """Adds `node` and all that it is computed from, unless some of that comes too late. Returns what is new."""
        if node in self._members or not (self._can_compute(node) or self._sums_own_rows(node)):
            return set()
        members, leaves, pending = {node}, set(), [node]
        for member in pending:
            if any(map(is_column_sum, self._members.intersection(member.all_input_nodes))):
                return set()  # such a sum is not known until the kernel ends
            for each in set(tensor_inputs(member)) - members - self._members:
                if self._can_compute(each) and len(members) <= MAX_MEMBERS:
                    members.add(each)
                    pending.append(each)
                else:
                    leaves.add(each)
        new = members | (leaves - self._leaves)
        members, leaves = members | self._members, leaves | self._leaves
        is_late = any(base_of(each) in members or producer_of(each) >= self._next_matmul for each in leaves)
        if is_late or len(members) > MAX_MEMBERS:
            return set()
        self._members, self._leaves = members, leaves
        return new

    def _neighbours(self, node: Node) -> Iterator[Node]:
        """Its users; and for a leaf, the sums of its producer's other results, such as those of Q, K and V."""
        axes = self._rows.axes(node)
        if axes == "mn" or self._rows.is_reduction(node) or (axes == "m" and node in self._members):
            yield from node.users
        if node in self._leaves and axes == "mn" and base_of(node).target is operator.getitem:
            yield from (each for item in producer_of(node).users for each in consumers(item) if is_column_sum(each))

    def _sums_own_rows(self, node: Node) -> bool:
        return is_column_sum(node) and node not in self._stored and self._rows.axes(first_input(node)) == "mn"

    def _can_compute(self, node: Node) -> bool:
        if node in self._stored or not self._rows.can_compute(node):
            return False
        earlier = (user for user in consumers(node) if user < self._seed)
        return not (is_elementwise(node) and any(map(multiplies_matrices, earlier)))  # or it is in memory already

    def _behind(self, nodes: Iterable[Node]) -> set[Node]:
        found = list(nodes)
        seen = set(found)
        for node in found:  # which grows
            new = self._members.intersection(node.all_input_nodes) - seen
            seen |= new
            found += new
        return seen

    def _trimmed(self, members: set[Node]) -> set[Node]:
        """Without the last steps, where Inductor can take them on its way from a tensor that is no larger."""
        for node in sorted(members - {*self.sums}, reverse=True):
            sources = [each for each in tensor_inputs(node) if each in members]
            is_last = members.isdisjoint(node.users) and not is_stored_anyway(node)
            has_one_matrix = list(map(self._rows.axes, sources)) == ["mn"]
            if is_last and has_one_matrix and bytes_of(sources[0]) <= bytes_of(node):
                members.remove(node)
        return members

    def _must_store(self, node: Node, members: set[Node], is_reduced: bool) -> bool:
        """Inductor can compute again what needs no row's sum."""
        if members.issuperset(readers(node)):
            return False
        source = base_of(node)
        return is_reduced or (source in members and self._rows.axes(source) == "mn" and is_stored_anyway(node))

    def _is_in_memory(self, base: Node) -> bool:
        return base in self._stored or not inductor_fuses(base) or is_stored_anyway(base)
