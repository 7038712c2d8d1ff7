"""Time our code against its peers, and hold each ratio to the one saved for this card."""

import json
import re
from pathlib import Path
from statistics import median

import gpu_lock
import timing
import torch

SAVED = Path(__file__).parent / "ratios"
NOISE = 0.035  # the most that one kernel, entered twice in a comparison, has differed from itself


class SampleClock:
    """pytest-benchmark's timer. It advances by the comparison's own samples, so that its tables show device time."""

    now = 0.0

    @classmethod
    def read(cls):
        return cls.now

    @classmethod
    def advance(cls, samples_ms):
        cls.now += next(samples_ms) / 1000


def ratios_file(card):
    return SAVED / (re.sub(r"\W+", "-", card).lower() + ".json")


def curves_file(card):
    return ratios_file(card).with_suffix(".losses.json")


def saved_ratios(card):
    return json.loads(ratios_file(card).read_text()) if ratios_file(card).exists() else {}


def save_ratio(card, name, result):
    """One entry to a line, with four digits, so that the file's history reads well."""
    rounded = json.loads(json.dumps(result), parse_float=lambda text: float(f"{float(text):.4g}"))
    entries = sorted({**saved_ratios(card), name: rounded}.items())
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in entries)
    ratios_file(card).write_text(f"{{\n{lines}\n}}\n")


class Contest:
    """The `contest` fixture. A ratio is a peer's time over ours, so above 1 we are faster."""

    def __init__(self, request, benchmark):
        self.node, self.benchmark = request.node, benchmark
        self.saving = request.config.getoption("--save-ratios")
        self.runs = request.config.getoption("--runs")

    def __call__(self, ours, peers, target, repeats=4, **details):
        """Time functions as CUDA graphs of `repeats` calls. `target` is the ratio wanted against the fastest peer."""
        graphs = {name: timing.graphed(fn, repeats) for name, fn in {"bufops": ours, **peers}.items()}
        return self.measure(graphs, target, repeats=repeats, **details)

    def note(self, figures):
        """Figures that are no ratio of times, for the summary."""
        self.node.user_properties.append(("note", figures))

    def measure(
        self, contenders, target, repeats=1, details=None, clock=timing.device_ms, interval_ms=timing.INTERVAL_MS
    ):
        """Time `contenders`, ours among them as "bufops", as they are.

        A comparison that misses the target or the saved ratio is run `--runs` times in all, and the median counts.
        """
        entered = {**contenders, "again": contenders["bufops"]}
        peers = [name for name in contenders if name != "bufops"]
        card = torch.cuda.get_device_name()
        saved = {} if self.saving else saved_ratios(card).get(self.node.name, {})
        if saved.get("interval_ms") != interval_ms:
            saved = {}  # ratios from intervals of different lengths do not compare

        def ratio_in(run):
            return min(median(run[peer]) for peer in peers) / median(run["bufops"])

        with gpu_lock.alone():
            runs = [timing.interleaved(entered, 0, clock, interval_ms)]
            if ratio_in(runs[0]) < max(target, saved.get("ratio", 0) * (1 - NOISE)):
                runs += [timing.interleaved(entered, seed, clock, interval_ms) for seed in range(1, self.runs)]
        ms = {name: median(median(run[name]) for run in runs) / repeats for name in entered}
        ratio = median(map(ratio_in, runs))
        spread = abs(ms.pop("again") / ms["bufops"] - 1)
        result = {
            "card": card,
            "ratio": ratio,
            "target": target,
            "spread": spread,
            "interval_ms": interval_ms,
            "ms": ms,
        }
        result |= details or {}
        self.node.user_properties.append(("contest", result))
        self.benchmark.extra_info.update(result)
        samples = [sample / repeats for run in runs for sample in run["bufops"]]
        self.benchmark.pedantic(SampleClock.advance, (iter(samples),), rounds=len(samples))
        if saved:
            floor = saved["ratio"] * (1 - max(NOISE, spread))
            assert ratio >= floor, f"the ratio fell from {saved['ratio']:.3f} to {ratio:.3f}"
        return ratio
