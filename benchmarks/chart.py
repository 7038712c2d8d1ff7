"""Redraw docs/models.svg from the saved figures: `python benchmarks/chart.py [card]`. It needs the `chart` extra."""

import json
import re
import sys
from pathlib import Path

from harness import curves_file, saved_ratios
from matplotlib import pyplot
from timing import TURN_MS


def main(card="NVIDIA H200"):
    found = ((re.fullmatch(r"test_model\[(.+)-(\w+)\]", name), each) for name, each in saved_ratios(card).items())
    bars = sorted((match[2], match[1], each["ratio"]) for match, each in found if match and each["turn_ms"] == TURN_MS)[
        ::-1
    ]
    curves = json.loads(curves_file(card).read_text()) if curves_file(card).exists() else {}
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": card}  # a small file, and the same one each time
    size = (7 + 4 * bool(curves), 1.2 + 0.3 * len(bars))
    figure, (panels,) = pyplot.subplots(1, 1 + bool(curves), figsize=size, squeeze=False, layout="constrained")
    labels, ratios = [f"{row} / {peer}" for peer, row, _ in bars], [ratio for *_, ratio in bars]
    drawn = panels[0].barh(labels, ratios, color=["tab:blue" if ratio >= 1 else "tab:red" for ratio in ratios])
    panels[0].bar_label(drawn, fmt="%.2f", padding=3)
    panels[0].axvline(1, color="black", linewidth=0.8)
    panels[0].set(xlabel=f"The peer's step time over ours, {card}", xmargin=0.15)
    for index, (name, losses) in enumerate(curves.items()):
        panels[1].plot(losses, label=name, linewidth=3 / 2.2**index)  # they lie on top of each other
        panels[1].set(xlabel="Step", ylabel="Loss of a small Llama")
        panels[1].legend()
    figure.savefig(Path(__file__).parents[1] / "docs" / "models.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
