"""Give matmuls of few rows their own kernel."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from torch.fx import Graph, Node

from ....kernels.decode.gemm_problem import MAX_ROWS, Folded, Group, suits
from ....kernels.gemm.problem import Problem, tensor_ranges
from ....ops.few_row_gemm import few_row_gemm
from ....ops.fused import by_spec, kernel_arguments
from ....toolchain import inductor
from ....toolchain.sizes import depends_on_data, hint_of
from ...options import Options
from ..fp8.stored_weights import as_stored, stored_dtype
from ..norms import norm_to_fold
from .regions.nodes import MATMULS, SCALED_MMS, aten, bytes_of, example, matmul_operands, matmul_sizes

if TYPE_CHECKING:
    from .candidates import Candidate

_TWO_DIMENSIONAL = (aten.mm.default, aten.addmm.default, aten.mm.dtype, *SCALED_MMS)
SMALLEST_WEIGHT = 2**18  # elements. Fewer take less time than a launch does, however they are read.


def has_few_rows(matmul: Node, options: Options) -> bool:
    """Whether the kernel for few rows is to be tried. It has to win a timing, and is called from Python's wrapper.

    A dynamic number of rows counts as it is in the call that is being compiled.
    """
    sizes, is_plain = matmul_sizes(matmul), matmul.target in _TWO_DIMENSIONAL
    if not is_plain or "few_row_matmuls" in options.skip:
        return False
    if depends_on_data(sizes[0]) or not all(size.is_Integer for size in sizes[1:]):
        return False
    is_allowed = (options.force or not options.deterministic) and not inductor.setting("cpp_wrapper", {})
    is_bound_by_memory = 0 < hint_of(example(matmul).shape[0]) <= MAX_ROWS and sizes[1] * sizes[2] >= SMALLEST_WEIGHT
    return bool(is_allowed and is_bound_by_memory and options.runs_kernels_on(example(matmul).device))


def norms_to_fold(graph: Graph, options: Options) -> set[Node]:
    """The nodes of norms in front of such matmuls. They are left whole, for `fold_around_few_rows` to take."""
    if not _folds_norms(options):
        return set()
    matmuls = (node for node in graph.nodes if node.target in MATMULS and has_few_rows(node, options))
    return {node for matmul in matmuls if (norm := norm_to_fold(matmul_operands(matmul)[0])) for node in norm.nodes}


def norm_bytes(matmul: Node, options: Options) -> int:
    """What the launch of a norm in front would move, which only the kernel for few rows spares."""
    rows = matmul_operands(matmul)[0]
    return 2 * bytes_of(rows) if _folds_norms(options) and norm_to_fold(rows) else 0


def _folds_norms(options: Options) -> bool:
    return {"fold_norms", "fold_around_few_rows"}.isdisjoint(options.skip)


def few_row_group(candidates: Sequence["Candidate"], options: Options) -> Group | None:
    """The launch of these siblings, if the kernel suits them all and one of them is worth it.

    It is timed with early loads, as all but a graph's first will run.
    """
    problems = [each.problem for each in candidates]
    is_static = all(each.policy.dynamic in ("", "m") for each in candidates)
    is_wanted = any(has_few_rows(each.region.matmuls[0], options) for each in candidates)
    if not (is_static and is_wanted and all(map(suits, problems))):
        return None
    problems = list(map(_with_stored_weights, candidates))
    pairs = zip(problems, tensor_ranges(problems), strict=True)
    views = tuple(replace(view, source=own.start + view.source) for each, own in pairs for view in each.views)
    return Group(tuple(each.spec for each in problems), Folded(early=True), views, problems[0].device)


def _with_stored_weights(candidate: "Candidate") -> Problem:
    problem = candidate.problem
    dtype = stored_dtype([candidate.description.feeds[each.source].node for each in problem.b])
    views = (replace(view, dtype=dtype) if dtype and view in problem.b else view for view in problem.views)
    return replace(problem, views=tuple(views))


def use_few_row_kernel(call: Node) -> None:
    """Turn a call of `_fused_gemm` into one of `_few_row_gemm`."""
    text, dynamic, _, timed = kernel_arguments(call.args)
    operands: list[Node] = []
    given: Any = call.args[0]
    for spec, own in by_spec(text, given):
        if stored_dtype(weights := own[1 : spec.first_input]):
            with call.graph.inserting_before(call):
                own[1 : spec.first_input] = map(as_stored, weights)
        operands += own
    call.target, call.args = few_row_gemm, (operands, [], [], text, str(Folded()), dynamic, timed)
