"""sglang-fast-launch: SGLang's launcher, restoring a snapshot when there is one."""

import logging
import os
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from ray_ckpt.engine import lifecycle
from ray_ckpt.errors import CheckpointError, ConfigError
from sglang_ext import grammar, listen, plan, progress
from sglang_ext.command import HELP, Command
from sglang_ext.errors import Declined, ServerExited, WrongFlags
from sglang_ext.flags import as_launch_server
from sglang_ext.progress import Progress
from sglang_ext.workload import Server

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


def main(parse: Callable[[list[str]], Command] = Command.parse) -> NoReturn:
    shown = progress.for_stderr()
    logger = logging.getLogger("ray_ckpt")
    logger.addHandler(_Log(shown))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    try:
        status = _run(parse(sys.argv[1:]), shown)
    except _Stopped as stopped:
        status = -stopped.args[0]
    except ServerExited as error:
        status = error.status
    except CheckpointError as error:
        shown.say(f"error: {error}")
        status = _USAGE if isinstance(error, ConfigError) else _FAILED
        status = _CANNOT_BIND if isinstance(error, listen.CannotBind) else status
    shown.done()
    if status < 0:  # end as SGLang did, so that a shell or a supervisor sees the same
        sys.stdout.flush()
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    sys.exit(status if status >= 0 else 128 - status)  # PID 1 cannot signal itself


def _run(command: Command, shown: Progress) -> int:
    grammar.installation()
    if {"-h", "--help"} & set(command.flags):
        print(HELP, flush=True)
        _become_sglang(command)
    if command.options.mode == "off":
        _become_sglang(command)
    _on_signals(None)
    try:
        return _serve(command, shown)
    except WrongFlags as error:
        if not command.needs_snapshot:
            shown.say(f"Leaving these flags to SGLang, without a snapshot: {error}.")
        elif status := _ask_sglang(command):
            return status
        else:
            raise
    except Declined as error:
        if command.needs_snapshot:
            raise
        shown.say(f"Starting cold. {error}")
    shown.done()
    _become_sglang(command)


def _serve(command: Command, shown: Progress) -> int:
    chosen = plan.make(command, shown.step, roots={})
    if chosen.tls:
        from sglang_ext import tls

        tls.context(**chosen.tls)  # a wrong password should not cost a cold start
    sockets = [] if command.create else listen.bind(chosen.fields["host"], chosen.fields["port"])
    server = Server(chosen, sockets, shown)
    _on_signals(server)
    shown.wait("Restoring a snapshot")
    replica = lifecycle.start(server, command.options)
    try:
        if not command.create:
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


def _on_signals(server: Server | None) -> None:
    def handle(number: int, frame: object) -> None:
        if server is None or server.serving is None:
            raise _Stopped(number)
        server.serving.signal(number)

    for number in _SIGNALS:
        if signal.getsignal(number) is not signal.SIG_IGN:  # nohup
            signal.signal(number, handle)


def _ask_sglang(command: Command) -> int:
    """Have SGLang judge the flags, with no risk that it starts a server."""
    import subprocess

    return subprocess.call([*grammar.DESCRIBE, "check", *as_launch_server(command.flags)])


def _become_sglang(command: Command) -> NoReturn:
    sys.stdout.flush()
    os.execv(sys.executable, command.plain)


if __name__ == "__main__":
    main()
