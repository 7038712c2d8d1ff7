"""See what the backend decides and rewrites, without compiling a kernel or generating Inductor's code."""

import contextlib
from unittest import mock

import torch
from torch._inductor import compile_fx, graph

from torch_bufops import explain_with
from torch_bufops.backend import fuse_epilogues
from torch_bufops.ops.fused import fused_gemm
from torch_bufops.runtime import tuning


@contextlib.contextmanager
def _passes_only(graphs):
    def inner(module, inputs, **settings):
        with graph.V.set_fake_mode(torch._guards.detect_fake_mode(inputs)):
            compile_fx.view_to_reshape(module)
            torch._inductor.config.post_grad_custom_pre_pass(module.graph)
        module.recompile()
        graphs.append(module)
        results = [getattr(each, "meta", {}).get("val") for each in module.graph.output_node().args[0]]

        def placeholder(arguments):
            return [
                torch.empty([int(size) for size in each.shape], dtype=each.dtype) if torch.is_tensor(each) else 2
                for each in results
            ]

        placeholder._boxed_call = True
        return placeholder

    real = compile_fx.compile_fx
    with (
        mock.patch("torch_bufops.backend.inductor.compile_fx", lambda *a, **k: real(*a, inner_compile=inner, **k)),
        mock.patch.object(fuse_epilogues, "compile_all"),
        mock.patch.object(tuning, "choose", return_value="a tiling"),
    ):
        yield


def rewritten(fn, *args, **options):
    """The report, and the forward and backward graphs after our rewrites."""
    graphs = []
    with _passes_only(graphs):
        report = explain_with(fn, {"options": {"bufops.simulate": True, **options}}, *args)
    return report, graphs


def specs_of(module):
    """Each fused operator's spec, one statement to a line."""
    calls = module.graph.find_nodes(op="call_function", target=fused_gemm)
    return "\n\n".join(next(each for each in call.args if isinstance(each, str)).replace("; ", "\n") for call in calls)


def outline(module):
    """The names of the graph's operators, in order."""
    calls = [node.target for node in module.graph.nodes if node.op == "call_function"]
    return " ".join(getattr(target, "overloadpacket", target).__name__ for target in calls)
