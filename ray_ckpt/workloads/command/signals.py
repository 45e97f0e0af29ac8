"""Passes a signal on to the server, even if the command is a script that started the server."""

import os
import select
import signal
import threading
from contextlib import suppress

from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.node import libc
from ray_ckpt.workloads.command import processes

_SCRIPT_SECONDS = 2  # how long a wrapper script may go on after its server has ended


def forward(tree: Tree, port: int, number: int) -> None:
    """Send a signal to the server, or to a wrapper script that has a handler for that signal.

    The search goes from the command's top process down to the one that listens on `port`. A wrapper
    without a handler is passed over, since it would die at once and take the server with it.
    """
    chain = processes.Processes(tree).path_to_listener(port)
    target = next((pid for pid in chain if pid == chain[-1] or _handles(pid, number)), None)
    if target is None or target == chain[0]:
        return tree.signal(number)
    with suppress(ProcessLookupError):
        server = libc.pidfd_open(target)
        libc.pidfd_send_signal(server, number)
        threading.Thread(target=_end_wrapper, args=(tree, server, number), daemon=True).start()


def _handles(pid: int, number: int) -> bool:
    if number == signal.SIGINT and processes.is_shell(pid):
        # A shell catches SIGINT only to wait for its child, which it expects a terminal to signal.
        return False
    status = processes.status(pid)
    # An init such as tini blocks signals, and waits for them.
    mask = int(status.get("SigCgt", "0"), 16) | int(status.get("SigBlk", "0"), 16)
    return bool(mask >> (number - 1) & 1)


def _end_wrapper(tree: Tree, server: int, number: int) -> None:
    """End a wrapper script after its server, since the script might start the server again."""
    ended = select.poll()
    ended.register(server, select.POLLIN)
    ended.poll()
    os.close(server)
    if tree.wait(_SCRIPT_SECONDS) is None:
        tree.signal(signal.SIGTERM if number == signal.SIGINT else number)
