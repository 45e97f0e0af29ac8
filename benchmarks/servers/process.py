"""A server under measurement. Its clock starts just before the command is executed."""

import contextlib
import http.client
import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path
from typing import Any

from benchmarks.shared import wait_for

ON_GPU = os.path.exists("/dev/nvidiactl")
ADMIN_KEY = "benchmark"  # a server that has no key ignores it
_HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"}


class Server:
    """Unless its command names a `port` already, it is given a free one with --host and --port."""

    def __init__(
        self, command: list[str], env: dict[str, str], log: Path, limit: float, port: int = 0
    ) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = port or probe.getsockname()[1]
        address = [] if port else ["--host", "127.0.0.1", "--port", str(self._port)]
        with log.open("wb") as out:
            self._began = time.perf_counter()
            self._process = subprocess.Popen(
                [*command, *address],
                env=env,
                cwd="/",
                stdin=subprocess.DEVNULL,
                stdout=out,
                stderr=out,
            )
        self._deadline = self._began + limit
        self.pid = self._process.pid
        self.url = f"http://127.0.0.1:{self._port}"

    def elapsed(self) -> float:
        return time.perf_counter() - self._began

    def wait_for_exit(self) -> int:
        return self._process.wait(self._left())

    def first_token(self, path: str, body: Any) -> float:
        self.wait_until_listening()
        self.call(path, body)
        return self.elapsed()

    def wait_until_listening(self) -> None:
        while not self._listens():
            if (status := self._process.poll()) is not None:
                raise RuntimeError(f"the server exited with status {status}")
            # Asking more often would take a small host's cores from the server.
            time.sleep(min(self._left(), 0.005 if self.elapsed() < 10 else 0.05))

    def wait_until_healthy(self) -> None:
        """A normal launch answers before its own warm-up is over."""
        while self._send("/health", None)[0] != 200:
            time.sleep(0.05)

    def call(self, path: str, body: Any = None) -> Any:
        status, answer = self._send(path, body)
        if status != 200:
            raise RuntimeError(f"{path} answered {status}: {answer[:300]!r}")
        return json.loads(answer) if answer[:1] in (b"{", b"[") else answer

    def usage(self) -> tuple[int, int]:
        """The MiB of RAM in use on the host, with files in RAM, and the server's descriptors."""
        fields = dict(line.split()[:2] for line in Path("/proc/meminfo").read_text().splitlines())
        descriptors = sum(len(list(Path(f"/proc/{pid}").glob("fd/*"))) for pid in _family(self.pid))
        return (int(fields["AnonPages:"]) + int(fields["Shmem:"])) >> 10, descriptors

    def terminate(self) -> float:
        """Returns how long it took to exit."""
        began = self.elapsed()
        self._process.terminate()
        self.wait_for_exit()
        return self.elapsed() - began

    def close(self) -> None:
        """Returns once every process is gone, and with them their GPU memory."""
        family = _family(self.pid) if self._process.poll() is None else []
        for pid in family:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        wait_for(lambda: all(map(_has_ended, family)), "the server's processes to end", every=0.02)
        self._process.wait()

    def _listens(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    def _send(self, path: str, body: Any) -> tuple[int, bytes]:
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=self._left())
        with contextlib.closing(connection):
            method, data = ("GET", None) if body is None else ("POST", json.dumps(body).encode())
            connection.request(method, path, data, _HEADERS)
            response = connection.getresponse()
            return response.status, response.read()

    def _left(self) -> float:
        if (left := self._deadline - time.perf_counter()) <= 0:
            raise TimeoutError(f"still not done after {self.elapsed():.0f} s")
        return left


def gpu_mib() -> int:
    """In use on the first GPU, or 0 without one."""
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    try:
        return int(subprocess.check_output(query, timeout=20))
    except FileNotFoundError:
        return 0


def wait_for_an_empty_gpu() -> None:
    """The driver takes a moment to free a dead server's memory, which must not be timed."""
    with contextlib.suppress(ValueError, subprocess.SubprocessError):
        for _ in range(20 if ON_GPU else 0):
            time.sleep(0.5)
            if gpu_mib() < 1000:
                break


def _family(pid: int) -> list[int]:
    """A process and all of its descendants."""
    parents = {}
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            parents[int(stat.parent.name)] = int(stat.read_text().rpartition(")")[2].split()[1])
    family = [pid]
    for member in family:
        family += [child for child, parent in parents.items() if parent == member]
    return family


def _has_ended(pid: int) -> bool:
    """A zombie has ended once its other threads have, since they keep its files open."""
    try:
        status = Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return True
    return "\nState:\tZ" in status and "\nThreads:\t1\n" in status
