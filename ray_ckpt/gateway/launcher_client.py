"""The gateway's handle on the process that owns one server.

Each server has such a process, since it may need its own variables and its own Python.
"""

from __future__ import annotations

import os
import secrets
import select
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING

import msgspec

from ray_ckpt.errors import CheckpointError, ConfigError, EngineDied
from ray_ckpt.gateway.keys import ADMIN_VARIABLE, CLIENT_VARIABLE
from ray_ckpt.gateway.output import RecentOutput
from ray_ckpt.gpu.sizes import Sizes
from ray_ckpt.gpu.sleep_plan import SleepPlan
from ray_ckpt.lifecycle.info import CheckpointInfo
from ray_ckpt.node import libc
from ray_ckpt.pool.member import Member
from ray_ckpt.rpc import calls
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.channel import Channel, close_all
from ray_ckpt.rpc.peer import Args, T
from ray_ckpt.workloads.server.spec import ServerSpec

if TYPE_CHECKING:
    from ray_ckpt.gateway.launcher.main import Owner as Owner
else:
    Owner = calls.Unimported("ray_ckpt.gateway.launcher.main").Owner

# The gateway has drained its requests, but the server may still be ending abandoned ones.
_DRAIN_SECONDS = 30
_STOP_SECONDS = 150
_START_SECONDS = 3600  # a start that hangs keeps its GPU from every other model
_YEARS = 1e8  # in seconds; it stands for no limit, since a socket refuses infinity
_SGLANG_ADMIN_VARIABLE = "SGLANG_ADMIN_API_KEY"


class ServerRecipe(msgspec.Struct, frozen=True):
    spec: ServerSpec
    is_guarded: bool = False  # whether the gateway requires an API key
    roots: dict[str, str] = {}
    output: RecentOutput | None = None

    @property
    def gpus(self) -> int:
        return self.spec.gpus

    def make(self) -> Launcher:
        return Launcher(self)


class Launcher(Member):
    address: str  # of the server's Unix socket
    admin_key: str | None = None  # the server's own, to send in place of the gateway's

    def __init__(self, recipe: ServerRecipe) -> None:
        self._recipe = recipe
        self.spec = recipe.spec
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: Channel | None = None
        self._ending: str | None = None
        self._is_interrupted = False
        self._ending_lock = threading.Lock()
        # These descriptors stay open after `stop`. If their numbers were used again, a late
        # request could reach another model.
        self._report = libc.memfd_create("progress")
        self._fds = [self._report]
        weakref.finalize(self, close_all, self._fds)

    def open(self, gpu_env: Mapping[str, str]) -> None:
        """Start the launcher's process, but not yet its server."""
        spec = self.spec
        python = spec.python or sys.executable
        env = {**os.environ, **gpu_env}
        if spec.python and os.sep in python:  # put its folder on PATH, as activating it would
            folder = os.path.dirname(os.path.abspath(python))
            env["PATH"] = os.pathsep.join([folder, *os.get_exec_path()])
        env |= spec.env
        env.pop(CLIENT_VARIABLE, None)
        env.pop(ADMIN_VARIABLE, None)
        if self._recipe.is_guarded:
            # SGLang refuses every change unless it has an admin key. The key is not snapshotted.
            if spec.kind == "sglang" and not env.get(_SGLANG_ADMIN_VARIABLE):
                env[_SGLANG_ADMIN_VARIABLE] = secrets.token_hex(16)
            self.admin_key = _admin_key_in(spec.words) or env.get(_SGLANG_ADMIN_VARIABLE)
        ours, theirs = socket.socketpair()
        self._channel = Channel(ours)
        output = self._recipe.output.new_pipe() if self._recipe.output else os.dup(2)
        with theirs, open(output, "wb"):
            try:
                self._process = subprocess.Popen(
                    [python, "-P", "-m", Owner.__module__, str(theirs.fileno())],
                    env=env,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # Ctrl-C is for the gateway, which drains first
                )
            except OSError as error:
                raise ConfigError(f"Cannot run {python}: {error.strerror}.") from None
        if self._is_interrupted:
            self.interrupt()
        try:
            report = Fds([self._report])
            self.call(Owner.configure, msgspec.to_builtins(spec), self._recipe.roots, report)
        except EngineDied as error:
            fix = f"Check that ray-ckpt is installed for {python}."
            raise EngineDied(error.problem, fix=fix) from None

    def start(self, env: Mapping[str, str]) -> CheckpointInfo:
        self.open(env)
        self._ended, end_reporter = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._fds.append(self._ended)
        # The start of a command has its own time limits, whose errors say more than ours.
        limit = _YEARS if self.spec.kind == "command" else self.spec.timeout or _START_SECONDS
        try:
            with self._bind() as listener:
                fds = Fds([listener.fileno(), end_reporter])
                info = self.call(Owner.start, self._recipe.is_guarded, fds, timeout=limit)
                return CheckpointInfo(**info)
        finally:
            os.close(end_reporter)

    def sleep(self, plan: SleepPlan) -> None:
        self.call(Owner.sleep, msgspec.structs.asdict(plan), _DRAIN_SECONDS)

    def wake(self) -> None:
        self.call(Owner.wake)

    def sizes(self) -> Sizes:
        return Sizes(**self.call(Owner.sizes))

    def stop(self) -> None:
        self._ending = self._ending or f"The server of {self.spec.name} was stopped."
        if self._process:
            try:
                self.call(Owner.stop, timeout=_STOP_SECONDS + self.spec.stop_timeout)
            except CheckpointError:
                self._process.kill()
        # The launcher may still finish an upload. Our exit waits for this thread, and so for that.
        reaper = threading.Thread(target=self._reap, name="ray-ckpt-upload", daemon=False)
        reaper.start()
        reaper.join(1)

    def why_ended(self) -> str | None:
        with self._ending_lock, suppress(BlockingIOError):
            if not self._ending:
                how = os.read(self._ended, select.PIPE_BUF).decode() or "lost its launcher"
                self._ending = f"The server of {self.spec.name} {how}. Its log may say why."
        return self._ending

    def progress(self) -> str | None:
        return os.pread(self._report, 4096, 0).partition(b"\n")[0].decode(errors="replace") or None

    def pids(self) -> list[int]:
        return [self._process.pid] if self._process and not self._ending else []

    def interrupt(self) -> None:
        self._is_interrupted = True
        if self._channel:
            with suppress(OSError):
                self._channel.socket.shutdown(socket.SHUT_RDWR)

    def call(self, method: Callable[[Owner, *Args], T], *args: *Args, timeout: float = _YEARS) -> T:
        assert self._channel is not None
        limit = min(timeout, _YEARS)
        try:
            return calls.call(self._channel, method, *args, callee="its launcher", timeout=limit)
        except calls.CallTimedOut:
            self.interrupt()
            problem = f"it was not ready in {timeout:g} s."
            raise EngineDied(problem, fix="Raise its timeout.") from None
        except calls.ConnectionLost:
            raise EngineDied("its launcher has ended. The log may say why.") from None

    def _bind(self) -> socket.socket:
        """Bind a Unix socket and delete its name, so that only this process can connect to it."""
        listener = socket.socket(socket.AF_UNIX)
        with tempfile.TemporaryDirectory(prefix="ray-ckpt-") as folder:
            parent = os.open(folder, libc.O_PATH)
            try:
                listener.bind(f"/proc/self/fd/{parent}/server")  # a path has at most 107 bytes
                self._fds.append(os.open("server", libc.O_PATH, dir_fd=parent))
            finally:
                os.close(parent)
        self.address = f"/proc/self/fd/{self._fds[-1]}"
        return listener

    def _reap(self) -> None:
        if self._process:
            self._process.wait()
        if self._channel:
            self._channel.close()


def _admin_key_in(words: list[str]) -> str | None:
    key = None
    for word, following in zip(words, [*words[1:], None], strict=True):
        flag, has_value, value = word.partition("=")
        if flag == "--admin-api-key":
            key = value if has_value else following
    return key
