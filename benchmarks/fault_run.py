"""Seeded faults, then restores in a row. Exits 1 if a promise breaks.

    scripts/loopback.py .venv/bin/python benchmarks/fault_run.py

It needs root, and touches only processes, file systems and an S3 server of its own.
"""

import argparse
import itertools
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=2000)
    parser.add_argument("--gateway", type=int, help="how many of them hit the gateway (a fifth)")
    parser.add_argument("--vllm", type=int, help="how many hit vLLM (one in a hundred)")
    parser.add_argument("--jobs", type=int, default=3, help="runs side by side, which share them")
    parser.add_argument("--restores", type=int, default=200)
    parser.add_argument(
        "--only", default="", help="of the other faults, those with this in their name"
    )
    parser.add_argument("--json", type=Path, help="write the record of every fault here")
    parser.add_argument("--s3-port", type=int, help="of a running server from tests/support/s3.py")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--job", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.gateway = options.faults // 5 if options.gateway is None else options.gateway
    options.vllm = options.faults // 100 if options.vllm is None else options.vllm
    if not os.environ.get("LOOPBACK_ONLY"):
        parser.error("run this through scripts/loopback.py")
    return run(options) if options.inside else prepare(options)


def prepare(options: argparse.Namespace) -> int:
    """Each job has a process of its own, so that its mounts and orphans end with it."""
    from tests.support.s3 import S3Server

    if (criu := ROOT / ".tools/criu/bin/criu").exists():
        os.environ.setdefault("RAY_CKPT_CRIU", str(criu))
    os.environ["PYTHONPATH"] = str(ROOT)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with ExitStack() as stack:
        port = options.s3_port or stack.enter_context(closing(S3Server())).port
        top, jobs = stack.enter_context(tempfile.TemporaryDirectory(prefix="fault-run-")), []
        for job in range(options.jobs):
            flags = [f"--s3-port={port}", f"--inside={top}/{job}", f"--job={job}"]
            # Linux shares the cores by session, and each engine has one of its own.
            started = subprocess.Popen([sys.executable, *sys.argv, *flags], start_new_session=True)
            jobs.append(stack.enter_context(started))
            stack.callback(jobs[-1].kill)
        crashes = [f"job {at} crashed" for at, job in enumerate(jobs) if job.wait()]
        lines = [
            line for path in Path(top).glob("*.jsonl") for line in path.read_text().splitlines()
        ]
    return report(options, list(map(json.loads, lines)), crashes)


def run(options: argparse.Namespace) -> int:
    import s3fs

    from tests.faults.gateway_run import GatewayRun
    from tests.faults.run import Run
    from tests.faults.site import Site
    from tests.faults.vllm_run import VllmRun
    from tests.support.s3 import WRITER

    def share(count: int) -> int:
        return len(range(options.job, count, options.jobs))

    endpoint = f"http://127.0.0.1:{options.s3_port}"
    files = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False, **WRITER)
    options.inside.mkdir()
    server = SimpleNamespace(fs=files, port=options.s3_port, endpoint=endpoint)
    site = Site(options.inside, server)
    seed = f"{options.seed} {options.job}"
    starts = Run(site, seed)
    records = itertools.chain(
        VllmRun(site, seed).faults(0 if options.job else options.vllm),
        GatewayRun(site, seed).faults(share(options.gateway)),
        starts.faults(share(options.faults - options.gateway - options.vllm), options.only),
    )
    with closing(site), open(f"{options.inside}.jsonl", "w", buffering=1) as results:
        for count, record in enumerate(records, 1):
            print(json.dumps(record), file=results)
            missed = "" if record["struck"] else ", nothing was hit"
            verdict = f"BROKEN: {record['broken']}" if record["broken"] else "ok"
            said = f"{record['fault']}: {record['outcome']}{missed}: {verdict}"
            print(f"{options.job}.{count:<4} {said}", flush=True)
        if broken := starts.restores(share(options.restores)):
            sys.exit(f"BROKEN: restores in a row: {broken}")
    return 0


def report(options: argparse.Namespace, records: list[dict[str, Any]], crashes: list[str]) -> int:
    broken = [f"{record['fault']}: {record['broken']}" for record in records if record["broken"]]
    summary = {
        "seed": options.seed,
        "faults": len(records),
        "struck": sum(record["struck"] for record in records),
        "places": Counter(record["fault"].rpartition("(")[2][:-1] for record in records),
        "outcomes": Counter(record["outcome"] for record in records),
        "restores": options.restores,
        "broken": broken + crashes,
    }
    print(json.dumps(summary, indent=2))
    if options.json:
        options.json.write_text(json.dumps({**summary, "records": records}, indent=2))
    return 1 if summary["broken"] else 0


if __name__ == "__main__":
    sys.exit(main())
