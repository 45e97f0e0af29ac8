"""Injects faults in an order drawn from a seed, then restores many times in a row.

It fails on a wrong answer, a hang, a half-visible snapshot or a leak. It needs root, and touches
only processes, file systems and an S3 server of its own.
"""

import argparse
import itertools
import json
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack, closing
from pathlib import Path
from types import SimpleNamespace

from benchmarks.shared import Results, prepare_local_servers


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--faults", type=int, default=2000)
    parser.add_argument("--gateway", type=int, help="how many of them hit the gateway (a fifth)")
    parser.add_argument("--vllm", type=int, help="how many hit vLLM (one in a hundred)")
    parser.add_argument("--jobs", type=int, default=3, help="runs side by side, which share them")
    parser.add_argument("--restores", type=int, default=200)
    parser.add_argument(
        "--only", default="", help="of the other faults, those with this in their name"
    )
    parser.add_argument("--each", action="store_true", help="list every fault in the results")
    parser.add_argument("--s3-port", type=int, help="of a running server from tests/support/s3.py")
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--job", type=int, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> Results:
    args.gateway = args.faults // 5 if args.gateway is None else args.gateway
    args.vllm = args.faults // 100 if args.vllm is None else args.vllm
    prepare_local_servers()
    if args.inside:
        run_job(args)
        return {}
    return run_jobs(args)


def run_jobs(args: argparse.Namespace) -> Results:
    """Each job has a process of its own, so that its mounts and orphans end with it."""
    from tests.support.s3 import S3Server

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    with ExitStack() as stack:
        port = args.s3_port or stack.enter_context(closing(S3Server())).port
        top, jobs = stack.enter_context(tempfile.TemporaryDirectory(prefix="fault-run-")), []
        for job in range(args.jobs):
            flags = [f"--s3-port={port}", f"--inside={top}/{job}", f"--job={job}"]
            flags.append(f"--output={top}/{job}.json")  # so that no job writes to our --output
            # Linux divides CPU time by session. Each engine has its own, so each job gets one too.
            command = [sys.executable, "-m", "benchmarks", *sys.argv[1:], *flags]
            started = subprocess.Popen(command, stdout=subprocess.DEVNULL, start_new_session=True)
            jobs.append(stack.enter_context(started))
            stack.callback(jobs[-1].kill)
        crashes = [f"job {at} crashed" for at, job in enumerate(jobs) if job.wait()]
        lines = [
            line for path in Path(top).glob("*.jsonl") for line in path.read_text().splitlines()
        ]
    return report(args, list(map(json.loads, lines)), crashes)


def run_job(args: argparse.Namespace) -> None:
    import s3fs

    from tests.faults.gateway_run import GatewayRun
    from tests.faults.run import Run
    from tests.faults.site import Site
    from tests.faults.vllm_run import VllmRun
    from tests.support.s3 import WRITER

    def share(count: int) -> int:
        return len(range(args.job, count, args.jobs))

    endpoint = f"http://127.0.0.1:{args.s3_port}"
    files = s3fs.S3FileSystem(endpoint_url=endpoint, use_listings_cache=False, **WRITER)
    args.inside.mkdir()
    server = SimpleNamespace(fs=files, port=args.s3_port, endpoint=endpoint)
    site = Site(args.inside, server)
    seed = f"{args.seed} {args.job}"
    starts = Run(site, seed)
    records = itertools.chain(
        VllmRun(site, seed).faults(0 if args.job else args.vllm),
        GatewayRun(site, seed).faults(share(args.gateway)),
        starts.faults(share(args.faults - args.gateway - args.vllm), args.only),
    )
    with closing(site), open(f"{args.inside}.jsonl", "w", buffering=1) as results:
        for count, record in enumerate(records, 1):
            print(json.dumps(record), file=results)
            missed = "" if record["struck"] else ", nothing was hit"
            verdict = f"BROKEN: {record['broken']}" if record["broken"] else "ok"
            said = f"{record['fault']}: {record['outcome']}{missed}: {verdict}"
            print(f"{args.job}.{count:<4} {said}", flush=True)
        if broken := starts.restores(share(args.restores)):
            sys.exit(f"BROKEN: restores in a row: {broken}")


def report(args: argparse.Namespace, records: list[Results], crashes: list[str]) -> Results:
    broken = [f"{record['fault']}: {record['broken']}" for record in records if record["broken"]]
    summary = {
        "seed": args.seed,
        "faults": len(records),
        "struck": sum(record["struck"] for record in records),
        "places": Counter(record["fault"].rpartition("(")[2][:-1] for record in records),
        "outcomes": Counter(record["outcome"] for record in records),
        "restores": args.restores,
        "failures": broken + crashes,
    }
    return summary | ({"records": records} if args.each else {})
