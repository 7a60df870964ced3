"""Draw the charts of a comparison from the JSON that `benchmarks.compare` wrote."""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

_OURS, _BEST, _OTHERS = "#1f6fd0", "#6b7280", "#c4c9d1"
# Text stays text, and the same figures give the same file.
_STYLE: Any = {"svg.fonttype": "none", "svg.hashsalt": "", "text.parse_math": False, "font.size": 9}


def draw(document: dict[str, Any], path: Path) -> None:
    panels = document["figures"] + document["int8_figures"]
    columns = min(2, len(panels))
    rows = -(-len(panels) // columns)
    height = 0.7 + 0.24 * max(len(each["servers"]) for each in panels)
    with rc_context(_STYLE):
        figure = Figure(figsize=(5 * columns, 0.4 + height * rows), layout="constrained")
        flags = f", kvrelay with {flags}" if (flags := document.get("serve_flags")) else ""
        figure.suptitle(f"{document['model']} on {document['machine']}{flags}")
        for index, comparison in enumerate(panels):
            bits = 16 if index < len(document["figures"]) else 8
            _draw_panel(figure.add_subplot(rows, columns, index + 1), comparison, bits)
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def _draw_panel(axes: Axes, comparison: dict[str, Any], bits: int) -> None:
    names, spreads = list(comparison["servers"]), list(comparison["servers"].values())
    medians = [each["median"] for each in spreads]
    below = [each["median"] - each["low"] for each in spreads]
    above = [each["high"] - each["median"] for each in spreads]
    colours = [
        _OURS,
        *(_BEST if name == comparison["best_peer"] else _OTHERS for name in names[1:]),
    ]
    bars = axes.barh(names, medians, xerr=[below, above], color=colours, error_kw={"lw": 0.8})
    axes.bar_label(bars, list(map(_label, spreads)), padding=3)
    better = "more" if comparison["figure"].endswith("tokens/s") else "less"
    lead = f": lead {comparison['ratio']:.2f}x" if comparison["ratio"] else ""
    title = f"{comparison['figure']} at {bits} bits ({better} is better){lead}"
    axes.set_title(title, loc="right", fontsize=9, fontweight="bold")
    axes.set(xticks=[], xlim=(0, 1.15 * max(each["high"] for each in spreads)))
    axes.invert_yaxis()
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def _label(spread: dict[str, float]) -> str:
    median = spread["median"]
    return f"{median:,.{1 if median < 100 else 0}f}" + " (one run)" * (spread.get("runs") == 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("chart", type=Path, help="an .svg or .png file to write")
    args = parser.parse_args()
    draw(json.loads(args.results.read_bytes()), args.chart)


if __name__ == "__main__":
    main()
