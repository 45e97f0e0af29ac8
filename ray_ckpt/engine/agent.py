"""A thread in each Python process of an engine, through which the owner calls functions.

It listens on a socket in the sandbox's private folder. Between calls nothing leads outside, so
CRIU can dump it, and a restored copy answers its new owner at once.
"""

from __future__ import annotations

import os
import signal
import socket
import sys
import threading
from contextlib import suppress

from ray_ckpt.channel import Channel
from ray_ckpt.errors import CheckpointError

environment_at_start = dict(os.environ)
_sockets: set[socket.socket] = set()


def start() -> None:
    _listen()
    os.register_at_fork(after_in_child=_start_in_child)


def _start_in_child() -> None:
    while _sockets:
        _sockets.pop().close()
    with suppress(OSError):
        _listen()
        _sweep()


def _sweep() -> None:
    """A forked worker ends without tidying up, and a program may fork for every request."""
    folder = _folder()
    for pid in os.listdir(folder):
        if not os.path.exists(f"/proc/{pid}"):
            with suppress(FileNotFoundError):
                os.unlink(f"{folder}/{pid}")


def _folder() -> str:
    return f"{environment_at_start['RAY_CKPT_RUN_DIR']}/agents"


def _listen() -> None:
    path = f"{_folder()}/{os.getpid()}"
    listener = socket.socket(socket.AF_UNIX)
    with suppress(FileNotFoundError):
        os.unlink(path)  # this process's, from before an exec
    listener.bind(path)
    listener.listen()
    listener.settimeout(None)
    _sockets.add(listener)
    # The program expects its signals on its own threads.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        name = "ray-ckpt-agent"
        threading.Thread(target=_accept, args=(listener, mask), name=name, daemon=True).start()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _accept(listener: socket.socket, mask: set[int]) -> None:
    with suppress(OSError, RuntimeError):  # the program closed our socket, or is exiting
        while True:
            connection = listener.accept()[0]
            _sockets.add(connection)
            threading.Thread(target=_answer, args=(connection, mask), daemon=True).start()


def _answer(connection: socket.socket, mask: set[int]) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    channel = Channel(connection)
    with suppress(EOFError, OSError), connection:
        (target, args), fds = channel.receive()
        try:
            module, _, name = target.partition(":")
            __import__(module)
            result = getattr(sys.modules[module], name)(*args, **({"fds": fds} if fds else {}))
            channel.send((None, result))
        except CheckpointError as error:
            channel.send(([kind.__name__ for kind in type(error).__mro__], str(error)))
        except BaseException:
            import traceback

            channel.send((["CheckpointError"], f"{target} failed:\n{traceback.format_exc()}"))
    _sockets.discard(connection)
