"""Draws a chart of a comparison: the traffic, then each policy's replicas and waits."""

import os
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from ray_ckpt.errors import ConfigError, Unsupported
from ray_ckpt.serve.autoscaling.simulator.model import Outcome, Request

BINS = 400
FORMATS = (".png", ".svg", ".pdf")


def check_plot(path: str | os.PathLike[str]) -> None:
    """Raise now if the chart cannot be drawn, rather than after a long simulation."""
    if os.path.splitext(path)[1].lower() not in FORMATS:
        raise ConfigError(
            f"--plot is {path}.", fix=f"Give a name that ends in {', '.join(FORMATS)}."
        )
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise ConfigError(f"Cannot write {path}: its folder does not exist.")
    _figure()


def plot(
    path: str | os.PathLike[str],
    requests: Sequence[Request],
    outcomes: Mapping[tuple[str, str], Outcome],
) -> None:
    policies = list(dict.fromkeys(policy for policy, _ in outcomes))
    figure = _figure()
    traffic, *rows, tail = figure.subplots(len(policies) + 2)

    width = max(requests[-1].arrival / BINS, 1)
    counts = Counter(int(request.arrival / width) for request in requests)
    bins = range(max(counts) + 2)
    rates = [counts[index] / width for index in bins[:-1]]
    traffic.stairs(rates, [index * width for index in bins], fill=True, color="0.6")
    traffic.set_ylabel("requests a second")

    for (policy, start), outcome in outcomes.items():
        row = policies.index(policy)
        style = {"color": f"C{row}", "linestyle": ":" if start == "cold" else "-", "linewidth": 1.2}
        label = f"{start}: {outcome.gpu_seconds:,.0f} GPU-seconds"
        rows[row].step(*zip(*outcome.paid, strict=True), where="post", label=label, **style)
        waits = sorted(outcome.waits, reverse=True)
        shares = [(index + 1) / len(waits) for index in range(len(waits))]
        tail.plot(waits, shares, label=f"{policy}, {start}", **style)
    most = max(count for outcome in outcomes.values() for _, count in outcome.paid)
    for policy, axes in zip(policies, rows, strict=True):
        axes.sharex(traffic)
        axes.set(ylabel=f"{policy}\nreplicas", ylim=(0, most + 0.5))
    rows[-1].set_xlabel("seconds")
    tail.set_xscale("symlog", linthresh=1)
    tail.set(yscale="log", xlabel="wait in seconds", ylabel="share that waits\nthis long")
    tail.set_xlim(left=0)
    for axes in (*rows, tail):
        axes.legend(loc="upper left", bbox_to_anchor=(1, 1), fontsize="small", frameon=False)
    try:
        figure.savefig(path)
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error.strerror}.") from error


def _figure() -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise Unsupported("--plot needs matplotlib: pip install 'ray-ckpt[plot]'") from error
    return Figure(figsize=(11, 9), layout="constrained")
