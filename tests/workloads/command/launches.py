"""Runs `ray-ckpt launch` as a user does."""

import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

HERE = Path(__file__).parent
BIN = Path(sys.executable).parent


def compile_server(output, *flags):
    subprocess.run(["cc", "-O1", "-o", output, HERE / "server.c", *flags], check=True)
    return output


def uvicorn(port):
    return [BIN / "uvicorn", "app:app", "--port", port, "--log-level", "warning"]


class Launch:
    def __init__(self, *words, prefix=(), **popen):
        self._log = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._is_wrapped = bool(prefix)
        argv = [*prefix, sys.executable, "-P", "-m", "ray_ckpt.cli", "launch", *map(str, words)]
        self.process = subprocess.Popen(argv, stdout=self._log, stderr=self._log, **popen)

    @property
    def log(self):
        return Path(self._log.name).read_text()

    @property
    def origin(self):
        return re.search(r"origin=(\w+)", self.log)[1]

    def __enter__(self):
        deadline = time.monotonic() + 200
        while not (found := re.search(r"(?s)is listening on \S+:(\d+).*origin=", self.log)):
            if self.process.poll() is not None or time.monotonic() > deadline:
                log = self.log
                self.__exit__()
                raise AssertionError(log)
            time.sleep(0.01)
        self.port = int(found[1])
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_):
        if self._is_wrapped and self.process.poll() is None:
            for launcher in psutil.Process(self.process.pid).children():
                launcher.kill()
        self.process.kill()
        self.process.wait()
        print(self.log)
        self._log.close()

    def line(self, host="127.0.0.1"):
        """The words with which server.c answers."""
        with socket.create_connection((host, self.port), 30) as sock, sock.makefile() as reply:
            return reply.read().split()


def finish(*words, **popen):
    """The exit status and the log of a launch that ends by itself."""
    launch = Launch(*words, **popen)
    try:
        return launch.process.wait(200), launch.log
    finally:
        launch.__exit__()
