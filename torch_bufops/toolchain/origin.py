"""Where in the user's model a node comes from."""

import os
import re
from pathlib import Path
from typing import Any

import torch
from torch.fx import Node

_TORCH = os.path.join(Path(torch.__file__).parent, "")
_ORIGIN = ("stack_trace", "nn_module_stack", "fwd_nn_module_stack", "seq_nr", "custom")
_PLACEMENT = ("recompute", "ac_graph_id", "partitioner_tag")


def inherit_origin(new: Node, old: Node) -> None:
    """Tie `new` to the line and module of `old`."""
    new.meta.update({key: old.meta[key] for key in _ORIGIN if key in old.meta})


def inherit_placement(new: Node, old: Node) -> None:
    """In the joint graph: `new` is on the side of `old`, and a checkpoint saves or recomputes it likewise."""
    new.meta.update({key: old.meta[key] for key in _PLACEMENT if key in old.meta})


def module_path(node: Node) -> str:
    """The path of the module that made `node`, or its forward counterpart. Empty in a plain function."""
    stack = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack")
    if not stack:
        return ""
    source, _ = list(stack.values())[-1]
    # Dynamo names a module by the expression that reaches it, such as L['self']._modules['layers'].
    path = re.sub(r"(?:\._modules)?\[['\"]?([^\]'\"]*)['\"]?\]", r".\1", source)
    return re.sub(r"^[LG]\.((self|fn)(\.|$))?", "", path)


def source_of(node: Node) -> str:
    """The line that made `node`, as "model.py:12", or "" if it is not known."""
    return innermost_line(re.findall(r'File "([^"]+)", line (\d+)', node.meta.get("stack_trace") or ""))


def source_line(node: Node) -> str:
    """The same as " (model.py:12)", to follow a reason."""
    return f" ({source})" if (source := source_of(node)) else ""


def innermost_line(frames: list[tuple[str, Any]]) -> str:
    """Of a stack's files and line numbers. A line inside PyTorch serves only if there is no other."""
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return f"{Path(frames[-1][0]).name}:{frames[-1][1]}" if frames else ""


def mark_reported(node: Node) -> None:
    """The report has its matmuls, and so those of the nodes that it is traced into."""
    node.meta["custom"] = {**node.meta.get("custom", {}), "bufops_reported": True}


def is_reported(node: Node) -> bool:
    return "bufops_reported" in node.meta.get("custom", {})


def leave_note(node: Node, note: str) -> None:
    """For the report. PyTorch hands the entry "custom" on to every node that `node` is traced into."""
    node.meta["custom"] = {**node.meta.get("custom", {}), "bufops": note}


def note_on(node: Node) -> str:
    return node.meta.get("custom", {}).get("bufops", "")


def stream_of(node: Node) -> int | None:
    """The CUDA stream that the user's code chose for `node`, if it chose one."""
    return node.meta.get("custom", {}).get("stream")
