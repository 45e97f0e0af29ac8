"""Runs llama-swap, a proxy that swaps models by ending one server and starting another."""

import argparse
import json
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.servers.process import Server
from benchmarks.shared import Results

PORT = "${PORT}"  # llama-swap puts a free port in its place


def add_argument(parser: argparse.ArgumentParser) -> None:
    help = "time this llama-swap too, with its default settings"
    parser.add_argument("--llama-swap", type=_program, metavar="PROGRAM", help=help)


def _program(name: str) -> str:
    if not (path := shutil.which(name)):
        raise argparse.ArgumentTypeError(f"{name} is not a program")
    return os.path.abspath(path)


def version(program: str) -> str:
    return subprocess.check_output([program, "--version"], text=True).strip()


def model(command: list[str], ready: str, env: dict[str, str]) -> Results:
    """An entry of llama-swap's file. `ready` is a path that answers once the server is up."""
    return {
        "cmd": shlex.join(command),
        "proxy": f"http://127.0.0.1:{PORT}",
        "checkEndpoint": ready,
        "env": [f"{name}={value}" for name, value in env.items()],
    }


@contextmanager
def running(
    program: str, models: dict[str, Results], folder: Path, limit: float
) -> Iterator[Server]:
    file = folder.resolve() / "llama-swap.yaml"
    file.write_text(json.dumps({"healthCheckTimeout": int(limit), "models": models}))
    command = [program, "--config", str(file)]
    address = ("--listen", "127.0.0.1:{port}")
    server = Server(command, dict(os.environ), folder / "llama-swap.log", limit, address)
    try:
        server.first_token("/health", None)
        yield server
    finally:
        server.close()
