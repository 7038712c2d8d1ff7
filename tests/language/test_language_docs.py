import re
import runpy
from pathlib import Path

import torch_bufops.language as bl

DOCS = Path(__file__).parents[2] / "docs"


def run_page(name, folder, device):
    """Runs the page's code blocks as one script, which holds its own assertions. Returns its variables."""
    code = "\n\n".join(re.findall(r"```python\n(.*?)```", (DOCS / name).read_text(), re.DOTALL))
    script = folder / "page.py"
    script.write_text(code.replace("torch.cuda.is_available()", str(device == "cuda")))
    return runpy.run_path(str(script))


def test_the_tutorial_runs(tmp_path, device):
    assert run_page("tutorial.md", tmp_path, device)["c"].device.type == device


def test_the_reference_runs(tmp_path):
    assert {"views", "transpose", "broadcast"} <= set(run_page("language.md", tmp_path, "cpu"))


def test_the_reference_covers_every_name():
    text = (DOCS / "language.md").read_text()
    assert [name for name in bl.__all__ if not re.search(rf"`(bl\.)?{name}\b", text)] == []
