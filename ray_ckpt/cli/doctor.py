"""ray-ckpt doctor: checks whether this node can capture and restore snapshots."""

from typing import Annotated

import typer

from ray_ckpt.cli import store_options as common
from ray_ckpt.cli.store_options import AsJson, StorageOptions, Store

TIMEOUT_SECONDS = 180
Gpus = Annotated[
    int | None,
    typer.Option(min=2, help="Capture and restore this many ranks with NCCL, each on its own GPU."),
]
Timeout = Annotated[
    int,
    typer.Option(min=1, max=86400, help="With --gpus, the seconds after which a step has hung."),
]


def doctor(
    store: Store = None,
    storage_options: StorageOptions = None,
    gpus: Gpus = None,
    timeout: Timeout = TIMEOUT_SECONDS,
    as_json: AsJson = False,
) -> None:
    """Check each requirement, then put a tiny snapshot in the store, restore it and remove it."""
    from ray_ckpt.cli.checks import run_checks

    results = []
    for result in run_checks(common.store_changes(store, storage_options), gpus, timeout):
        results.append(result)
        if not as_json:
            print(f"{result.state:8} {result.check:16} {result.detail}", flush=True)
    if as_json:
        common.print_json(results)
    if any(result.state == "failed" for result in results):
        raise typer.Exit(1)
