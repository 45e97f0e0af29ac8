"""A record is a run's results, with the command, the hardware and the versions that gave them."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import ray_ckpt
from benchmarks.shared import Results

CURRENT = Path(__file__).with_name("results")  # the records behind the manual's GPU figures


def describe(name: str, results: Results) -> Results:
    return {
        "name": name,
        "date": time.strftime("%Y-%m-%d"),
        "command": command(),
        "hardware": _hardware(),
        "versions": _versions(),
        "results": results,
    }


def write(record: Results, path: Path) -> None:
    path.write_text(json.dumps(record, indent=1) + "\n")


def command() -> str:
    """This run's command. Absolute paths mean nothing on another machine, so they become PATH."""
    words = [re.sub(r"(?s)^(--[\w-]+=)?/.*", r"\1PATH", word) for word in sys.argv[1:]]
    return f"python -m benchmarks {shlex.join(words)}"


def _hardware() -> Results:
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    found = {
        "cpu": processor and processor[1],
        "cores": len(os.sched_getaffinity(0)),
        "ram_gib": round(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30),
    }
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--id=0", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        found["gpu"], found["driver"] = (
            subprocess.check_output(query, text=True).strip().rsplit(", ", 1)
        )
    return found


def _versions() -> dict[str, str]:
    found = {"ray-ckpt": ray_ckpt.__version__}
    for package in ("sglang", "vllm", "torch", "ray"):
        with suppress(metadata.PackageNotFoundError):
            found[package] = metadata.version(package)
    return found
