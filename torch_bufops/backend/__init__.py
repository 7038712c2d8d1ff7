"""The `torch.compile` backend: Inductor, with our rewrites in front of it and inside it."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch.fx import Graph, GraphModule

from ..toolchain.fingerprint import fingerprint
from . import fuse_epilogues, inductor, lowering, move_norm_scales, patches_as_matmuls
from .attention import fuse_attention
from .inline_ops import inline_ops
from .loss import account_for_losses, detach_returned_logits, fuse_losses
from .masks import recover_masks
from .options import Options, split_options
from .sites import current_record
from .tables import store_tables
from .write_order import keep_write_order

__all__ = ["bufops", "lowering"]


class _Rewrites(inductor.CustomGraphPass):
    """Runs the user's own passes at this hook, then ours."""

    def __init__(self, options: Options, users: Any) -> None:
        self.options = options
        self.users = list(users) if isinstance(users, (list, tuple)) else [users] if users else []

    def __call__(self, graph: Graph) -> None:
        for each in self.users:
            each(graph)
        inline_ops(graph)
        account_for_losses(graph, self.options)
        if "fuse_epilogues" not in self.options.skip:
            if "patches_as_matmuls" not in self.options.skip:
                patches_as_matmuls.rewrite(graph, self.options)
            if "move_norm_scales" not in self.options.skip:
                move_norm_scales.rewrite(graph, self.options)
            fuse_epilogues.rewrite(graph, self.options)
            store_tables(graph, self.options)

    def uuid(self) -> str | None:
        """Part of Inductor's cache key. None turns that cache off, as a user's pass without a uuid does."""
        theirs = [each.uuid() if isinstance(each, inductor.CustomGraphPass) else None for each in self.users]
        return (
            None if None in theirs else repr((fingerprint(), self.options, theirs, inductor.missing_from_cache_keys()))
        )


def bufops(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    **other_keywords: Any,  # newer releases of torch.compile pass on more, such as `name`
) -> Any:
    ours, theirs = split_options(options or {})
    patches = inductor.patches_for(mode, theirs)
    patches[inductor.PASS_HOOK] = _Rewrites(ours, inductor.setting(inductor.PASS_HOOK, patches))
    if not any(getattr(each, "is_cuda", False) for each in inputs):
        keep_write_order(patches)
    if "recover_masks" not in ours.skip:
        current_record().masks += recover_masks(module)
    fuse_attention(module, ours)  # even when skipped, it keeps attention away from faults in PyTorch
    complete = None
    if "fuse_losses" not in ours.skip:
        fuse_losses(module, ours)
        if not inductor.uses_cuda_graphs(patches):  # which would miss the launches outside the graph
            complete = detach_returned_logits(module, ours)
    compiled = inductor.compile_graph(module, inputs, patches)
    return complete(compiled) if complete else compiled


bufops.reset = inductor.reset_cuda_graphs  # type: ignore[attr-defined]
