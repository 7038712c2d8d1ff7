"""Imports point down only. So the runtime knows no kernel family, and no epilogue."""

import ast
import importlib.util
from pathlib import Path

import torch_bufops

LAYERS = ["backend", "ops", "kernels", "epilogue", "runtime", "language", "check", "toolchain"]
PACKAGE = Path(torch_bufops.__file__).parent


def imported_layers(path):
    package = ".".join(path.relative_to(PACKAGE.parent).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = "." * node.level + (node.module or "") if isinstance(node, ast.ImportFrom) else ""
            module = importlib.util.resolve_name(prefix, package).split(".") if prefix else []
            names = (module + alias.name.split(".") for alias in node.names)
            yield from (parts[1] for parts in names if parts[0] == PACKAGE.name and len(parts) > 1)


def test_imports_point_down():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)
    edges = {
        (layer, other)
        for layer in LAYERS
        for path in (PACKAGE / layer).rglob("*.py")
        for other in imported_layers(path)
    }
    assert ("backend", "runtime") in edges
    assert [(layer, other) for layer, other in edges if LAYERS.index(other) < LAYERS.index(layer)] == []
