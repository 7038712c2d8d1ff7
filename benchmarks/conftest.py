import collections
from statistics import geometric_mean

import gpu_lock
import pytest
import torch
from harness import Contest, SampleClock, save_ratio

from torch_bufops.kernels.hopper import is_hopper


def pytest_addoption(parser):
    parser.addoption("--save-ratios", action="store_true", help="keep this run's ratios as the card's baseline")
    parser.addoption("--runs", type=int, default=3, help="how often a comparison that misses its target is run in all")
    parser.addoption("--other-triton", help="a folder with another Triton release, to time against the installed one")


def pytest_collection_modifyitems(items):
    for item in items:
        if "contest" in item.fixturenames:
            item.add_marker(pytest.mark.gpu)
            item.add_marker(pytest.mark.benchmark(timer=SampleClock.read))
            if not (torch.cuda.is_available() and is_hopper(torch.device("cuda", 0))):
                item.add_marker(pytest.mark.skip(reason="needs a Hopper GPU"))


@pytest.fixture
def contest(request, benchmark):
    torch.manual_seed(0)
    torch.compiler.reset()
    with gpu_lock.sharing():
        yield Contest(request, benchmark)


def pytest_terminal_summary(terminalreporter, config):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    entries = [(report.head_line, *entry) for report in reports for entry in report.user_properties]
    if entries:
        terminalreporter.section("peer's time over ours")
    ratios = collections.defaultdict(list)
    for name, kind, value in sorted(entries, key=lambda entry: entry[:2]):
        if kind == "note":
            terminalreporter.line(f"{name}: {value}")
        elif kind == "contest":
            result = dict(value)
            card = result.pop("card")
            terminalreporter.line(f"{name}: {describe(**result)}")
            ratios[name.partition("[")[0], card].append(result["ratio"])
            if config.getoption("--save-ratios"):
                save_ratio(card, name, result)
    for (name, card), each in ratios.items():
        summary = f"geometric mean {geometric_mean(each):.3f}, lowest {min(each):.3f}"
        terminalreporter.line(f"{name}, {len(each)} run on {card}: {summary}")


def describe(ratio, target, spread, interval_ms, ms, **details):
    verdict = "met" if ratio >= target else "within spread" if ratio >= target * (1 - spread) else "MISSED"
    times = ", ".join(f"{peer} {1000 * time:.1f}" for peer, time in ms.items())
    more = "".join(f"; {key} {value}" for key, value in details.items())
    return f"{ratio:.3f} (target {target}, {verdict}, spread {spread:.1%}) us: {times}{more}"
