"""Shows the results of `ray-ckpt bench` as tables."""

from collections.abc import Callable
from typing import Any

from rich.console import Console
from rich.table import Table

from ray_ckpt.sizes import show_size

_COLUMNS = {"cold": "cold start", "stock": "stock driver + CRIU", "restored": "ray-ckpt"}
_ROWS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "seconds": ("command to first result", "{:.2f} s".format),
    "snapshot": ("snapshot", show_size),
    "tier": ("read from", str),
    "transfer_rate": ("transfer to the GPU, checked", lambda rate: f"{rate / 1e9:.1f} GB/s"),
    "capture_rate": ("transfer from the GPU", lambda rate: f"{rate / 1e9:.1f} GB/s"),
    "stored_share": ("stored size of GPU memory", "{:.1%}".format),
    "extra_host_memory": ("peak RAM beyond files and process", show_size),
    "gpu_memory": ("GPU memory in use", show_size),
    "inference_seconds": ("one inference", lambda seconds: f"{seconds * 1000:.2f} ms"),
    "allocates_and_frees": ("new allocations and frees", lambda works: "work" if works else "FAIL"),
    "gpu_memory_after_shutdown": ("GPU memory after shutdown", show_size),
}


def show(results: dict[str, Any]) -> None:
    console = Console(highlight=False, markup=False)
    console.print(", ".join(f"{name} {value}" for name, value in results["host"].items()))
    size, runs = results["weights"] / 1e9, results["runs"]
    console.print(f"{size:g} GB of weights. ray-ckpt: median of {runs}. The others: one run.\n")
    ways = [way for way in _COLUMNS if way in results]
    table = Table("", *(_COLUMNS[way] for way in ways), box=None)
    for name, (label, text) in _ROWS.items():
        cells = [text(results[way][name]) if name in results[way] else "" for way in ways]
        if any(cells):
            table.add_row(label, *cells)
    console.print(table, "")

    _show_phases(console, results["restored"]["phases"])

    if "speedup" in results:
        console.print(f"The restore is {results['speedup']:.1f} times as fast as the stock way.")
    if "stock_skipped" in results:
        console.print(f"The stock way was not measured. {results['stock_skipped']}")
    if "share_of_link" in results:
        console.print(
            f"The transfer reaches {results['share_of_link']:.0%} of the pinned-copy rate, "
            f"{results['pinned_copy_rate'] / 1e9:.1f} GB/s."
        )


def show_ranks(results: dict[str, Any]) -> None:
    """Show the results of `ray-ckpt bench --gpus N`."""
    console = Console(highlight=False, markup=False)
    for name, value in results["host"].items():
        console.print(f"{name}: {value}", soft_wrap=True)
    console.print(
        f"\n{results['ranks']} ranks with {results['weights'] / 1e9:g} GB of weights in all. "
        f"The restore is the median of {results['runs']}.\n"
    )
    times = Table("step", "seconds", box=None)
    for step, seconds in results["seconds"].items():
        times.add_row(step, f"{seconds:.2f}")
    console.print(times, "")
    size = show_size(results["all_reduce_bytes"])
    rates = Table(f"all-reduce of {size}", "bus bandwidth", box=None)
    for moment, rate in results["bus_bandwidth"].items():
        rates.add_row(moment, f"{rate / 1e9:.1f} GB/s")
    console.print(rates, "")
    _show_phases(console, results["phases"])
    console.print("Every sum was right, also in a CUDA graph.")


def _show_phases(console: Console, seconds: dict[str, float]) -> None:
    phases = Table("phase of the restore", "seconds", box=None)
    for name in sorted(seconds, key=lambda name: "." in name):
        phases.add_row(name, f"{seconds[name]:.3f}")
    console.print(phases)
    console.print("Names with a dot are parts of a phase, or run beside the others.\n")
