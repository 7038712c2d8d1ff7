"""The private names of Dynamo, Inductor and the symbolic shapes that the backend uses. The lowering has its own."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch._functorch.config
from torch._inductor import config
from torch._inductor.async_compile import AsyncCompile, get_compile_threads
from torch._inductor.compile_fx import compile_fx, view_to_reshape
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.inductor_prims import force_stride_order as stored_with_strides
from torch._inductor.pattern_matcher import fwd_only
from torch._inductor.utils import FORBIDDEN_CUDAGRAPH_OPS, get_donated_idxs
from torch._inductor.virtualized import V
from torch._prims_common import suggest_memory_format
from torch.fx import Graph, GraphModule, Node

from .origin import inherit_origin
from .torch_private import sdpa_settings

__all__ = ["CustomGraphPass", "stored_with_strides", "suggest_memory_format"]

assert_on_device = torch.ops.aten._assert_async.msg

JOINT_HOOK = "joint_custom_pre_pass"
PASS_HOOK = "post_grad_custom_pre_pass"  # sees the forward and the backward graph, and what is saved


def patches_for(mode: str | None, options: dict[str, Any]) -> dict[str, Any]:
    """Inductor's settings for `mode` and `options`, checked as `backend="inductor"` checks them."""
    return torch._TorchCompileInductorWrapper(mode, options, None).config


def setting(name: str, patches: dict[str, Any]) -> Any:
    return patches.get(name, getattr(config, name))


def uses_cuda_graphs(patches: dict[str, Any]) -> bool:
    return patches.get("triton.cudagraphs", config.triton.cudagraphs)


def breaks_cuda_graphs(op: Any) -> bool:
    tags = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output, torch.Tag.cudagraph_unsafe}
    return str(op) in FORBIDDEN_CUDAGRAPH_OPS or not tags.isdisjoint(op.tags)


def without_cuda_graphs(patches: dict[str, Any]) -> dict[str, Any]:
    return patches | {"triton.cudagraphs": False}


def compile_graph(module: GraphModule, inputs: Sequence[Any], patches: dict[str, Any]) -> Any:
    """Unlike a `with config.patch`, these patches reach the backward graph, which is compiled later."""
    return compile_fx(module, inputs, config_patches=patches)


def start_workers(patches: dict[str, Any]) -> None:
    """They take seconds to start, and our first kernels come before Inductor would start them."""
    with config.patch(patches):
        AsyncCompile.wakeup()


def worker_count() -> int:
    return get_compile_threads()


def workers_are_up() -> bool:
    """Inductor's compiling processes. Asking starts them, as a GPU's graph would."""
    return torch.cuda.is_available() and AsyncCompile.use_process_pool()


def worker_pool() -> Any:
    """None if there is none. It takes jobs while it starts."""
    return AsyncCompile.process_pool() if torch.cuda.is_available() and worker_count() > 1 else None


def missing_from_cache_keys() -> tuple[Any, ...]:
    """Without these, a hit can bring another autocast type or SDPA backend, or a backward that runs only once."""
    return get_donated_idxs(), torch.get_autocast_dtype("cpu"), torch.get_autocast_dtype("cuda"), sdpa_settings()[0]


def donated_inputs(graph: Graph) -> set[Node]:
    """Of a backward graph: the saved tensors that nothing else holds, whose memory is freed after their last use."""
    inputs = graph.find_nodes(op="placeholder")
    return {inputs[index] for index in get_donated_idxs() or () if index < len(inputs)}


def reset_cuda_graphs() -> None:
    from torch._inductor.cudagraph_trees import reset_cudagraph_trees  # slow to import

    reset_cudagraph_trees()


@contextlib.contextmanager
def every_pass_runs() -> Iterator[None]:
    """Compile backward graphs at once, and past the graph caches, which skip the passes on a hit."""
    autograd = torch._functorch.config.patch(enable_autograd_cache=False, force_non_lazy_backward_lowering=True)
    with autograd, config.patch(fx_graph_cache=False, fx_graph_remote_cache=False):
        yield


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


def accept_any_strides(node: Node) -> None:
    """For a call of our own operators. Inductor would copy each operand whose strides are no longer eager's."""
    node.meta.pop("eager_input_vals", None)


def run_eagerly(node: Node) -> None:
    """Inductor then calls the operator as it is."""
    node.meta["should_fallback"] = True


def is_in_backward(node: Node) -> bool:
    """For a node of the joint graph."""
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def returned_tensors(graph: Graph) -> dict[int, Node]:
    """By position, the outputs that the user sees, as against those saved for backward."""
    output: Any = graph.output_node()
    return {index: output.args[0][index] for index in output.meta.get("user_visible_output_idxs", ())}


def expect_strides(graph: Graph, index: int, strides: tuple[int, ...]) -> None:
    """Inductor copies an output whose strides differ from those that it noted before our pass."""
    if noted := graph.output_node().meta.get("original_output_strides"):
        noted[index] = strides
