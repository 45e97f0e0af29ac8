"""ray-ckpt suspend, resume and run: any CUDA program gives its GPU back, and takes it again."""

import fcntl
import json
import os
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from ray_ckpt import settings
from ray_ckpt.errors import ConfigError

Pid = Annotated[int, typer.Argument(min=1, help="A process that uses CUDA.")]
_YEARS = 1e8


def suspend(
    pid: Pid,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for its GPU work to end.")] = 30,
) -> None:
    """Move a program's GPU state to RAM. Its CUDA calls wait until `resume`."""
    from ray_ckpt.gpu.foreign import Program
    from ray_ckpt.store import memory
    from ray_ckpt.store.room import ram_headroom, show_size

    if not 0 < timeout < 1e6:
        raise ConfigError(f"--timeout is {timeout:g}. Give a number of seconds, such as 30.")
    program = Program(pid)
    with _our_turn():
        began = time.monotonic()
        needs = program.suspend(timeout, ram_headroom())
        if needs is None:
            print(f"Nothing to do: {program.name} is suspended.")
            return
        memory.remember(f"suspended {program.identity}", json.dumps(needs), _YEARS)
    freed = show_size(sum(needs.values()))
    print(f"Suspended {program.name} in {time.monotonic() - began:.2f} s; it gave back {freed}.")


def resume(pid: Pid) -> None:
    """Give a suspended program its GPU state back. Without room it stays suspended."""
    from ray_ckpt.gpu.foreign import Program
    from ray_ckpt.store import memory

    program = Program(pid)
    with _our_turn():
        began, topic = time.monotonic(), f"suspended {program.identity}"
        if not program.resume(json.loads(memory.recall(topic) or "{}")):
            print(f"Nothing to do: {program.name} is running.")
            return
        memory.remember(topic, "", 0)
    print(f"Resumed {program.name} in {time.monotonic() - began:.2f} s.")


def run(command: Annotated[list[str], typer.Argument(help="A program and its arguments.")]) -> None:
    """Run a program, unchanged and under this PID, so that it suspends and resumes faster."""
    from ray_ckpt.gpu.foreign import run_environment

    env = run_environment(os.environ)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0] or "''", command, env)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "it has no name")
        print(f"ray-ckpt: Cannot run {command[0]!r}: {reason}.", file=sys.stderr)
        raise typer.Exit(126 if isinstance(error, PermissionError) else 127) from None


@contextmanager
def _our_turn() -> Iterator[None]:
    """Two resumes at once could both find room for one, and the loser would be lost."""
    from ray_ckpt.store import private

    folder = settings.cache_dir()
    with private.translated(folder):
        private.make_folder(folder)
        fd = os.open(os.path.join(folder, "gpu.lock"), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def register(app: typer.Typer) -> None:
    app.command()(suspend)
    app.command()(resume)
    app.command(context_settings={"allow_interspersed_args": False})(run)
