"""ray-ckpt doctor: can this node take and restore snapshots?"""

import logging

import typer

from ray_ckpt.cli import store_options as common
from ray_ckpt.cli.store_options import AsJson, StorageOptions, Store


def doctor(
    store: Store = None, storage_options: StorageOptions = None, as_json: AsJson = False
) -> None:
    """Check each requirement, then take a tiny snapshot and restore it."""
    from ray_ckpt.cli.checks import run_checks

    logging.getLogger("ray_ckpt").setLevel(logging.ERROR)  # the findings say the same
    findings = []
    with common.opened(store, storage_options) as repository:
        for finding in run_checks(repository):
            findings.append(finding)
            if not as_json:
                print(f"{finding.state:8} {finding.check:16} {finding.detail}", flush=True)
    if as_json:
        common.print_json(findings)
    if any(finding.state == "failed" for finding in findings):
        raise typer.Exit(1)


def register(app: typer.Typer) -> None:
    app.command()(doctor)
