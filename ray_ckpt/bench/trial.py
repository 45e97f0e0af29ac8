"""Times one start of a replica, in a new process, and watches how much RAM it takes."""

import json
import os
import select
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import msgspec

from ray_ckpt.errors import CheckpointError, NoRoom, from_plain
from ray_ckpt.node.memory import ram_headroom

_ORIGINS = {"off": "cold", "auto": "captured", "require": "restored"}


class Setup(msgspec.Struct, frozen=True):
    model: str  # "module:Class", with the methods of bench.model.Weights
    size: int
    store: str
    # "ray-ckpt"; "stock" for the driver and CRIU alone; "plain" for a cold start without our
    # allocator library, which is otherwise preloaded into the engine to take over cudaMalloc.
    method: str = "ray-ckpt"
    arguments: tuple[Any, ...] = ()  # for the model's class, after `size`
    private_network: bool = False
    env: dict[str, str] | None = None  # of the timed command, if it is not to have ours
    timeout: float | None = None  # seconds for the start, and for each later request


class Trial:
    """The clock runs from just before the command is executed to its first result."""

    def __init__(self, setup: Setup, mode: str) -> None:
        read, write = os.pipe()
        self._answers = open(read)  # noqa: SIM115 (closed in `close`)
        self._timeout = setup.timeout
        # Without our allocator library, the driver opens an abstract socket, which can only be
        # restored in a private network.
        network = "private" if setup.private_network or setup.method == "stock" else "host"
        arguments = json.dumps([setup.size, *setup.arguments])
        words = [setup.model, arguments, setup.store, mode, network, setup.method, write]
        command = [sys.executable, "-m", "ray_ckpt.bench.replica", *map(str, words)]
        try:
            with _watching_ram() as levels:
                began = time.monotonic()
                try:
                    self._process = subprocess.Popen(
                        command,
                        stdin=subprocess.PIPE,
                        stdout=2,
                        pass_fds=[write],
                        text=True,
                        env=setup.env,
                    )
                finally:
                    os.close(write)
                first = self._receive("restore" if mode == "require" else "first start")
            if first["origin"] != _ORIGINS[mode]:
                kind = NoRoom if first["cause"] == NoRoom.cause else CheckpointError
                raise kind(f"The model was not {_ORIGINS[mode]}: {first['reason']}")
        except BaseException:
            self.close()
            raise
        self.result = first["result"]
        self.tier = first["tier"]
        self.seconds: float = first["answered"] - began
        self.peak_ram = levels[0] - min(levels)
        timings = {k: v for k, v in first["timings"].items() if k not in ("other", "total")}
        self.phases: dict[str, float] = {
            "python and imports": first["imported"] - began,
            **timings,
            "first result": first["answered"] - first["started"],
        }
        counted = sum(seconds for name, seconds in self.phases.items() if "." not in name)
        self.phases["not accounted for"] = self.seconds - counted

    def ask(self, request: str) -> Any:
        """Call a method of the model. "resident" returns the bytes of RAM in use instead.

        "sleep" and "wake" do that with the engine, and return the seconds that it took.
        """
        print(request, file=self._process.stdin, flush=True)
        return self._receive(f"step '{request}'")

    def close(self) -> None:
        if process := getattr(self, "_process", None):
            with suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=60)
            process.kill()
            process.wait()
        self._answers.close()

    def _receive(self, step: str) -> Any:
        if not select.select([self._answers], [], [], self._timeout)[0]:
            self._process.kill()  # its supervisor then exits, which ends all of the engine
            raise CheckpointError(
                f"The {step} did not end within {self._timeout:g} s.",
                fix="Look for Xid errors in `dmesg`. If the node is only slow, raise --timeout.",
            )
        answer = json.loads(self._answers.readline() or "{}")
        if "error" in answer:
            raise from_plain(answer["error"])
        if "value" not in answer:
            raise CheckpointError("The model's process ended; see above.")
        return answer["value"]


@contextmanager
def _watching_ram() -> Iterator[list[int]]:
    """Sample the free RAM. Unlike the size of a process, it reflects what the driver pins."""
    levels, stop = [ram_headroom()], threading.Event()

    def watch() -> None:
        while not stop.wait(0.02):
            levels.append(ram_headroom())

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield levels
    finally:
        stop.set()
        thread.join()
