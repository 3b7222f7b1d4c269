"""Draws the main table from the points that gpu_all saved. It needs no GPU.

pip install matplotlib
python -m tests.benchmarks.plot points.jsonl docs/performance.svg
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

STYLES = {
    "qlayers": {"color": "#0072b2", "marker": "o", "linewidth": 2, "zorder": 3},
    "Humming": {"color": "#d55e00", "marker": "s", "linewidth": 1.2},
    "torch._scaled_mm": {"color": "#009e73", "marker": "^", "linewidth": 1.2},
    "Marlin": {"color": "#cc79a7", "marker": "v", "linewidth": 1.2},
    "Machete": {"color": "#e69f00", "marker": "D", "linewidth": 1.2},
    "DeepGEMM": {"color": "#000000", "marker": "x", "linewidth": 1.2},
    "CUTLASS": {"color": "#56b4e9", "marker": "P", "linewidth": 1.2},
}


def speedups(points):
    """cuBLAS's time over each contender's, by scheme, contender and token count. A later point wins."""
    times = defaultdict(dict)
    for point in points:
        if point.get("section") == "table" and "microseconds" in point:
            times[point["scheme"], point["contender"], point["tokens"]][point["projection"]] = point[
                "microseconds"
            ]
    curves = defaultdict(lambda: defaultdict(dict))
    for (scheme, contender, tokens), own in times.items():
        cublas = times.get((None, "cuBLAS", tokens), {})
        if scheme and own.keys() == cublas.keys():
            curves[scheme][contender][tokens] = sum(cublas.values()) / sum(own.values())
    return curves


def draw(curves, card):
    figure = Figure(figsize=(2 * max(len(curves), 3), 2.9), layout="constrained")
    (panels,) = figure.subplots(1, len(curves), sharey=True, squeeze=False)
    counts = sorted({tokens for lines in curves.values() for line in lines.values() for tokens in line})
    legend = {}
    for panel, (scheme, lines) in zip(panels, curves.items(), strict=True):
        panel.axhline(1, color="gray", linewidth=0.8, linestyle="--")
        for contender, line in lines.items():
            heights = [line.get(tokens, float("nan")) for tokens in counts]
            (legend[contender],) = panel.plot(heights, markersize=4, **STYLES[contender])
        panel.set_xticks(range(len(counts)), counts)
        panel.set(title=scheme, xlabel="Tokens")
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set(ylabel="Speed over cuBLAS bf16", ylim=(0, None))
    figure.legend(legend.values(), legend, loc="outside lower center", ncols=len(legend), frameon=False)
    figure.suptitle(f"Llama-3-8B's four projections, {card}")
    return figure


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("points", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    points = [json.loads(line) for line in options.points.read_text().splitlines()]
    if not (curves := speedups(points)):
        parser.error(f"{options.points} has no points of the table section")
    card = next(point["card"] for point in reversed(points) if "card" in point)
    # Text stays text, and the same points give the same bytes.
    with matplotlib.rc_context({"font.size": 9, "svg.fonttype": "none", "svg.hashsalt": "qlayers"}):
        draw(curves, card).savefig(options.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
