"""Redraw the docs' charts from the saved figures: `python benchmarks/chart.py [card]`. It needs the `chart` extra."""

import json
import sys
from pathlib import Path

from harness import curves_file, saved_ratios
from matplotlib import pyplot
from timing import INTERVAL_MS

DOCS = Path(__file__).parents[1] / "docs"
COLOURS = {"Inductor": "tab:blue", "Unmasked": "tab:orange"}


def whole_model(job):
    return {peer: f"test_model[{job}-{peer.lower()}]" for peer in COLOURS}


# For each kind of job, its benchmark against each peer.
KINDS = {
    "Llama-1B, inference": whole_model("llama1b:infer"),
    "Llama-1B, training": whole_model("llama1b:train"),
    "BERT, training": whole_model("bert:train"),
    "ViT, inference": whole_model("vit:infer"),
    "Llama-8B layers, training": whole_model("llama8b_body:train"),
    "The same in FP8, against bf16": {"Unmasked": "test_fp8_model[llama8b_body:train]"},
    "Llama-1B, generate": {"Inductor": "test_generate_with_the_host"},
    "Llama-1B, LoRA": {"Inductor": "test_step[lora]"},
    "Packed pretraining": whole_model("packed:train"),
    "Qwen3-MoE layers, training": whole_model("moe_body:train"),
    "Qwen3-MoE, one token": whole_model("moe:decode1"),
    "Mixtral layer, 512 tokens": {"Inductor": "test_other_layers[mixtral-512-infer]"},
    "Mixtral layer, training": {"Inductor": "test_other_layers[mixtral-32768-train]"},
    "Flux": whole_model("flux:infer"),
    "Flux in FP8, against bf16": {"Inductor": "test_fp8_model[flux:infer]"},
}


def speedup(result):
    return result["ratio"] if result.get("interval_ms") == INTERVAL_MS else None


def memory_share(result):
    """Unlike a time, it does not depend on how the run was timed."""
    peaks = dict(result.get("peak_mb", {}))
    return peaks.pop("bufops") / min(peaks.values()) if peaks else None


def draw_gains(card):
    saved = saved_ratios(card)
    kinds = {
        kind: {peer: saved[test] for peer, test in tests.items() if test in saved} for kind, tests in KINDS.items()
    }
    kinds = {kind: results for kind, results in kinds.items() if any(map(speedup, results.values()))}
    figure, panels = pyplot.subplots(1, 2, figsize=(9, 0.9 + 0.3 * len(kinds)), sharey=True, layout="constrained")
    measures = {"Speed over the peer's: higher is better": speedup, "Peak memory over the peer's": memory_share}
    for panel, (title, measure) in zip(panels, measures.items(), strict=True):
        for row, results in enumerate(kinds.values()):
            values = {peer: value for peer, result in results.items() if (value := measure(result))}
            places = [row + 0.4 * index - 0.2 * (len(values) - 1) for index in range(len(values))]
            bars = panel.barh(places, values.values(), 0.8 / max(len(values), 1.3), color=[*map(COLOURS.get, values)])
            panel.bar_label(bars, fmt="%.2f", padding=3, fontsize=8, bbox={"color": "white", "pad": 0})
        panel.axvline(1, color="black", linewidth=0.8)
        panel.set(
            xlabel=title, xmargin=0.15, yticks=range(len(kinds)), yticklabels=kinds, ylim=(len(kinds) - 0.5, -0.5)
        )
    patches = [pyplot.Rectangle((0, 0), 1, 1, color=colour) for colour in COLOURS.values()]
    labels = f"Against Inductor, on one {card}", "Against Inductor on a model that builds no attention mask"
    figure.legend(patches, labels, loc="outside upper center", ncols=2, frameon=False)
    return figure


def draw_losses(card):
    figure, panel = pyplot.subplots(figsize=(5, 2.5), layout="constrained")
    for index, (name, losses) in enumerate(json.loads(curves_file(card).read_text()).items()):
        panel.plot(losses, label=name, linewidth=3 / 2.2**index)  # they lie on top of each other
    panel.set(xlabel="Step", ylabel="Loss of a small Llama")
    panel.legend()
    return figure


def main(card="NVIDIA H200"):
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": card}  # a small file, and the same one each time
    for name, draw in {"gains": draw_gains, "losses": draw_losses}.items():
        draw(card).savefig(DOCS / f"{name}.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main(*sys.argv[1:])
