"""Private names of PyTorch and Triton stay in `toolchain/`."""

import ast
from pathlib import Path

import pytest

import torch_bufops

PACKAGE = Path(torch_bufops.__file__).parent
PUBLIC_TRITON = ("triton.language", "triton.experimental.gluon")
# Ours, and ATen's operators, whose names are those of their schemas.
OWNERS = {"self", "cls", "operators", "aten"}
NAMED_TUPLE_METHODS = {"_replace", "_fields", "_asdict", "_make"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
            for path in (".".join(filter(None, (getattr(node, "module", None), each.name))) for each in node.names):
                is_tritons = path.startswith("triton.") and not path.startswith(PUBLIC_TRITON)
                if is_tritons or any(map(is_private, path.split("."))):
                    yield path
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value).rpartition(".")[2]
            is_tritons = ast.unparse(node.value) == "triton" and not node.attr.endswith("__")
            if is_tritons or (is_private(node.attr) and owner not in OWNERS and node.attr not in NAMED_TUPLE_METHODS):
                yield ast.unparse(node)


@pytest.mark.parametrize(
    "source",
    ["import torch._dynamo", "from torch import _C", "from triton import knobs", "x._version", "triton.runtime.driver"],
)
def test_the_search_finds_them(source):
    assert list(private_names(source))


def test_none_is_outside_the_toolchain():
    paths = [path for path in PACKAGE.rglob("*.py") if path.relative_to(PACKAGE).parts[0] != "toolchain"]
    assert [(path.name, name) for path in paths for name in private_names(path.read_text())] == []
