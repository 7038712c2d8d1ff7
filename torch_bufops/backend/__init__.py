"""The `torch.compile` backend: Inductor, with our rewrites in front of it and inside it."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch.fx import Graph, GraphModule

from ..runtime.cache import digest
from ..toolchain import inductor
from ..toolchain.fingerprint import fingerprint
from ..toolchain.write_order import keep_write_order
from . import lowering
from .dynamo import Editor
from .options import Options, split_options
from .pipeline import Stage, check_skips, run_stage
from .replay import Replayer, input_kinds
from .report.fp8_errors import measuring_errors
from .report.sites import attempt

__all__ = ["bufops", "lowering"]


class _Rewrites(inductor.CustomGraphPass):
    """Runs the user's own passes at this hook, then ours."""

    def __init__(self, stage: Stage, options: Options, users: Any, source: str) -> None:
        # Two spellings that our rewrites make alike must not share a cached backward that can run only once.
        self.stage, self.options, self.source = stage, options, digest(source)
        self.users = list(users) if isinstance(users, (list, tuple)) else [users] if users else []

    def __call__(self, graph: Graph) -> None:
        for each in self.users:
            each(graph)
        run_stage(self.stage, graph, self.options)

    def uuid(self) -> str | None:
        """Part of Inductor's cache key. None turns that cache off, as a user's pass without a uuid does."""
        theirs = [each.uuid() if isinstance(each, inductor.CustomGraphPass) else None for each in self.users]
        key = fingerprint(), self.options, self.source, theirs, inductor.missing_from_cache_keys()
        return None if None in theirs else repr(key)


def bufops(
    module: GraphModule,
    inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    **other_keywords: Any,  # newer releases of torch.compile pass on more, such as `name`
) -> Any:
    ours, theirs = split_options(options or {})
    check_skips(ours)
    patches = inductor.patches_for(mode, theirs)
    ours = replace(ours, fallback_random=inductor.setting("fallback_random", patches))
    for stage, hook in ((Stage.JOINT, inductor.JOINT_HOOK), (Stage.POST_GRAD, inductor.PASS_HOOK)):
        patches[hook] = _Rewrites(stage, ours, inductor.setting(hook, patches), module.code)
    if any(getattr(each, "is_cuda", False) for each in inputs):
        inductor.start_workers(patches)
    else:
        keep_write_order(patches)
    with attempt():
        uses_cuda_graphs = inductor.uses_cuda_graphs(patches)
        editor = Editor(module, allows_outside=not uses_cuda_graphs)  # they would miss its launches
        kinds = input_kinds(module, editor, inputs, ours) if uses_cuda_graphs else None
        run_stage(Stage.DYNAMO, editor, ours)
        complete = editor.finish()
        compiled = inductor.compile_graph(module, inputs, inductor.without_cuda_graphs(patches) if kinds else patches)
        return complete(measuring_errors(Replayer(compiled, kinds) if kinds else compiled, module, editor))


bufops.reset = inductor.reset_cuda_graphs  # type: ignore[attr-defined]
