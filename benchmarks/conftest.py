import json

import pytest
import torch
from harness import SAVED, Contest, SampleClock, ratios_file, saved_ratios

from torch_bufops.kernels.hopper import is_hopper


def pytest_addoption(parser):
    parser.addoption("--save-ratios", action="store_true", help="keep this run's ratios as the card's baseline")


def pytest_collection_modifyitems(items):
    for item in items:
        if "contest" in item.fixturenames:
            item.add_marker(pytest.mark.benchmark(timer=SampleClock.read))
            if not (torch.cuda.is_available() and is_hopper(torch.device("cuda", 0))):
                item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture
def contest(request, benchmark):
    torch.manual_seed(0)
    torch.compiler.reset()
    return Contest(request, benchmark)


def pytest_terminal_summary(terminalreporter, config):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    results = {each.head_line: value for each in reports for key, value in each.user_properties if key == "contest"}
    if results:
        terminalreporter.section("peer's time over ours")
    for each in reports:
        for figures in (value for key, value in each.user_properties if key == "note"):
            terminalreporter.line(f"{each.head_line}: {figures}")
    for name, result in results.items():
        card, ratio, target, spread, ms, *_ = result.values()
        verdict = "met" if ratio >= target else "within spread" if ratio >= target * (1 - spread) else "MISSED"
        times = ", ".join(f"{peer} {1000 * time:.1f}" for peer, time in ms.items())
        more = "".join(f"; {key} {value}" for key, value in list(result.items())[5:])
        terminalreporter.line(
            f"{name}: {ratio:.3f} (target {target}, {verdict}, spread {spread:.1%}) us: {times}{more}"
        )
        if config.getoption("--save-ratios"):
            kept = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.4g}"))
            del kept["card"]
            lines = [
                f" {json.dumps(key)}: {json.dumps(value)}"
                for key, value in sorted({**saved_ratios(card), name: kept}.items())
            ]
            SAVED.mkdir(exist_ok=True)
            ratios_file(card).write_text("{\n" + ",\n".join(lines) + "\n}\n")
