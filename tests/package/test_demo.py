import runpy
from pathlib import Path

import torch
from support.kernels import kernels_run


def test_demo_checks_itself_and_says_what_it_measured(capsys):
    with kernels_run("cuda" if torch.cuda.is_available() else "cpu") as names:
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / "demo.py"), run_name="__main__")
    printed = capsys.readouterr().out
    assert "bufops_addmm_gelu" in names and "bufops_addmm_gelu" in printed
    assert "One forward pass on" in printed or "no time was measured" in printed
