"""A report as one screen of text."""

from __future__ import annotations

import re
import textwrap
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING

from .advice import fix_for
from .sites import Fp8Layer, Site

if TYPE_CHECKING:
    from .explain import Report

WIDTH, HEIGHT = 120, 60
MAX_ITEMS = 3  # in each list
_COLUMNS = ("module", "pass", "matmuls", "FLOPs", "kernel", "gain", "why")
_MODULE_WIDTH = _KERNEL_WIDTH = 40
_LEGEND = "Gain is over the unfused form, whose time is an estimate. report.sites and to_json() list every matmul."


def summary(report: Report) -> str:
    total, fused = max(sum(site.flops for site in report.sites), 1), sum(site.fused for site in report.sites)
    count = len(report.sites)
    head = [f"{report.share:.0%} of matmul and attention FLOPs run on bufops kernels: {fused} of {count} matmuls."]
    if report.was_compiled:
        head.append("The model was compiled already. This is what bufops does with the original.")
    breaks = [f"{source}: {reason}" for source, reason in report.graph_breaks]
    head += _section(f"Graph breaks: {len(breaks) or 'none'}", breaks, always=True)
    head += _section("What you could change:", _suggestions(report, total))
    notes = Counter(map(_without_indices, map(str, (*report.unfused_attention, *report.masks))))
    tail = _section("Attention:", [f"{note} (x{times})" for note, times in notes.items() if note != "unchanged"])
    tail += _fp8_section(report.fp8)
    reasons = _by_weight([(site.reason, site.flops) for site in report.sites if not site.fused])[: 2 * MAX_ITEMS]
    tail = [*(_fitted(f"[{number}] {reason}") for number, reason in enumerate(reasons, 1)), *tail, _LEGEND]
    rows = _rows(report.sites, total, reasons, room=HEIGHT - len(head) - len(tail) - 3)
    return "\n".join([*head, "", *table([_COLUMNS, *rows]), "", *tail] if report.sites else head)


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _section(title: str, items: list[str], always: bool = False) -> list[str]:
    lines = [line for item in items[:MAX_ITEMS] for line in _wrapped(item)]
    more = [f"  and {len(items) - MAX_ITEMS} more"] if len(items) > MAX_ITEMS else []
    return [title, *lines, *more] if items or always else []


def _fp8_section(layers: list[Fp8Layer]) -> list[str]:
    """Equal layers are one row, and the largest errors come first."""
    groups = defaultdict(list)
    for layer in sorted(layers, key=lambda layer: (bool(layer.reason), -(layer.error or 0))):
        groups[layer.reason or _without_indices(layer.module or layer.source)].append(layer)
    lines, kept = [], []
    for name, (first, *others) in groups.items():
        count, place = f" (x{1 + len(others)})" if others else "", first.module or first.source
        if first.reason:
            names = dict.fromkeys(_without_indices(each.module or each.source) for each in (first, *others))
            kept.append(f"  Not in FP8{count}, as {name}: {', '.join(names)}")
        elif first.error is not None:
            worst = f" at most, in {place}" if others else ""
            lines.append(f"  {name}{count}: error {first.error:.1%}{worst}")
    title = f"FP8: {sum(not layer.reason for layer in layers)} of {len(layers)} linear layers. report.fp8 lists each."
    return list(map(_fitted, [title, *lines[: 3 * MAX_ITEMS], *kept[: 2 * MAX_ITEMS]])) if layers else []


def _suggestions(report: Report, total: int) -> list[str]:
    """One for each fix, at the line where it is worth the most."""
    sites = defaultdict(list)
    for site in report.sites:
        sites[fix_for(site.reason)].append(site)
    sites.pop("", None)
    lines = {}
    for fix in _by_weight([(fix, site.flops) for fix, own in sites.items() for site in own]):
        (source, *_), flops = (
            _by_weight([(site.source, site.flops) for site in sites[fix]]),
            sum(site.flops for site in sites[fix]),
        )
        if flops >= total / 100:
            lines[fix] = f"{source or sites[fix][0].module}, {flops / total:.0%} of FLOPs: {fix}"
    notes = [
        *report.unfused_attention,
        *(f"{each.module_path or each.node_name}: {each.reason}" for each in report.masks),
    ]
    for note in filter(fix_for, notes):
        lines.setdefault(fix_for(note), f"{_without_indices(note.partition(': ')[0])}: {fix_for(note)}")
    return list(lines.values())


def _rows(sites: list[Site], total: int, reasons: list[str], room: int) -> list[tuple[str, ...]]:
    """Equal layers are one row. If there are too many, those with the fewest FLOPs are one row too."""
    groups = defaultdict(list)
    for site in sorted(sites, key=lambda site: site.phase != "forward"):
        groups[_without_indices(site.module), site.phase, site.kernel, "" if site.fused else site.reason].append(site)
    ranked = sorted(groups, key=lambda key: -sum(site.flops for site in groups[key]))
    if rest := [site for key in ranked[room - 1 :] if len(ranked) > room for site in groups.pop(key)]:
        groups["(others)", "", "various", ""] = rest
    rows: list[tuple[str, ...]] = []
    for (module, phase, kernel, reason), own in groups.items():
        timed = [(site.fused_us, site.unfused_us) for site in own if site.fused_us and site.unfused_us]
        gain = f"{sum(theirs for _, theirs in timed) / sum(ours for ours, _ in timed):.2f}x" if timed and phase else ""
        share = f"{sum(site.flops for site in own) / total:.1%}"
        why = f"[{reasons.index(reason) + 1}]" if reason in reasons else ""
        module = module if len(module) <= _MODULE_WIDTH else "..." + module[3 - _MODULE_WIDTH :]
        rows.append(
            (module or "-", phase, str(len(own)), share, _fitted(kernel or "unfused", _KERNEL_WIDTH), gain, why)
        )
    return rows


def _by_weight(pairs: list[tuple[str, int]]) -> list[str]:
    weights: Counter[str] = Counter()
    for key, weight in pairs:
        weights[key] += weight
    return [key for key, _ in weights.most_common()]


def _without_indices(text: str) -> str:
    """A path such as "layers.3.mlp" as "layers.*.mlp"."""
    return re.sub(r"(?:^|(?<=[A-Za-z_*]\.))\d+(?=[.:]|$)", "*", text)


def _wrapped(item: str) -> list[str]:
    return textwrap.wrap(item, WIDTH, initial_indent="  ", subsequent_indent="    ", max_lines=2, placeholder="...")


def _fitted(text: str, width: int = WIDTH) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."
