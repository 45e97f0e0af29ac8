"""Saves and restores the GPU state of a process that is not Python, and so has no agent.

A helper process, gpu/driver_only.py, calls the NVIDIA driver's checkpoint for it.
"""

import socket
from collections.abc import Callable
from typing import cast

from ray_ckpt.gpu import devices
from ray_ckpt.gpu.inside.device_files import is_device
from ray_ckpt.rpc import calls, helper_process
from ray_ckpt.rpc.calls import Fds
from ray_ckpt.rpc.channel import Channel
from ray_ckpt.rpc.peer import Args, T
from ray_ckpt.sandbox.client import Sandbox, Supervisor

# The results of the steps that need no helper. The process is known to use a GPU, and the driver
# saves the allocator library's memory together with the rest, so there is nothing to unmap.
_WITHOUT_HELPER = {
    "needs_checkpoint": True,
    "unmap": True,
    "allow_frees": None,
    "resume": None,
}


def gpu_pids(sandbox: Sandbox, skipped: list[int]) -> set[int]:
    """The processes that have a GPU's device file open or mapped."""
    files = sandbox.call(Supervisor.read_processes, skipped)["files"]
    return {cast(int, file["pid"]) for file in files if is_device(str(file["path"]))}


class DriverOnlyPeer:
    """See rpc.peer.Peer. Each step starts a helper of its own, so none is left during a dump."""

    def __init__(self, sandbox: Sandbox, pid: int, env: dict[str, str]) -> None:
        self.pid = pid
        self._sandbox = sandbox
        self._env = env

    def call(self, function: Callable[[*Args], T], *args: *Args, timeout: float | None = 60) -> T:
        if function.__name__ in _WITHOUT_HELPER:
            return cast(T, _WITHOUT_HELPER[function.__name__])
        argv = [*helper_process.command("ray_ckpt.gpu.driver_only"), str(self.pid)]
        ours, theirs = socket.socketpair()

        def run_helper() -> None:
            with theirs:
                stdin = Fds([theirs.fileno()])
                env = self._helper_environment()
                self._sandbox.call(Supervisor.run_helper, argv, env, stdin, timeout or 60)

        callee = f"the driver's helper for process {self.pid}"
        with ours, theirs:
            return calls.call(
                Channel(ours), function, *args, callee=callee, timeout=1, meanwhile=run_helper
            )

    def _helper_environment(self) -> dict[str, str]:
        """The engine's environment, with the same GPU libraries preloaded as in the engine.

        The allocator library moves the socket on which the driver listens into the sandbox's own
        folder (native/alloc/socket.c). Without that library, the helper would not find the socket.
        """
        names = (path.rpartition("/")[2] for path in devices.preload(self._env))
        links = [f"{self._sandbox.run_dir}/{name}" for name in names]
        # On a host with one GPU, the driver cannot restore the process to a wrong one.
        only_gpu = "1" if devices.facts(self._env).get("GPU count") == "1 of 1" else ""
        return {**self._env, "LD_PRELOAD": ":".join(links), "RAY_CKPT_ONLY_GPU": only_gpu}
