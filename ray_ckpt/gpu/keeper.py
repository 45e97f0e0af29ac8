"""The keeper: a process beside a program under `ray-ckpt run`, which does an owner's part.

It keeps the GPU memory of the program's sleeping processes in RAM. `ray-ckpt suspend` and `resume`
only ask it to, so they can be interrupted, and may run in a service that ends right after them.
"""

import os
import select
import shutil
import signal
import socket
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from typing import NoReturn

from ray_ckpt.errors import EngineDied
from ray_ckpt.gpu import process
from ray_ckpt.gpu.lock import gpu_lock
from ray_ckpt.gpu.native_peer import NativePeer, native_agents
from ray_ckpt.gpu.sleep import SavedGpuState
from ray_ckpt.gpu.sleep_plan import SleepPlan
from ray_ckpt.gpu.unchanged import KnownChunks
from ray_ckpt.native import FOLDER as LIBRARIES
from ray_ckpt.node.memory import ram_headroom
from ray_ckpt.rpc import calls
from ray_ckpt.rpc.channel import Channel
from ray_ckpt.timing import Phases

_POLL_SECONDS = 1.0


class _KeptProcess:
    def __init__(self, peer: NativePeer, env: Mapping[str, str]) -> None:
        self.peer = peer
        self._env = env
        self._outer_pid = peer.call(process.outer_pid)
        self._changing = threading.Lock()
        self._saved: SavedGpuState | None = None
        self._known: KnownChunks | None = None
        self._context_size = 0

    def sleep(self, plan: SleepPlan, timeout: float) -> int | None:
        with self._changing, gpu_lock(self._env, exclusive=False):
            if saved := self._saved:
                if saved.must_keep_context or not plan.goes_beyond(saved.plan):
                    return None
                saved.give_up(plan, Phases())
                freed = 0
            else:
                saved = self._saved = SavedGpuState(
                    [self.peer],
                    self._env,
                    plan,
                    Phases(),
                    host_pids=[self._outer_pid],
                    headroom=ram_headroom(),
                    known=self._known,
                    last_context_size=self._context_size,
                    lock_seconds=timeout,
                )
                freed = saved.memory.allocated.total() if saved.memory else 0
            self._context_size = saved.contexts.total() or self._context_size
            return freed + self._context_size if saved.plan.gives_up_context else freed

    def wake(self) -> bool:
        with self._changing:
            if not self._saved:
                return False
            with gpu_lock(self._env, exclusive=True):
                self._known = self._saved.restore(Phases())
            self._saved = None
            return True

    def must_keep_context(self) -> bool:
        return bool(self._saved and self._saved.must_keep_context)

    def kill(self) -> None:
        with suppress(ProcessLookupError):
            os.kill(self._outer_pid, signal.SIGKILL)

    def close(self) -> None:
        self.peer.close()
        with self._changing:
            if self._saved:
                self._saved.close()
            if self._known:
                self._known.close()


class Keeper:
    """Other processes call `sleep`, `wake` and `must_keep_context`, with the PID of an agent."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._folder_fd = os.open(folder, os.O_RDONLY)
        # The program's processes may use any GPU, whichever ones were visible at its start.
        self._env = {k: v for k, v in os.environ.items() if k != "CUDA_VISIBLE_DEVICES"}
        self._lock = threading.Lock()
        self._kept: dict[int, _KeptProcess] = {}

    def sleep(self, pid: int, gives_up_context: bool, timeout: float) -> int | None:
        """Returns the bytes of GPU memory that it freed, or None if there was nothing to do."""
        kept = self._process(pid)
        try:
            return kept.sleep(SleepPlan(gives_up_context=gives_up_context, repeats=True), timeout)
        except EngineDied:
            kept.kill()  # it has lost GPU memory, or would wait for ever
            raise

    def wake(self, pid: int) -> bool:
        return self._process(pid).wake()

    def must_keep_context(self, pid: int) -> bool:
        return self._process(pid).must_keep_context()

    def serve(self, listener: socket.socket, program: int) -> NoReturn:
        """Answer calls until the process with the pidfd `program` and all agents have ended."""
        threading.Thread(target=self._accept, args=(listener,), daemon=True).start()
        with suppress(FileNotFoundError):  # someone has removed the folder
            while not select.select([program], [], [], _POLL_SECONDS)[0]:
                if self._kept:
                    self._forget_ended()
            while self._forget_ended():
                time.sleep(_POLL_SECONDS)
        shutil.rmtree(self._folder, ignore_errors=True)
        os._exit(0)

    def _forget_ended(self) -> list[int]:
        """Returns the PIDs of the agents that still run."""
        with self._lock:
            running = native_agents(self._folder)
            ended = [self._kept.pop(pid) for pid in self._kept.keys() - set(running)]
        for kept in ended:
            kept.close()
        return running

    def _process(self, pid: int) -> _KeptProcess:
        with self._lock:
            if pid in self._kept and self._kept[pid].peer.has_new_agent():
                self._kept.pop(pid).close()
            if pid not in self._kept:
                peer = NativePeer(pid, lambda: self._folder_fd, LIBRARIES, self._env)
                self._kept[pid] = _KeptProcess(peer, self._env)
            return self._kept[pid]

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError):  # it may be out of descriptors for a moment
                connection = listener.accept()[0]
                threading.Thread(target=self._answer, args=(connection,), daemon=True).start()

    def _answer(self, connection: socket.socket) -> None:
        with closing(Channel(connection)) as channel, suppress(EOFError, OSError):
            calls.answer_next(channel, self)
