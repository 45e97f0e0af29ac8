"""ray-ckpt suspend, resume and run: any CUDA program gives its GPU back, and takes it again."""

import os
import signal
import sys
import time
from contextlib import AbstractContextManager, closing, nullcontext
from typing import TYPE_CHECKING, Annotated

import typer

from ray_ckpt.errors import ConfigError

if TYPE_CHECKING:
    from ray_ckpt.gpu.any_program import Program
    from ray_ckpt.workloads.server.control import Launcher

Pid = Annotated[int, typer.Argument(min=1, help="A launcher of ours, or any CUDA program.")]
KeepContext = Annotated[
    bool, typer.Option("--keep-context", help="Quicker, but the CUDA context stays on the GPU.")
]
KeepWeights = Annotated[
    bool, typer.Option("--keep-weights", help="Give up only the KV cache that is not in use.")
]
Pause = Annotated[bool, typer.Option("--pause", help="Pause running requests between two tokens.")]
ConversationRam = Annotated[
    str, typer.Option(metavar="SIZE", help="How much of the KV cache to keep, at most.")
]


def suspend(
    pid: Pid,
    timeout: Annotated[float, typer.Option(help="Seconds to wait for its work to end.")] = 30,
    keep_context: KeepContext = False,
    keep_weights: KeepWeights = False,
    pause: Pause = False,
    conversation_ram: ConversationRam = "8GiB",
) -> None:
    """Move a program's GPU state to RAM. Its requests or CUDA calls wait until `resume`."""
    from ray_ckpt.gpu.any_program import Program
    from ray_ckpt.gpu.sizes import Sizes
    from ray_ckpt.gpu.sleep_plan import EVERYTHING, SleepPlan
    from ray_ckpt.sizes import parse_size, show_size

    if not 0 < timeout < 1e6:
        raise ConfigError(f"--timeout is {timeout:g}.", fix="Give a number of seconds, such as 30.")
    plan = SleepPlan(
        keeps=EVERYTHING if keep_weights else 0,
        gives_up_context=not (keep_context or keep_weights),
        has_lazy_cache=keep_weights,
        conversation_ram=parse_size("--conversation-ram", conversation_ram),
        pauses_generation=pause,
    )
    with _target(pid) as target:
        name = target.name
        began = time.monotonic()
        freed = target.sleep(plan, timeout)
        seconds = time.monotonic() - began
        if isinstance(target, Program):
            sizes = Sizes(must_keep_context=target.must_keep_context())
        else:
            sizes = target.sizes()
    if freed is None:
        return print(f"Nothing to do: {name} is suspended.")
    gave_back = f"; it gave back {show_size(freed)}" if freed else ""
    print(f"Suspended {name} in {seconds:.2f} s{gave_back}.")
    if sizes.must_keep_context and plan.gives_up_context:
        size = f" (up to {show_size(sizes.standby)} on each GPU)" if sizes.standby else ""
        print(f"Its CUDA contexts and the memory that it shares stay on the GPUs{size}.")


def resume(pid: Pid) -> None:
    """Give a suspended program its GPU state back. If too little is free, it stays suspended."""
    with _target(pid) as target:
        name = target.name
        began = time.monotonic()
        if target.wake():
            print(f"Resumed {name} in {time.monotonic() - began:.2f} s.")
        else:
            print(f"Nothing to do: {name} is running.")


def _target(pid: int) -> "AbstractContextManager[Launcher | Program]":
    """A launcher of ours pauses its server's requests, and moves the memory itself."""
    from ray_ckpt.gpu.any_program import Program
    from ray_ckpt.workloads.server.control import Launcher

    launcher = Launcher.find(pid)
    return closing(launcher) if launcher else nullcontext(Program(pid))


def run(
    command: Annotated[list[str], typer.Argument(help="A program and its arguments.")],
    driver_only: Annotated[
        bool, typer.Option("--driver-only", help="Intercept none of its CUDA calls. It is slower.")
    ] = False,
) -> None:
    """Run a program, unchanged and under this PID, so that it suspends and resumes faster."""
    from ray_ckpt.gpu.keeper_client import run_environment, start_keeper

    env = run_environment(os.environ, None if driver_only else start_keeper())
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    try:
        os.execvpe(command[0] or "''", command, env)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", "it has no name")
        print(f"ray-ckpt: Cannot run {command[0]!r}: {reason}.", file=sys.stderr)
        raise typer.Exit(126 if isinstance(error, PermissionError) else 127) from None
