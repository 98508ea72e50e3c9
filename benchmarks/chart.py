"""Draws the ratios that `compare.py --json` saved as one bar chart."""

import argparse
import json
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

BAR_STYLES = {  # Okabe and Ito's palette, which color-blind readers can distinguish
    "prompt": ("Prompt", "#0072b2"),
    "generation": ("Generation", "#e69f00"),
    "streams": ("8 streams", "#009e73"),
    "deep-prompt": ("Long prompt", "#56b4e9"),
    "deep-generation": ("Generation after it", "#d55e00"),
}


def draw_chart(ratios: dict[str, dict[str, float]]) -> Figure:
    """Return the bar chart of `ratios`, which is keyed by model and then by workload."""
    row_count = sum(len(bars) + 1 for bars in ratios.values())
    figure = Figure(figsize=(8, 1.1 + 0.22 * row_count), layout="constrained")
    axes = figure.subplots()
    row = 0
    tick_positions = []
    legend = {}
    for bars in ratios.values():
        tick_positions.append(row + (len(bars) - 1) / 2)
        for offset, (workload, ratio) in enumerate(bars.items()):
            label, color = BAR_STYLES[workload]
            legend[label] = axes.barh(row + offset, ratio, height=0.85, color=color)
            axes.bar_label(legend[label], fmt="%.1f×", padding=3)
        row += len(bars) + 1
    axes.axvline(1, color="#333333", linewidth=1, linestyle="--")
    axes.set_yticks(tick_positions, list(ratios))
    axes.invert_yaxis()
    axes.tick_params(left=False)
    axes.margins(x=0.08, y=0.02)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.set_xlabel("ropewalk's tokens a second, as a multiple of llama.cpp's (dashed)")
    figure.legend(legend.values(), legend, loc="outside upper center", ncols=len(legend), frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("reports", metavar="JSON", nargs="+", type=Path, help="later files override earlier ones")
    parser.add_argument("--out", type=Path, required=True, help="the SVG file to write")
    args = parser.parse_args()

    ratios: dict[str, dict[str, float]] = {}
    for report in args.reports:
        for row in json.loads(report.read_text())["rates"]:
            ratios.setdefault(row["model"], {})[row["workload"]] = row["ratio"]
    if not ratios:
        parser.error("the JSON reports contain no rates")
    # Keep text as SVG text, and make the output reproducible.
    matplotlib.rcParams.update({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "ropewalk"})
    draw_chart(ratios).savefig(args.out, metadata={"Date": None})


if __name__ == "__main__":
    main()
