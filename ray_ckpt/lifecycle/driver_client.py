"""Runs the GPU steps for a process that has no agent, through the helper in gpu/outside.py."""

import socket
from collections.abc import Callable
from contextlib import closing
from typing import cast

from ray_ckpt.errors import CheckpointError, EngineDied
from ray_ckpt.gpu import devices
from ray_ckpt.gpu.inside.device_files import is_device
from ray_ckpt.rpc import calls, helper_process
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.channel import Channel
from ray_ckpt.rpc.peer import Args, T
from ray_ckpt.sandbox.client import Sandbox, Supervisor

# It is known to hold a GPU, and the driver saves the allocator library's memory with the rest.
_WITHOUT_HELPER = {
    "devices": ["/dev/nvidiactl"],
    "needs_checkpoint": True,
    "unmap": True,
    "allow_frees": None,
    "resume": None,
}


def holders(sandbox: Sandbox, skipped: list[int]) -> set[int]:
    """The processes that have a GPU's device file open or mapped."""
    files = sandbox.call(Supervisor.read_processes, skipped)["files"]
    return {cast(int, file["pid"]) for file in files if is_device(str(file["path"]))}


class Program:
    """See rpc.peer.Peer. Each step has a helper of its own, so none is there during a dump."""

    def __init__(self, sandbox: Sandbox, pid: int, env: dict[str, str]) -> None:
        self._sandbox, self.pid, self._env = sandbox, pid, env

    def call(self, function: Callable[[*Args], T], *args: *Args, timeout: float | None = 60) -> T:
        step = function.__name__
        if step in _WITHOUT_HELPER:
            return cast(T, _WITHOUT_HELPER[step])
        argv = [*helper_process.command("ray_ckpt.gpu.outside"), str(self.pid)]
        result: T
        ours, theirs = socket.socketpair()
        with closing(Channel(ours)) as channel:
            with theirs:
                calls.send_call(channel, function, args)
                stdin = Fds([theirs.fileno()])
                self._sandbox.call(
                    Supervisor.run_helper, argv, self._with_preload(), stdin, timeout or 60
                )
            try:
                error, result = calls.receive_reply(channel, 1)
            except (EOFError, OSError):
                raise EngineDied(
                    f"the driver did not finish the step '{step}' for process {self.pid}"
                ) from None
        if error:
            raise error if isinstance(error, CheckpointError) else CheckpointError(str(error))
        return result

    def _with_preload(self) -> dict[str, str]:
        """The allocator library has moved the driver's socket, and must do so for the helper."""
        names = (path.rpartition("/")[2] for path in devices.preload(self._env))
        links = [f"{self._sandbox.run_dir}/{name}" for name in names]
        is_only = devices.facts(self._env).get("GPU count") == "1 of 1"  # so it cannot be misplaced
        return {**self._env, "LD_PRELOAD": ":".join(links), "RAY_CKPT_ONLY_GPU": "1" * is_only}
