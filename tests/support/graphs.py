"""The backend's rewrites on their own: no kernel is compiled, and Inductor generates no code."""

import contextlib
import dataclasses
from functools import partial
from unittest import mock

import torch
from torch._inductor import compile_fx, graph
from torch._inductor.fx_passes import post_grad

from torch_bufops import backend, explain_with
from torch_bufops.backend import pipeline
from torch_bufops.backend.dynamo import Editor
from torch_bufops.backend.passes.attention import contest
from torch_bufops.backend.passes.epilogues import fuse_epilogues
from torch_bufops.backend.passes.strips import rewrite as strip_rewrite
from torch_bufops.epilogue.evaluate import evaluate
from torch_bufops.epilogue.rows import parse_rows
from torch_bufops.epilogue.table import GROUP_ROWS
from torch_bufops.epilogue.text import BETWEEN_SPECS
from torch_bufops.kernels.attention.reference import reference
from torch_bufops.kernels.attention.variant import parse_variant
from torch_bufops.kernels.counting_sort import template as sorting
from torch_bufops.kernels.rows.reference import run_reference
from torch_bufops.ops import attention_fused, attention_sparse, fused
from torch_bufops.ops.fused import by_spec, fused_gemm, kernel_arguments
from torch_bufops.ops.losses import steps
from torch_bufops.ops.routing import counting_sort, top_k
from torch_bufops.ops.strips import new_results, run_strips
from torch_bufops.runtime import tuning
from torch_bufops.runtime.dispatch import Dispatcher

from .fp8 import CASTS_BY_DEFINITION, block_scaled
from .groups import as_dense


def _by_definition(operands, *arguments):
    """The fused operator, from the definitions of its specs."""
    return [output for pair in by_spec(kernel_arguments(arguments)[0], operands) for output in _outputs(*pair)]


def _outputs(spec, operands):
    spec, operands, multiply = as_dense(spec, block_scaled(spec, operands))
    count, a = spec.k_segments, operands[0]
    weights = operands[count : count * (1 + spec.n_segments)]
    sums = [
        sum(
            multiply(left.float(), right.float())
            for left, right in zip(operands, weights[j :: spec.n_segments], strict=False)
        )
        for j in range(spec.n_segments)
    ]
    inputs = []
    for kind, tensor in zip(spec.inputs, operands[count + len(weights) :], strict=True):
        sizes = [[size for axis, size in zip(kind.axes, tensor.shape, strict=True) if axis == each] for each in "bmn"]
        inputs.append(tensor.reshape([torch.Size(each).numel() for each in sizes][-a.dim() :]))
    batch, rows, columns = (torch.arange(size) for size in (1, *sums[0].shape)[-3:])
    values = iter(
        evaluate(spec, sums, inputs, [batch.view(-1, 1, 1) if a.dim() == 3 else batch, rows[:, None], columns])
    )
    outputs = [torch.cat([next(values).expand_as(sums[0]) for _ in each.values], -1) for each in spec.outputs]
    picks = {"mn": lambda x: x, "gm": lambda x: x[..., :: spec.span].mT, "gn": lambda x: x[..., ::GROUP_ROWS, :]}
    picks["mp"] = lambda x: x[..., ::2]
    pairs = zip(spec.outputs, outputs, strict=True)
    return [_permuted(kind, each) if kind.parts else picks[kind.axes[-2:]](each).contiguous() for kind, each in pairs]


def _permuted(kind, tensor):
    places = [part.place for part in kind.parts]
    return tensor.reshape(kind.part_sizes(tensor.shape)).movedim(sorted(places), places).contiguous().view(tensor.shape)


class _Interpreter(torch.fx.Interpreter):
    def call_function(self, target, args, kwargs):
        if target is top_k:
            return torch.topk(*args)
        if target in CASTS_BY_DEFINITION:
            return CASTS_BY_DEFINITION[target](*args)
        if target is run_strips:
            results, program = new_results(*args), parse_rows(args[2])
            rows, _ = program.extent_of(each.shape for each in args[0])
            run_reference(program, torch.arange(rows), *args[0], *results)
            return results
        if target is counting_sort:
            return tuple(sorting.reference(*args))
        return _by_definition(*args) if target is fused_gemm else target(*args, **kwargs)


def _interpreted(graphs, module, inputs, **settings):
    """Stands in for Inductor's code generation."""
    with graph.V.set_fake_mode(torch._guards.detect_fake_mode(inputs)):
        compile_fx.view_to_reshape(module)
        if settings.get("is_inference"):
            post_grad.reorder_for_locality(module.graph)
        if passes := torch._inductor.config.post_grad_custom_pre_pass:
            passes(module.graph)
    graphs.append(module)

    def run(arguments):
        with torch.autocast("cpu", enabled=False):
            results = _Interpreter(module).run(*arguments)
        # As in Inductor's code, a view does not notice a write to its base.
        unlinked = {id(each): each.data for each in results if torch.is_tensor(each)}
        unlinked |= {id(each): each for each in arguments}
        return [unlinked.get(id(each), each) for each in results]

    run._boxed_call = True
    return run


def stock_inductor(module, inputs):
    """A backend that is to Inductor what ours is under `rewrites_only`."""
    return compile_fx.compile_fx(module, inputs, inner_compile=partial(_interpreted, []))


@contextlib.contextmanager
def rewrites_only():
    """Inside, the backend interprets its rewritten graphs, and appends each to the list that this yields."""
    graphs = []
    interpreting = partial(compile_fx.compile_fx, inner_compile=partial(_interpreted, graphs))
    with (
        mock.patch("torch_bufops.toolchain.inductor.compile_fx", interpreting),
        mock.patch.object(fuse_epilogues, "compile_in_workers"),
        mock.patch.object(contest, "compile_in_workers"),
        mock.patch.object(strip_rewrite, "compile_in_workers"),
        mock.patch.object(tuning, "choose", return_value="a tiling"),
        torch._functorch.config.patch(enable_autograd_cache=False),
    ):
        yield graphs


@contextlib.contextmanager
def kernels_by_definition():
    """Inside, attention and the loss compute through ATen what their kernels would."""

    def attend(variant, tensors):
        for result, value in zip(tensors.results(), reference(parse_variant(variant), tensors), strict=True):
            result.copy_(value)

    def run(spec, *_):
        return partial(_fill_by_definition, spec)

    with (
        mock.patch.object(attention_fused, "attend", attend),
        mock.patch.object(attention_sparse, "attend", attend),
        mock.patch.object(Dispatcher, "__call__"),  # which leaves a mask's summary, unread, as it was allocated
        mock.patch.object(steps, "limited_kernel", lambda spec, *_: partial(_product_by_definition, spec)),
        mock.patch.object(steps, "row_kernel", lambda program, _: partial(_rows_by_definition, program)),
        mock.patch.object(fused, "kernel_for", run),
    ):
        yield


def _rows_by_definition(program, tokens, count, *tensors):
    if count > 0:
        run_reference(program, tokens, *tensors)


def _product_by_definition(spec, a, b, count, *tensors):
    if count > 0:
        _fill_by_definition(spec, a, b, count, *tensors)


def _fill_by_definition(spec, *tensors):
    for output, value in zip(tensors[spec.operand_count :], _outputs(spec, tensors[: spec.operand_count]), strict=True):
        output[..., : value.shape[-1]] = value


def default_decisions():
    """Inside, the backend simulates without forcing, which no option allows."""
    split = backend.split_options

    def unforced(given):
        ours, theirs = split(given)
        return dataclasses.replace(ours, simulate=True, force=False), theirs

    return mock.patch.object(backend, "split_options", unforced)


def run_dynamo_passes(module, options):
    """Edits Dynamo's graph as the backend does before autograd."""
    editor = Editor(module, allows_outside=False)
    pipeline.run_stage(pipeline.Stage.DYNAMO, editor, options)
    editor.finish()


def rewritten(fn, *args, **options):
    """The report, and the forward and backward graphs after our rewrites."""
    with rewrites_only() as graphs:
        report = explain_with(fn, {"options": {"bufops.simulate": True, **options}}, *args)
    return report, graphs


def specs_of(module):
    """Each fused operator's spec, one statement to a line."""
    calls = module.graph.find_nodes(op="call_function", target=fused_gemm)
    specs = (spec for call in calls for spec in kernel_arguments(call.args)[0].split(BETWEEN_SPECS))
    return "\n\n".join(spec.replace("; ", "\n") for spec in specs)


def programs_in(graph):
    return [parse_rows(call.args[2]) for call in graph.graph.find_nodes(op="call_function", target=run_strips)]


def outline(module):
    """The names of the graph's operators, in order."""
    calls = [node.target for node in module.graph.nodes if node.op == "call_function"]
    return " ".join(getattr(target, "overloadpacket", target).__name__ for target in calls)
