"""The private names of Dynamo, Inductor and the symbolic shapes that the backend uses. The lowering has its own."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import sympy
import torch
import torch._functorch.config
from torch._dispatch.python import enable_python_dispatcher
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile
from torch._inductor.compile_fx import compile_fx, view_to_reshape
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.inductor_prims import force_stride_order as stored_with_strides
from torch._inductor.pattern_matcher import fwd_only
from torch._inductor.utils import get_donated_idxs
from torch._inductor.virtualized import V
from torch._prims_common import suggest_memory_format
from torch.fx import Graph, GraphModule, Node
from torch.fx.node import map_arg
from torch.utils._sympy.functions import FloorDiv

from .origin import inherit_origin

__all__ = ["CustomGraphPass", "FloorDiv", "stored_with_strides", "suggest_memory_format"]

JOINT_HOOK = "joint_custom_pre_pass"
PASS_HOOK = "post_grad_custom_pre_pass"  # sees the forward and the backward graph, and what is saved


def patches_for(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Inductor's settings for `mode` and `options`, checked as `backend="inductor"` checks them."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def setting(name: str, patches: dict[str, Any]) -> Any:
    return patches.get(name, getattr(config, name))


def uses_cuda_graphs(patches: dict[str, Any]) -> bool:
    return patches.get("triton.cudagraphs", config.triton.cudagraphs)


def compile_graph(module: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Any:
    """Unlike a `with config.patch`, these patches reach the backward graph, which is compiled later."""
    return compile_fx(module, inputs, config_patches=patches)


def ready_workers() -> Any:
    """Inductor's pool of compiling processes, once it is up. Asking starts it, as a GPU's graph would."""
    return AsyncCompile.process_pool() if torch.cuda.is_available() and AsyncCompile.use_process_pool() else None


def missing_from_cache_keys() -> tuple[Any, ...]:
    """Without these, a hit can bring a backward that overwrites what a second one needs, or the wrong autocast type."""
    return get_donated_idxs(), torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda")


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees  # slow to import

    reset_cudagraph_trees()


@contextlib.contextmanager
def every_pass_runs() -> Iterator[None]:
    """Compile backward graphs at once, and past the graph caches, which skip the passes on a hit."""
    autograd = torch._functorch.config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True)
    with autograd, config.patch(fx_graph_cache=False, fx_graph_remote_cache=False):
        yield


def expression_of(size: Any) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def hint_of(size: Any) -> int:
    """The value of a size in the call that is being compiled. One that depends on data counts as 1024."""
    size = expression_of(size) if isinstance(size, torch.SymInt) else size
    if isinstance(size, int) or size.is_Integer:
        return int(size)
    hinted = size.xreplace(V.fake_mode.shape_env.backed_var_to_val)
    return int(hinted.xreplace(dict.fromkeys(hinted.free_symbols, sympy.Integer(1024))))


def example_hint(size: Any) -> int:
    """The same for a size in Dynamo's graph, where one that depends on data counts as 0."""
    return (size.node.hint or 0) if isinstance(size, torch.SymInt) else size


def add_dynamo_call(origin: Node, target: Any, first: Node, *args: Any, **kwargs: Any) -> Node:
    """A call of a function, or of a method by name, at the insertion point of Dynamo's graph.

    AOTAutograd's cache accepts a method call only on a node that has an example.
    """
    method = isinstance(target, str)
    node = origin.graph.create_node("call_method" if method else "call_function", target, (first, *args), kwargs)
    inherit_origin(node, origin)
    examples: Any = map_arg(node.args, lambda each: each.meta["example_value"])
    with examples[0].fake_mode, torch.no_grad(), enable_python_dispatcher():
        node.meta["example_value"] = (getattr(torch.Tensor, target) if method else target)(*examples, **kwargs)
    return node


def depends_on_data(size: sympy.Expr) -> bool:
    return any(symbol not in V.fake_mode.shape_env.backed_var_to_val for symbol in size.free_symbols)


def trace_before(node: Node, function: Callable[..., Any], arguments: Sequence[Any]) -> Any:
    """Put the decomposed trace of `function(*arguments)` ahead of `node`, and return the nodes of its results."""
    tensors = [each for each in arguments if isinstance(each, Node)]

    def on_tensors(*given: Any) -> Any:
        remaining = iter(given)
        return function(*(next(remaining) if isinstance(each, Node) else each for each in arguments))

    with V.fake_mode, torch.fx.traceback.preserve_node_meta():  # which keeps the names of decomposed operators
        module = fwd_only(on_tensors, [each.meta["val"] for each in tensors])
    view_to_reshape(module)  # as in the rest of the graph, since Inductor picks its own layouts
    trace = module.graph
    copies: dict[Node, Any] = dict(zip(trace.find_nodes(op="placeholder"), tensors, strict=True))
    with node.graph.inserting_before(node):
        results = node.graph.graph_copy(trace, copies)
    for original, copy in copies.items():
        if original.op != "placeholder":
            inherit_origin(copy, node)
    return results


def inline(node: Node, function: Callable[..., Any]) -> None:
    """Replace `node` by the trace of `function`, which takes the node's positional arguments."""
    results = trace_before(node, function, node.args)
    if isinstance(results, Node):
        node.replace_all_uses_with(results)
    for item in list(node.users):
        item.replace_all_uses_with(results[item.args[1]])
        node.graph.erase_node(item)
    node.graph.erase_node(node)


def returned_tensors(graph: Graph) -> dict[int, Node]:
    """By position, the outputs that the user sees, as against those saved for backward."""
    output: Any = graph.output_node()
    return {index: output.args[0][index] for index in output.meta.get("user_visible_output_idxs", ())}


def expect_strides(graph: Graph, index: int, strides: tuple[int, ...]) -> None:
    """Inductor copies an output whose strides differ from those that it noted before our pass."""
    if noted := graph.output_node().meta.get("original_output_strides"):
        noted[index] = strides
