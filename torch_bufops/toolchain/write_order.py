"""Keep writes in order in Inductor's code for the CPU.

When torch 2.11 reshapes a loop to fuse it, the loop forgets which kernels must run first. It may then overwrite an
input that a matmul has yet to read, or read our kernel's output before that is written.
"""

from functools import partial
from typing import Any

from torch._inductor import custom_graph_pass
from torch._inductor.dependencies import MemoryDep
from torch._inductor.scheduler import SchedulerNode

from .inductor import setting

_HOOK = "_pre_fusion_custom_pass"
_CacheablePass: Any = getattr(custom_graph_pass, "CustomSchedulerPass", custom_graph_pass.CustomGraphPass)


def keep_write_order(patches: dict[str, Any]) -> None:
    guard, users = _Guard(), setting(_HOOK, patches)
    patches[_HOOK] = (lambda nodes: guard(users(nodes))) if users else guard  # a plain function turns the cache off


class _Guard(_CacheablePass):
    def __call__(self, nodes: Any) -> Any:
        for node in nodes:
            if isinstance(node, SchedulerNode):
                vars(node)["recompute_size_and_body"] = partial(_reshape_loop, node)
        return nodes

    def uuid(self) -> str:
        return __name__


def _reshape_loop(node: SchedulerNode, *args: Any, **kwargs: Any) -> None:
    before = node.read_writes.reads
    SchedulerNode.recompute_size_and_body(node, *args, **kwargs)
    node.set_read_writes(node.read_writes.rename(node.mutation_renames))
    for dependency in before:
        if not isinstance(dependency, MemoryDep):
            node.add_fake_dep(dependency)
