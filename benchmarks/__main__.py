"""Runs one benchmark, and prints its results as JSON. Its progress goes to standard error.

    scripts/loopback.py .venv/bin/python -m benchmarks NAME [OPTIONS]

`NAME --help` describes a benchmark and its options. docs/benchmarks.md has the current figures.
"""

import argparse
import importlib
import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks import records
from benchmarks.shared import PROJECT

# Each name is that of a module, in the package given here.
PACKAGES = {
    "benchmarks.servers": [
        "server_start",
        "new_node",
        "sleep_wake",
        "vllm_sleep_mode",
        "launch",
        "llama_server",
    ],
    "benchmarks.gateway": [
        "gateway_swap",
        "gateway_turns",
        "gateway_crowd",
        "gateway_simulation",
        "gateway_overhead",
        "gateway_soak",
        "gateway_trace",
    ],
    "benchmarks.gpu": [
        "transfer",
        "loaders",
        "disk",
        "suspend",
        "suspend_often",
        "allocators",
        "packing",
    ],
    "benchmarks.serve": [
        "serve_gpu",
        "serve_overhead",
        "ray_llm",
        "ray_data",
        "spot",
        "autoscaling",
        "autoscaling_live",
    ],
    "benchmarks.store": ["s3", "deploys", "removal_check", "staleness"],
    "benchmarks": ["fault_run", "chart"],
}
MODULES = {name: f"{package}.{name}" for package, names in PACKAGES.items() for name in names}


def _parse(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """The words after -- go to `server_words`, if the benchmark has that argument.

    argparse would refuse them when options stand between them and an earlier positional argument.
    """
    end = words.index("--") if "--" in words else len(words)
    args = parser.parse_args(words[:end])
    if rest := words[end + 1 :]:
        if "server_words" not in args:
            parser.error("this benchmark takes nothing after --")
        args.server_words += rest
    return args


def main() -> int:
    as_written = argparse.RawDescriptionHelpFormatter
    chooser = argparse.ArgumentParser(
        "python -m benchmarks", description=__doc__, formatter_class=as_written
    )
    chooser.add_argument("name", choices=MODULES, metavar="NAME", help=", ".join(MODULES))
    name = chooser.parse_args(sys.argv[1:2]).name
    # Only the chosen module is imported, since each needs libraries that the others do not.
    benchmark = importlib.import_module(MODULES[name])

    parser = argparse.ArgumentParser(
        f"{chooser.prog} {name}", description=benchmark.__doc__, formatter_class=as_written
    )
    benchmark.add_arguments(parser)
    parser.add_argument(
        "--output", type=Path, help="write the results here, with command, hardware and versions"
    )
    args = _parse(parser, sys.argv[2:])
    if args.output and not args.output.parent.is_dir():
        parser.error(f"--output: the folder {args.output.parent} does not exist")
    if (criu := PROJECT / ".tools/criu/bin/criu").exists():
        os.environ.setdefault("RAY_CKPT_CRIU", str(criu))

    with redirect_stdout(sys.stderr):
        results = benchmark.run(args)
    print(json.dumps(results, indent=1))
    if args.output:
        server = getattr(args, "server", None)
        record = records.describe(f"{name}-{server}" if server else name, results)
        records.write(record, args.output)
    return 1 if results.get("failures") else 0


if __name__ == "__main__":
    sys.exit(main())
