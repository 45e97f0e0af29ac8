"""Starts the keeper of a program under `ray-ckpt run`, and reaches it from other commands."""

from __future__ import annotations

import os
import re
import signal
import socket
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, NoReturn

from ray_ckpt.errors import CheckpointError, Unsupported
from ray_ckpt.front_end import FrontEnd
from ray_ckpt.gpu.ties import unix_sockets
from ray_ckpt.native import library_path
from ray_ckpt.node import libc, private
from ray_ckpt.rpc import calls
from ray_ckpt.rpc.channel import Channel
from ray_ckpt.rpc.peer import Args, T

if TYPE_CHECKING:
    from ray_ckpt.gpu.keeper import Keeper as Keeper
else:
    Keeper = calls.Unimported("ray_ckpt.gpu.keeper").Keeper

_AGENT = re.compile(r"(/.*ray-ckpt.*)/agent-(\d+)")


def run_environment(env: Mapping[str, str], keeper_folder: str | None) -> dict[str, str]:
    """`env` for `ray-ckpt run`. Without a keeper, it only makes the driver's own copy faster."""
    added = {"RAY_CKPT_KEEP_STAGING": "1"}
    libraries = [library_path("staging")]
    if keeper_folder:
        added["RAY_CKPT_KEEPER_DIR"] = keeper_folder
        libraries += map(library_path, ("alloc", "sharing"))
    if " " in libraries[0]:  # LD_PRELOAD cannot name such a path, but the search path can
        folders = [env.get("LD_LIBRARY_PATH"), os.path.dirname(libraries[0])]
        added["LD_LIBRARY_PATH"] = ":".join(filter(None, folders))
        libraries = list(map(os.path.basename, libraries))
    added["LD_PRELOAD"] = ":".join(filter(None, [env.get("LD_PRELOAD"), *libraries]))
    return {**env, **added}


def start_keeper() -> str:
    """Start a keeper for the program that this process is about to become. Returns its folder."""
    folder = private.new_socket_folder_name()
    os.mkdir(folder, 0o700)
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(f"{folder}/keeper")
        listener.listen()
        program = libc.pidfd_open(os.getpid())
        # Fork twice, since the program may wait for all its children.
        if not (child := os.fork()):
            try:
                if not os.fork():
                    _become_keeper(folder, listener, program)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        os.close(program)
    return folder


def _become_keeper(folder: str, listener: socket.socket, program: int) -> NoReturn:
    os.setsid()
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_IGN)  # it ends with the program, whose memory it may have
    null = os.open(os.devnull, os.O_RDWR)
    # Whoever reads the program's pipes must see their end when the program closes them.
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {listener.fileno(), program, null}:
        os.dup2(null, fd, inheritable=fd < 3)
    from ray_ckpt.gpu.keeper import Keeper

    os.chdir("/")
    Keeper(folder).serve(listener, program)


class KeeperClient:
    """The keeper of one process. Its methods take the PID by which the keeper knows that."""

    def __init__(self, pid: int, folder: str, inner_pid: int) -> None:
        self._pid = pid
        self._folder = f"/proc/{pid}/root{folder}"
        self._inner_pid = inner_pid

    @classmethod
    def find(cls, pid: int) -> KeeperClient | None:
        """None if the process has no native agent, and so only the driver can move its memory."""
        found = next(filter(None, map(_AGENT.fullmatch, unix_sockets(pid))), None)
        return cls(pid, found[1], int(found[2])) if found else None

    def call(self, method: Callable[[Keeper, int, *Args], T], *args: *Args) -> T:
        with closing(Channel(self._connect())) as channel:
            callee = f"the keeper of process {self._pid}"
            try:
                return calls.call(channel, method, self._inner_pid, *args, callee=callee)
            except CheckpointError as error:
                error.front_end = FrontEnd.COMMAND  # so that its advice names no hooks
                raise

    def _connect(self) -> socket.socket:
        connection = socket.socket(socket.AF_UNIX)
        try:
            folder = os.open(self._folder, os.O_RDONLY)  # its path may be too long for a socket
            try:
                connection.connect(f"/proc/self/fd/{folder}/keeper")
            finally:
                os.close(folder)
        except OSError as error:
            connection.close()
            raise Unsupported(
                f"Cannot reach the process of ray-ckpt that moves the GPU memory of process "
                f"{self._pid} ({error.strerror}).",
                fix="If a launcher has started it, give that launcher's PID. If `ray-ckpt run` "
                "has, that process was killed, and the program must be started again.",
            ) from None
        return connection
