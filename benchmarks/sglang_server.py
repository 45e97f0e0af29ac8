"""A server under measurement. Its clock starts just before the command is executed."""

import contextlib
import http.client
import json
import os
import random
import select
import signal
import socket
import subprocess
import time
from pathlib import Path
from typing import Any

_FLUSH = "/flush_cache?timeout=10"


class Server:
    def __init__(self, command: list[str], env: dict[str, str], log: Path, limit: float) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        with log.open("wb") as out:
            self._began = time.perf_counter()
            self._process = subprocess.Popen(
                [*command, "--host", "127.0.0.1", "--port", str(self._port)],
                env=env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
            )
        self._deadline = self._began + limit

    def elapsed(self) -> float:
        return time.perf_counter() - self._began

    def wait_for_exit(self) -> int:
        return self._process.wait(self._left())

    def first_token(self) -> float:
        while not self._listens():
            if (status := self._process.poll()) is not None:
                raise RuntimeError(f"the server exited with status {status}")
            # Asking more often would take a small host's cores from the server.
            time.sleep(min(self._left(), 0.005 if self.elapsed() < 10 else 0.05))
        self.call("/generate", {"text": "The capital of France is", "sampling_params": _greedy(1)})
        return self.elapsed()

    def wait_until_healthy(self) -> None:
        """A normal launch answers before its own warm-up is over."""
        while self._send("/health", None)[0] != 200:
            time.sleep(0.2)

    def sample(self, tokens: int) -> list[list[list[float]]]:
        """For each of four prompts, the log-probability and id of each greedy token."""
        self.call(_FLUSH)
        rows = self._generate(_prompts(4, 24), tokens, return_logprob=True)
        return [[item[:2] for item in row["meta_info"]["output_token_logprobs"]] for row in rows]

    def throughput(self, batch: int, prompt: int, tokens: int) -> float:
        """Generated tokens a second."""
        prompts = _prompts(batch, prompt)
        self.call(_FLUSH)
        began = time.perf_counter()
        rows = self._generate(prompts, tokens)
        seconds = time.perf_counter() - began
        return float(sum(row["meta_info"]["completion_tokens"] for row in rows) / seconds)

    def call(self, path: str, body: Any = None) -> Any:
        status, answer = self._send(path, body)
        if status != 200:
            raise RuntimeError(f"{path} answered {status}: {answer[:300]!r}")
        return json.loads(answer) if answer[:1] in (b"{", b"[") else answer

    def close(self) -> None:
        """Returns once every process is gone, and with them their GPU memory."""
        handles = []
        for pid in _family(self._process.pid) if self._process.poll() is None else []:
            with contextlib.suppress(ProcessLookupError):
                handles.append(os.pidfd_open(pid))
        for handle in handles:
            with contextlib.suppress(ProcessLookupError):
                signal.pidfd_send_signal(handle, signal.SIGKILL)
        for handle in handles:
            select.select([handle], [], [], 30)
            os.close(handle)
        self._process.wait()

    def _listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    def _generate(self, prompts: list[list[int]], tokens: int, **more: Any) -> Any:
        # Token ids travel as one batch, so that two servers compute exactly the same.
        body = {"input_ids": prompts, "sampling_params": _greedy(tokens), **more}
        return self.call("/generate", body)

    def _send(self, path: str, body: Any) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=self._left())
        with contextlib.closing(connection):
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
            connection.request(method, path, data, {"Content-Type": "application/json"})
            response = connection.getresponse()
            return response.status, response.read()

    def _left(self) -> float:
        if (left := self._deadline - time.perf_counter()) <= 0:
            raise TimeoutError(f"still not done after {self.elapsed():.0f} s")
        return left


def wait_for_an_empty_gpu() -> None:
    """The driver frees a dead server's memory in its own time, which is no part of a start."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
        for _ in range(20):
            time.sleep(0.5)
            if int(subprocess.check_output(query, timeout=20)) < 1000:
                break


def _greedy(tokens: int) -> dict[str, Any]:
    return {"temperature": 0, "max_new_tokens": tokens, "ignore_eos": True}


def _prompts(count: int, length: int) -> list[list[int]]:
    draw = random.Random(0)
    return [[draw.randrange(200, 20000) for _ in range(length)] for _ in range(count)]


def _family(pid: int) -> list[int]:
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family
