"""Draws reports of compare_peers.py: a panel for each model, with speeds relative to the fastest peer's.

python -m scripts.plot_peers 135M.json 360M.json --out speed.png
"""

import argparse
import statistics
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from scripts.compare_peers import OURS, lead, read_report
from scripts.peers.rows import ROWS

_COLOURS = dict(zip(OURS, ("#1f6feb", "#79c0ff"), strict=True))
_COLOURS |= {
    "llama.cpp": "#57606a",
    "ik_llama.cpp": "#8b949e",
    "OpenVINO": "#bf8700",
    "transformers": "#d0d7de",
}


def draw(axes: Axes, names: list[str], rows: dict[str, Any]) -> None:
    for index, name in enumerate(names):
        speeds = rows[name]["tokens_per_second"] if name in rows else {}
        for offset, (side, rounds) in enumerate(speeds.items()):
            relative, at = lead(speeds, side), index + (offset - (len(speeds) - 1) / 2) * 0.18
            bar = axes.barh(at, relative, 0.17, color=_COLOURS[side], label=side)
            text = f"{statistics.median(rounds):.0f}" + (f"  ({relative:.2f}x)" if side in OURS else "")
            axes.bar_label(bar, [text], padding=3, fontsize=8)
    axes.set_yticks(range(len(names)), [ROWS[name].title for name in names])
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.margins(x=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def _has_a_peer(name: str, row: dict[str, Any]) -> bool:
    return ROWS[name].against is None and any(side not in OURS for side in row.get("ratios", ()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("reports", type=Path, nargs="+", help="reports on one model are joined")
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()

    models: dict[str, dict[str, Any]] = {}
    for report in map(read_report, args.reports):
        rows = {name: row for name, row in report["rows"].items() if _has_a_peer(name, row)}
        models.setdefault(f"{Path(report['model']).name}, {report['threads']} CPU threads", {}).update(rows)
    names = [name for name in ROWS if any(name in rows for rows in models.values())]

    figure = Figure(figsize=(3 + 4 * len(models), 1.4 + 0.8 * len(names)), layout="constrained")
    legend = {}
    panels = figure.subplots(1, len(models), sharey=True, squeeze=False)[0]
    for axes, (title, rows) in zip(panels, models.items(), strict=True):
        draw(axes, names, rows)
        axes.set_title(title, fontsize=10)
        bars, sides = axes.get_legend_handles_labels()
        legend.update(zip(sides, bars, strict=True))
    figure.legend(legend.values(), legend.keys(), loc="outside upper right", ncols=len(legend), frameon=False)
    figure.supxlabel(
        "Speed relative to the fastest peer at its best setting; labels are tokens a second", fontsize=9
    )
    figure.savefig(args.out, dpi=150)


if __name__ == "__main__":
    main()
