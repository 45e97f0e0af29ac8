"""Makes runs the current results in benchmarks/results/, and redraws docs/start.svg from those.

Each run is a file that a benchmark wrote with --output. It replaces the current results of the same
benchmark and server. Without a run, the chart is only redrawn.
"""

import argparse
import json
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure

from benchmarks import records
from benchmarks.shared import PROJECT, Results

CHART = PROJECT / "docs/start.svg"
PANELS = {"server_start-sglang": "SGLang", "server_start-vllm": "vLLM"}
BARS = {
    "cold": "cold start",
    "warm": "with compile caches",
    "stock": "driver checkpoint + CRIU",
    "restore": "ray-ckpt",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="*", type=Path, metavar="RUN.json")


def run(args: argparse.Namespace) -> Results:
    new = dict(map(_read_run, args.runs))  # all are checked before any is written
    for name, record in new.items():
        records.write(record, records.CURRENT / f"{name}.json")
    current = [json.loads((records.CURRENT / f"{name}.json").read_bytes()) for name in PANELS]
    # With a fixed salt and no date, equal results give an equal file.
    with rc_context({"svg.hashsalt": "ray-ckpt"}):
        _draw(current).savefig(CHART, metadata={"Date": None})
    return {"recorded": list(new), "chart": str(CHART)}


def _read_run(path: Path) -> tuple[str, Results]:
    try:
        record = json.loads(path.read_bytes())
        name = Path(record["name"]).name
        results = record["results"]
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise SystemExit(f"Cannot read {path} ({error!r}). Write it with --output.") from None
    if failures := results.get("failures"):
        raise SystemExit(f"The run in {path} failed, so it is not recorded: {failures}")
    if name in PANELS and not results["first_token"].keys() >= {"cold", "restore"}:
        raise SystemExit(f"The chart needs the steps cold and restore, and {path} lacks one.")
    return name, record


def _draw(current: list[Results]) -> Figure:
    counts = [len(record["results"]["first_token"]) for record in current]
    figure = Figure(figsize=(8, 0.34 * (sum(counts) + len(counts)) + 0.4), layout="constrained")
    panels = figure.subplots(len(current), height_ratios=counts)
    for axes, record in zip(panels, current, strict=True):
        results = record["results"]
        steps = [step for step in BARS if step in results["first_token"]]
        seconds = [results["first_token"][step] for step in steps]
        colours = ["#0b7285" if step == "restore" else "#adb5bd" for step in steps]
        bars = axes.barh([BARS[step] for step in steps], seconds, height=0.7, color=colours)
        axes.bar_label(bars, [f"{value:.3g} s" for value in seconds], padding=4)
        title = f"{PANELS[record['name']]}, {results['model']}: command to first token"
        axes.set_title(title, loc="left", fontsize=11, fontweight="bold")
        axes.set(xlim=(0, 1.1 * max(seconds)), xticks=[])
        axes.invert_yaxis()
        axes.tick_params(length=0)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    caption = " ".join(dict.fromkeys(map(_conditions, current)))
    figure.supxlabel(f"{caption} Each panel has its own scale.", fontsize=9, color="#495057")
    return figure


def _conditions(record: Results) -> str:
    processor = record["hardware"].get("gpu") or record["hardware"]["cpu"]
    version = record["versions"]["ray-ckpt"]
    return f"{processor}, ray-ckpt {version}, median of {record['results']['restores']} restores."
