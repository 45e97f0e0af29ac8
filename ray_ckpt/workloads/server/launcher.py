"""The main function of a server's launcher: signals, exit statuses, and the plain fallback."""

import logging
import os
import signal
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from ray_ckpt.errors import CheckpointError, ConfigError
from ray_ckpt.lifecycle import startup
from ray_ckpt.lifecycle.replica import Replica
from ray_ckpt.settings import Options
from ray_ckpt.workloads.server import control, listen, progress, signal_wakeup
from ray_ckpt.workloads.server.backend import Backend, Server, try_with_snapshots
from ray_ckpt.workloads.server.command import Command
from ray_ckpt.workloads.server.errors import ServerExited, WrongFlags
from ray_ckpt.workloads.server.progress import Progress
from ray_ckpt.workloads.server.sleep import Sleep

_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT)
_FAILED, _USAGE, _CANNOT_BIND = 1, 2, 3  # the last two as argparse and uvicorn have them


class _Stopped(BaseException):
    """A signal came while there was nothing to drain."""


class _Log(logging.Handler):
    def __init__(self, shown: Progress) -> None:
        super().__init__()
        self._shown = shown

    def emit(self, record: logging.LogRecord) -> None:
        self._shown.say(record.getMessage())


def log_to(shown: Progress) -> None:
    logger = logging.getLogger("ray_ckpt")
    logger.addHandler(_Log(shown))
    logger.setLevel(logging.INFO)
    logger.propagate = False


def main(backend: Backend) -> NoReturn:
    exit_after(backend.program, lambda shown: _run(backend, Command.parse(sys.argv[1:]), shown))


def exit_after(program: str, run: Callable[[Progress], int]) -> NoReturn:
    """End with the status that `run` returns, negative for a signal, or with its error."""
    shown = progress.for_stderr(program)
    log_to(shown)
    try:
        try:
            status = run(shown)
        finally:  # from here on, nothing would catch _Stopped
            for number in _handled_signals():
                signal.signal(number, signal.SIG_DFL)
    except _Stopped as stopped:
        status = -stopped.args[0]
    except ServerExited as error:
        status = error.status
    except CheckpointError as error:
        shown.say(f"error: {error}")
        status = _USAGE if isinstance(error, ConfigError) else _FAILED
        status = _CANNOT_BIND if isinstance(error, listen.CannotBind) else status
    shown.done()
    if status < 0:  # end as the server did, so that a shell or a supervisor sees the same
        sys.stdout.flush()
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)  # PID 1 cannot signal itself


def _run(backend: Backend, command: Command, shown: Progress) -> int:
    def declined(error: CheckpointError) -> None:
        if isinstance(error, WrongFlags):
            shown.say(f"Leaving these flags to {backend.name}, without a snapshot: {error}.")
        else:
            shown.say(f"Starting cold. {error}")

    backend.require_installed()
    if {"-h", "--help"} & {word.partition("=")[0] for word in command.flags}:
        print(backend.help)
    else:
        started = try_with_snapshots(command, lambda: _begin(backend, command, shown), declined)
        if started:
            return _finish(*started, command.options, shown)
    shown.done()
    sys.stdout.flush()
    argv = backend.plain_command(command.flags)
    os.execv(argv[0], argv)


def _begin(backend: Backend, command: Command, shown: Progress) -> tuple[Server, Replica]:
    _on_signals()
    server = backend.prepare(command, shown, roots={})
    if server.tls:
        from ray_ckpt.workloads.server import tls

        tls.context(**server.tls)  # a wrong password should not cost a cold start
    server.sockets = [] if command.create else listen.bind(server.host, server.port)
    return server, _start(server, command.options, shown)


def serve(server: Server, options: Options, shown: Progress) -> int:
    """Start the server and wait for its exit status, or only publish its snapshot."""
    return _finish(server, _start(server, options, shown), options, shown)


def _start(server: Server, options: Options, shown: Progress) -> Replica:
    sleep = Sleep(server)
    _on_signals(server, sleep)
    if not options.publishing:
        control.listen(sleep)
    shown.wait("Restoring a snapshot")
    sleep.replica = startup.start(server, options)
    return sleep.replica


def _finish(server: Server, replica: Replica, options: Options, shown: Progress) -> int:
    try:
        if not options.publishing:
            status = replica.tree.wait(None)
            assert status is not None
            server.serving = None  # one more signal gives up an upload that is still running
            return status
        if replica.info.origin == "cold":
            raise CheckpointError(f"No snapshot was made. {replica.info.reason}")
        shown.step("Publishing the snapshot")
        replica.wait_published()
        shown.say(f"Snapshot {replica.info.key} is in the store.")
        return 0
    finally:
        shown.wait("Finishing the snapshot's upload")
        replica.close()


def _on_signals(server: Server | None = None, sleep: Sleep | None = None) -> None:
    def handle(number: int, frame: object) -> None:
        if server is None or sleep is None or server.serving is None:
            raise _Stopped(number)
        with sleep.changing:
            if sleep.is_suspended:  # it has nothing to drain, and its exit might use the GPU
                server.serving = None
                raise _Stopped(number)
            server.signal(number)

    signal_wakeup.install()
    sys.unraisablehook = _repeat_lost_signal
    for number in _handled_signals():
        signal.signal(number, handle)


def _handled_signals() -> list[signal.Signals]:
    """Not those that the launcher was told to ignore, as by nohup."""
    return [number for number in _SIGNALS if signal.getsignal(number) is not signal.SIG_IGN]


def _repeat_lost_signal(lost: "sys.UnraisableHookArgs") -> None:
    """Python drops what a handler raises inside a finalizer or a weak reference's callback."""
    if isinstance(lost.exc_value, _Stopped):
        threading.Timer(0.05, os.kill, (os.getpid(), lost.exc_value.args[0])).start()
    else:
        sys.__unraisablehook__(lost)
