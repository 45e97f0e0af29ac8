"""Starts a process that works for an owner and ends with it: the loader, or a helper."""

from __future__ import annotations

import os
import select
import socket
import sys
from collections.abc import Mapping
from contextlib import suppress

from ray_ckpt.node import libc
from ray_ckpt.rpc import helper_process
from ray_ckpt.rpc.channel import Channel

TYPE_CHECKING = False
if TYPE_CHECKING:
    from subprocess import Popen


def start(module: str, env: Mapping[str, str]) -> tuple[Popen[bytes], Channel]:
    """Run `module.main()`, which calls the other two functions. It has nothing preloaded."""
    import subprocess  # the new process imports this module too, and should start quickly

    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(
            [*helper_process.command(module), str(theirs.fileno()), str(os.getpid())],
            env={**env, "LD_PRELOAD": ""},
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            start_new_session=True,
        )
    return process, Channel(ours)


def channel_to_owner() -> Channel:
    return Channel(socket.socket(fileno=int(sys.argv[1])))


def exit_with_owner(owner: Channel) -> None:
    """Wait until the owner has ended or closed the channel, and exit."""
    watch = select.poll()
    watch.register(owner.socket, select.POLLRDHUP)
    with suppress(OSError):  # the owner's forked children may keep its end of the socket open
        watch.register(libc.pidfd_open(int(sys.argv[2])), select.POLLIN)
    watch.poll()
    os._exit(0)  # the kernel frees faster than we could
