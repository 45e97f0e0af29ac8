"""ray-ckpt simulate: what each autoscaling policy would do with a trace."""

import json
import sys
import time
from pathlib import Path
from typing import Annotated, Any

import typer

from ray_ckpt.errors import Unsupported

_PROGRESS_SECONDS = 3
COLUMNS = {
    "policy": ("policy", ""),
    "start": ("start", ""),
    "gpu_seconds": ("GPU-seconds", ",.0f"),
    "wait_p50_s": ("p50 wait s", ".2f"),
    "wait_p99_s": ("p99 wait s", ".2f"),
    "queued_share": ("queued", ".1%"),
    "starts": ("starts", "d"),
}


def _number(text: str, least: float = 0, most: float = 86_400) -> Any:
    """An option with limits. Typer's own `min` and `max` would let NaN through."""

    def check(option: typer.CallbackParam, value: float) -> Any:
        from ray_ckpt.serve.autoscaling.config import check_number

        return check_number(option.opts[0], value, float, least, most)

    return typer.Option(help=text, callback=check)


def simulate(
    trace: Annotated[
        Path, typer.Argument(help="Times and tokens, as CSV or JSON Lines; may be gzipped.")
    ],
    wait_cost: Annotated[
        float, typer.Option(help="GPU-seconds that a second of one request's waiting is worth.")
    ] = 0.1,
    queue_risk: Annotated[
        float, typer.Option(help="Share of requests that the headroom policy may let queue.")
    ] = 0.01,
    ray_target: Annotated[float, _number("Requests per replica for Ray's default.", 0.01)] = 4,
    min_replicas: Annotated[int, _number("Fewest replicas; headroom keeps at least 1.")] = 0,
    max_replicas: Annotated[int, _number("Most replicas.", 1)] = 8,
    initial_replicas: Annotated[
        int | None, typer.Option(help="Replicas running at first.", show_default="1")
    ] = None,
    slots: Annotated[int, _number("Requests that a replica runs at once.", 1)] = 8,
    restore_s: Annotated[float, _number("Seconds for a restore.")] = 2,
    cold_start_s: Annotated[float, _number("Seconds for a cold start.")] = 90,
    ray_start_s: Annotated[float, _number("Seconds that Ray adds to each start.")] = 2,
    base_s: Annotated[float, _number("Seconds that every request takes.")] = 0.05,
    context_tokens_per_s: Annotated[float, _number("Prefill speed.", 0.01, 10**12)] = 20_000,
    generated_token_s: Annotated[float, _number("Seconds for each generated token.")] = 0.02,
    time_unit: Annotated[
        str | None, typer.Option(help="Of numeric times: s, ms, us, ns or days.")
    ] = None,
    full: Annotated[bool, typer.Option("--full", help="Replay all of a long trace.")] = False,
    plot: Annotated[Path | None, typer.Option(help="Write a .png, .svg or .pdf chart.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Replay a trace of requests against ray-ckpt's autoscaling policies and Ray's default."""
    from ray_ckpt.serve.autoscaling.config import NEEDS_RAY
    from ray_ckpt.serve.autoscaling.simulator import plot as chart
    from ray_ckpt.serve.autoscaling.simulator import sampling
    from ray_ckpt.serve.autoscaling.simulator.model import Replicas, Scenario, Service
    from ray_ckpt.serve.autoscaling.simulator.trace import read_trace

    service = Service(
        base_s=base_s,
        context_tokens_per_s=context_tokens_per_s,
        generated_token_s=generated_token_s,
    )
    scenario = Scenario(
        replicas=Replicas(slots=slots, start_s=restore_s, ray_start_s=ray_start_s),
        cold_start_s=cold_start_s,
        min_replicas=min_replicas,
        initial_replicas=initial_replicas,
        max_replicas=max_replicas,
        ray_target=ray_target,
        wait_cost=wait_cost,
        queue_risk=queue_risk,
    )
    progress = _Progress()
    requests = read_trace(trace, service, time_unit, progress)
    if plot:
        chart.check_plot(plot)
    try:
        from ray_ckpt.serve.autoscaling.simulator.comparison import compare
    except ImportError as error:
        raise Unsupported(NEEDS_RAY) from error
    sample = sampling.Sample(requests) if full else sampling.choose(requests)
    outcomes = compare(sample.requests, scenario, sample.until, sample.coarse, progress)

    rows = [
        {"policy": policy, "start": start, **outcome.summary(sample.share, sample.rest_s)}
        for (policy, start), outcome in outcomes.items()
    ]
    seconds = round(requests[-1].arrival, 3)
    if as_json:
        whole = {"requests": len(requests), "seconds": seconds}
        print(json.dumps({**whole, "estimated": sample.coarse, "results": rows}))
    else:
        print(f"{len(requests):,} requests over {seconds:,.0f} s")
        _print_table(rows)
        if sample.coarse:
            print(
                f"Estimated from {len(sample.requests):,} requests, so rare peaks may be missing. "
                "--full replays every request and second."
            )
    if plot:
        chart.plot(plot, sample.requests, outcomes)


class _Progress:
    """Prints a line of progress every few seconds, which suits a log as well as a terminal."""

    def __init__(self) -> None:
        self._last = time.monotonic()

    def __call__(self, step: str, share: float) -> None:
        if (now := time.monotonic()) - self._last >= _PROGRESS_SECONDS:
            self._last = now
            print(f"{step}: {share:.0%}", file=sys.stderr, flush=True)


def _print_table(rows: list[dict[str, Any]]) -> None:
    from rich.console import Console
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for title, spec in COLUMNS.values():
        table.add_column(title, justify="right" if spec else "left")
    for row in rows:
        table.add_row(*(format(row[key], spec) for key, (_, spec) in COLUMNS.items()))
    Console(width=120).print(table)
