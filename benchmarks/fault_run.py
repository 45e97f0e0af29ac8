"""Seeded faults in captures and restores, then restores in a row. Exits 1 if a promise breaks.

    scripts/loopback.py .venv/bin/python benchmarks/fault_run.py

It needs root, and touches only processes, file systems and an S3 server of its own.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(ROOT))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=220)
    parser.add_argument("--restores", type=int, default=200)
    parser.add_argument("--only", default="", help="faults with this in their name")
    parser.add_argument("--json", type=Path, help="write the record of every fault here")
    parser.add_argument("--s3-port", type=int, help="of a running server from tests/support/s3.py")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not os.environ.get("LOOPBACK_ONLY"):
        parser.error("run this through scripts/loopback.py")
    return run(options) if options.inside else prepare(options)


def prepare(options: argparse.Namespace) -> int:
    """The run has a process of its own, so that its mounts and orphans end with it."""
    from tests.support.s3 import S3Server

    if (criu := ROOT / ".tools/criu/bin/criu").exists():
        os.environ.setdefault("RAY_CKPT_CRIU", str(criu))
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    server = None if options.s3_port else S3Server()
    try:
        with tempfile.TemporaryDirectory(prefix="fault-run-") as top:
            port = [f"--s3-port={server.port}"] if server else []
            return subprocess.call([sys.executable, *sys.argv, *port, f"--inside={top}"])
    finally:
        if server:
            server.close()


def run(options: argparse.Namespace) -> int:
    import s3fs

    from tests.faults.run import Run
    from tests.faults.site import Site
    from tests.support.s3 import WRITER, Bucket

    endpoint = f"http://127.0.0.1:{options.s3_port}"
    files = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False, **WRITER)
    bucket = Bucket(SimpleNamespace(fs=files, port=options.s3_port))
    faults = Run(Site(options.inside, bucket), options.seed)
    records: list[dict[str, Any]] = []
    for record in faults.faults(options.faults, options.only):
        records.append(record)
        missed = "" if record["struck"] else ", nothing was hit"
        verdict = f"BROKEN: {record['broken']}" if record["broken"] else "ok"
        print(
            f"{len(records):3} {record['fault']}: {record['outcome']}{missed}: {verdict}",
            flush=True,
        )
    in_a_row = faults.restores(options.restores)
    bucket.close()

    broken = [f"{record['fault']}: {record['broken']}" for record in records if record["broken"]]
    summary = {
        "seed": options.seed,
        "faults": len(records),
        "struck": sum(record["struck"] for record in records),
        "outcomes": Counter(record["outcome"] for record in records),
        "restores": options.restores,
        "broken": broken + ([f"restores in a row: {in_a_row}"] if in_a_row else []),
    }
    print(json.dumps(summary, indent=2))
    if options.json:
        options.json.write_text(json.dumps({**summary, "records": records}, indent=2))
    return 1 if summary["broken"] else 0


if __name__ == "__main__":
    sys.exit(main())
