"""What `ray-ckpt launch` adds to a request, and how soon a command answers its first one.

It measures a FastAPI server, or the command after --:

    python -m benchmarks launch --ready /health -- llama-server -m model.gguf --port 28080
"""

import argparse
import http.client
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from benchmarks.shared import Results

BIN = Path(sys.executable).parent
PORT, PUBLISHED = 28080, 28081
APP = """
from fastapi import FastAPI, Response
app, large = FastAPI(), bytes(64 << 20)
@app.get("/health")
async def health(): return "ok"
@app.get("/large")
async def download(): return Response(large)
"""


def connect(port: int) -> http.client.HTTPConnection:
    return http.client.HTTPConnection("127.0.0.1", port)


def get(connection: http.client.HTTPConnection, path: str) -> float:
    began = time.perf_counter()
    connection.request("GET", path)
    with connection.getresponse() as response:
        response.read()
    if response.status != 200:
        raise ConnectionError(f"{path} answered {response.status}")
    return time.perf_counter() - began


@contextmanager
def serving(argv: list[str], port: int, path: str) -> Iterator[float]:
    """Yields the seconds from the command to its first 200."""
    with tempfile.TemporaryFile("w+") as log:
        began = time.perf_counter()
        process = subprocess.Popen(argv, stdout=log, stderr=log)
        try:
            while process.poll() is None:
                with suppress(ConnectionError), closing(connect(port)) as connection:
                    get(connection, path)
                    break
                time.sleep(0.005)
            else:
                log.seek(0)
                raise SystemExit(f"{argv[0]} ended:\n{log.read()}")
            yield time.perf_counter() - began
        finally:
            process.terminate()
            process.wait()


def latencies(path: str, count: int, reuse: bool) -> dict[str, float]:
    """The two ports take turns, so that they meet the same noise."""
    seconds: dict[int, list[float]] = {PORT: [], PUBLISHED: []}
    with ExitStack() as stack:
        connections = {port: stack.enter_context(closing(connect(port))) for port in seconds}
        for _ in range(count):
            for port, connection in connections.items():
                seconds[port].append(get(connection, path))
                if not reuse:
                    connection.close()
    direct, published = (statistics.median(it) * 1000 for it in seconds.values())
    return {"direct_ms": direct, "published_ms": published, "added_ms": published - direct}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "server_words",
        nargs="*",
        metavar="COMMAND",
        help=f"a server on port {PORT}. Default: FastAPI",
    )
    parser.add_argument("--ready", default="/health")
    parser.add_argument("--warmup", type=Path)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--starts", type=int, default=5)


def run(args: argparse.Namespace) -> Results:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as ram, tempfile.TemporaryDirectory() as app:
        os.environ.update(RAY_CKPT_STORE=f"{ram}/store", RAY_CKPT_CACHE_DIR=f"{ram}/cache")
        Path(app, "app.py").write_text(APP)
        uvicorn = [str(BIN / "uvicorn"), "app:app", f"--app-dir={app}", f"--port={PORT}"]
        command = args.server_words or [*uvicorn, "--no-access-log"]
        path = args.ready
        launch = [str(BIN / "ray-ckpt"), "launch", f"--port={PORT}", f"--ready={path}"]
        launch += [f"--warmup={args.warmup}"] if args.warmup else []
        subprocess.run([*launch, "--mode=create", "--", *command], check=True, stdout=sys.stderr)
        restore = [*launch, "--mode=require", f"--listen=127.0.0.1:{PUBLISHED}", "--", *command]

        results: Results = {}
        for name, argv, port in (("plain_s", command, PORT), ("restored_s", restore, PUBLISHED)):
            starts = []
            for _ in range(args.starts):
                with serving(argv, port, path) as seconds:
                    starts.append(seconds)
            results[name] = statistics.median(starts)
        with serving(command, PORT, path), serving(restore, PUBLISHED, path):
            results["kept_connection"] = latencies(path, args.requests, reuse=True)
            results["new_connection"] = latencies(path, args.requests, reuse=False)
            if not args.server_words:
                results["64_MiB"] = latencies("/large", 9, reuse=True)
    return results
