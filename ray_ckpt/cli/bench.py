"""ray-ckpt bench: how fast this node restores."""

import importlib.util
import os
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from ray_ckpt.cli.doctor import TIMEOUT_SECONDS, Gpus, Timeout
from ray_ckpt.cli.store_options import AsJson, print_json
from ray_ckpt.errors import ConfigError, Unsupported

_MODEL = "ray_ckpt.bench.model:Weights"


def bench(
    gb: Annotated[
        float | None, typer.Option(help="GB of weights. The default is 12 on a GPU, else 0.5.")
    ] = None,
    runs: Annotated[int, typer.Option(min=1, help="Restores to take the median of.")] = 5,
    stock: Annotated[
        bool, typer.Option(help="Also time, once, the driver's own checkpoint with plain CRIU.")
    ] = True,
    folder: Annotated[
        Path | None,
        typer.Option(
            exists=True,
            file_okay=False,
            writable=True,
            help="A folder for the temporary snapshots. The default is /dev/shm, if they fit.",
        ),
    ] = None,
    gpus: Gpus = None,
    timeout: Timeout = TIMEOUT_SECONDS,
    as_json: AsJson = False,
    model: Annotated[str, typer.Option(hidden=True)] = _MODEL,
) -> None:
    """Time a cold start and restores of a model with random weights, on the GPU if there is one.

    With --gpus, time the capture, restore, sleep and wake of several ranks, and their all-reduce.
    """
    from ray_ckpt.bench import measure, ranks_trial, report
    from ray_ckpt.bench.trial import Setup
    from ray_ckpt.gpu import devices

    if gb is None:
        gb = 12 if devices.facts(os.environ) else 0.5
    if not 0 < gb < 1e4:
        raise ConfigError(f"--gb is {gb:g}.", fix="Give the size of the weights, such as 12.")
    if not gpus and model == _MODEL and not importlib.util.find_spec("torch"):
        raise Unsupported("The benchmark's model needs PyTorch.", fix="Run: pip install torch")
    # A sealed snapshot would be read from the node cache, and could evict real ones there.
    if os.environ.pop("RAY_CKPT_KEY", None):
        print("Ignoring RAY_CKPT_KEY, to time restores straight from the folder", file=sys.stderr)
    size = round(gb * 1e9)
    say = partial(print, file=sys.stderr)
    if gpus:
        results = ranks_trial.run(
            os.environ, gpus, size, runs=runs, timeout=timeout, folder=folder, say=say
        )
    else:
        setup = Setup(model, size, os.path.abspath(folder or measure.default_folder(size)))
        results = measure.measure(setup, runs, stock, say)
    if as_json:
        print_json(results)
    elif gpus:
        report.show_ranks(results)
    else:
        report.show(results)
