"""ray-ckpt suspend, resume and run: any CUDA program gives its GPU back, and takes it again."""

import json
import os
import signal
import sys
import time
from contextlib import closing
from typing import Annotated

import typer

from ray_ckpt.errors import ConfigError

Pid = Annotated[int, typer.Argument(min=1, help="A launcher of ours, or any CUDA program.")]
KeepContext = Annotated[
    bool, typer.Option("--keep-context", help="Quicker, but the CUDA context stays on the GPU.")
]
_YEARS = 1e8


def suspend(
    pid: Pid,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for its work to end.")] = 30,
    keep_context: KeepContext = False,
) -> None:
    """Move a program's GPU state to RAM. Its requests or CUDA calls wait until `resume`."""
    from ray_ckpt.workloads.server.control import Launcher
    from ray_ckpt.workloads.server.sleep import Sleep

    if not 0 < timeout < 1e6:
        raise ConfigError(f"--timeout is {timeout:g}. Give a number of seconds, such as 30.")
    if launcher := Launcher.find(pid):
        with closing(launcher):
            name, began = launcher.call(Sleep.name), time.monotonic()
            if launcher.call(Sleep.suspend, keep_context, timeout):
                return print(f"Suspended {name} in {time.monotonic() - began:.2f} s.")
            return print(f"Nothing to do: {name} is suspended.")
    if keep_context:
        raise ConfigError(
            f"Process {pid} is not sglang-fast-launch, vllm-fast-launch or `ray-ckpt launch`, or "
            "has left the server to its own launcher. Leave out --keep-context."
        )
    _suspend_program(pid, timeout)


def resume(pid: Pid) -> None:
    """Give a suspended program its GPU state back. If too little is free, it stays suspended."""
    from ray_ckpt.workloads.server.control import Launcher
    from ray_ckpt.workloads.server.sleep import Sleep

    if not (launcher := Launcher.find(pid)):
        return _resume_program(pid)
    with closing(launcher):
        name, began = launcher.call(Sleep.name), time.monotonic()
        _report_resume(name, launcher.call(Sleep.resume), began)


def _suspend_program(pid: int, timeout: float) -> None:
    from ray_ckpt.gpu.external import Program
    from ray_ckpt.node import notes
    from ray_ckpt.node.memory import ram_headroom
    from ray_ckpt.sizes import show_size
    from ray_ckpt.workloads.gpu_lock import gpu_lock

    program = Program(pid)
    with gpu_lock(_for_all_gpus()):
        began = time.monotonic()
        needs = program.suspend(timeout, ram_headroom())
        if needs is None:
            print(f"Nothing to do: {program.name} is suspended.")
            return
        notes.remember(f"suspended {program.identity}", json.dumps(needs), _YEARS)
    freed = show_size(sum(needs.values()))
    print(f"Suspended {program.name} in {time.monotonic() - began:.2f} s; it gave back {freed}.")


def _resume_program(pid: int) -> None:
    from ray_ckpt.gpu.external import Program
    from ray_ckpt.node import notes
    from ray_ckpt.workloads.gpu_lock import gpu_lock

    program = Program(pid)
    with gpu_lock(_for_all_gpus()):
        began, topic = time.monotonic(), f"suspended {program.identity}"
        if resumed := program.resume(json.loads(notes.recall(topic) or "{}")):
            notes.forget(topic)
    _report_resume(program.name, resumed, began)


def _report_resume(name: str, resumed: bool, began: float) -> None:
    seconds = time.monotonic() - began
    print(
        f"Resumed {name} in {seconds:.2f} s." if resumed else f"Nothing to do: {name} is running."
    )


def _for_all_gpus() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}


def run(command: Annotated[list[str], typer.Argument(help="A program and its arguments.")]) -> None:
    """Run a program, unchanged and under this PID, so that it suspends and resumes faster."""
    from ray_ckpt.gpu.external import run_environment

    env = run_environment(os.environ)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0] or "''", command, env)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "it has no name")
        print(f"ray-ckpt: Cannot run {command[0]!r}: {reason}.", file=sys.stderr)
        raise typer.Exit(126 if isinstance(error, PermissionError) else 127) from None


def register(app: typer.Typer) -> None:
    app.command()(suspend)
    app.command()(resume)
    app.command(context_settings={"allow_interspersed_args": False})(run)
