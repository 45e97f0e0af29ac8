"""Draws the README's chart: one panel for each file of results.

    .venv/bin/python benchmarks/chart.py "SGLang, 8B: command to first token=8b.json" \\
        "vLLM, 8B: command to first token=vllm.json" bench-122.json \\
        --caption "H200, snapshots in RAM, median of five restores." -o docs/start.svg

It reads the JSON of `ray-ckpt bench` and of server_start.py. `TITLE=FILE` names a panel.
"""

import argparse
import json
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

OURS = "ray-ckpt"
STOCK = "driver checkpoint + CRIU"
BENCH = {"cold": "cold start", "stock": STOCK, "restored": OURS}
SGLANG = {"cold": "cold start", "warm": "with compile caches", "stock": STOCK, "restore": OURS}


def panel(source: str) -> tuple[str, dict[str, float]]:
    title, _, path = ("", "", source) if Path(source).exists() else source.rpartition("=")
    results: dict[str, Any] = json.loads(Path(path).read_text())
    if "restored" in results:
        about = f"PyTorch, {results['weights'] / 1e9:g} GB of weights: command to first result"
        labels, field = BENCH, "seconds"
    elif "restore" in results:
        about, labels, field = "SGLang: command to first token", SGLANG, "first_token"
    else:
        raise ValueError("it holds no restore")
    bars = {label: results[way][field] for way, label in labels.items() if way in results}
    return title or about, bars


def draw(panels: list[tuple[str, dict[str, float]]], caption: str) -> Figure:
    rows = [len(bars) + 1 for _, bars in panels]
    figure = Figure(figsize=(8, 0.34 * sum(rows) + 0.4), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=[n - 1 for n in rows])
    for axes, (title, bars) in zip(grid.flat, panels, strict=True):
        colours = ["#0b7285" if label == OURS else "#adb5bd" for label in bars]
        drawn = axes.barh(list(bars), list(bars.values()), height=0.7, color=colours)
        axes.bar_label(drawn, [f"{seconds:.3g} s" for seconds in bars.values()], padding=4)
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        axes.set(xlim=(0, 1.1 * max(bars.values())), xticks=[])
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.supxlabel(
        f"{caption} Each panel has its own scale.".strip(), fontsize=9, color="#495057"
    )
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+")
    parser.add_argument("-o", "--output", default="chart.svg", help="an .svg or a .png")
    parser.add_argument("--caption", default="", help="the hardware, and where the snapshot was")
    args = parser.parse_args()
    panels = []
    for source in args.results:
        try:
            panels.append(panel(source))
        except (OSError, ValueError, LookupError, TypeError) as error:
            parser.error(f"Cannot read {source}: {error}")
    with rc_context({"svg.hashsalt": OURS}):  # equal results give an equal file
        undated = {"Date": None} if args.output.endswith(".svg") else {}
        draw(panels, args.caption).savefig(args.output, dpi=160, metadata=undated)


if __name__ == "__main__":
    main()
