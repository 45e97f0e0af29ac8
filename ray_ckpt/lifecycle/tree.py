"""An engine's processes, as the owner sees them."""

import os
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from ray_ckpt.errors import CheckpointError, EngineDied, NotCapturable
from ray_ckpt.gpu.inside.device_files import is_device
from ray_ckpt.gpu.native_peer import NativePeer, native_agents
from ray_ckpt.lifecycle.agent_client import Agent
from ray_ckpt.lifecycle.inside import boot
from ray_ckpt.native import FOLDER as LIBRARIES
from ray_ckpt.rpc.peer import Args, Peer, T
from ray_ckpt.sandbox.client import Sandbox, Supervisor
from ray_ckpt.sandbox.output import Listener
from ray_ckpt.snapshot.launch import Launch
from ray_ckpt.threads import Group

HOOK_SECONDS = 300


class Tree:
    """A sandbox and the processes in it. It is empty until `spawn` or a restore starts them."""

    def __init__(
        self, launch: Launch, *, isolated: bool, private_network: bool, listener: Listener | None
    ) -> None:
        self.launch = launch
        self.sandbox = Sandbox(
            isolated=isolated,
            private_network=private_network,
            roots=launch.roots,
            host_ports=launch.host_ports,
            temporary=launch.temporary,
            listener=listener,
        )
        self.isolated = isolated
        self.private_network = self.sandbox.private_network
        self.exit_fd = self.sandbox.exit_fd
        self.main = Agent(self.sandbox, 0)
        self._main_is_python = False
        self._native_peers: dict[int, NativePeer] = {}

    @property
    def recording_folder(self) -> str:
        return f"{self.sandbox.folder}/inputs"

    def inside(self, text: str) -> str:
        """`text` with its paths as the engine sees them."""
        return self.launch.inside(text) if self.isolated else text

    def environment(self) -> dict[str, str]:
        """The launch's environment as the engine sees it, less what `spawn` adds."""
        env = {name: self.inside(value) for name, value in self.launch.env.items()}
        env.pop("RAY_CKPT_KEY", None)  # the sealing key must not end up in the snapshot
        env["PYTHONPATH"] = os.pathsep.join(
            filter(None, [self.inside(boot.FOLDER), env.get("PYTHONPATH")])
        )
        env["RAY_CKPT_RUN_DIR"] = self.sandbox.run_dir
        if self.isolated:
            env["TMPDIR"] = "/dev/shm/tmp" if "tmp" not in self.sandbox.shared else "/dev/shm/.tmp"
        return env

    def spawn(self, libraries: Sequence[str], extra_env: dict[str, str]) -> None:
        """Start the launch's command, with `libraries` preloaded in this order."""
        folder = self.sandbox.folder
        env = self.environment() | extra_env
        os.mkdir(f"{folder}/agents")
        if self.isolated:
            os.mkdir(f"{folder}/../{os.path.basename(env['TMPDIR'])}")
        preload = []
        for library in libraries:  # LD_PRELOAD cannot name a path with a space or a colon
            os.symlink(self.inside(library), f"{folder}/{os.path.basename(library)}")
            preload.append(f"{self.sandbox.run_dir}/{os.path.basename(library)}")
        if preload:
            env["LD_PRELOAD"] = ":".join(filter(None, [*preload, env.get("LD_PRELOAD")]))
        argv = [self.inside(word) for word in self.launch.argv]
        self.set_main(self.sandbox.call(Supervisor.spawn, argv, env, self.inside(self.launch.cwd)))

    def set_main(self, pid: int) -> None:
        self.main = Agent(self.sandbox, pid, is_main=True)

    def peers(self) -> list[Agent]:
        """The agent of every Python process. The main process is first, if it is Python."""
        return [agent for agent in self._agents() if agent is self.main or agent.listens()]

    def _agents(self) -> list[Agent]:
        """`peers`, and the agents of processes that have ended and left their socket behind."""
        pids = sorted(map(int, os.listdir(f"{self.sandbox.folder}/agents")))
        others = [Agent(self.sandbox, pid) for pid in pids if pid != self.main.pid]
        self._main_is_python = self._main_is_python or self.main.listens()
        return [self.main, *others] if self._main_is_python else others

    def gpu_peers(self) -> list[Peer]:
        """`peers` and `native_peers`. Raises NotCapturable if any other process uses a GPU."""
        peers: list[Peer] = [*self.peers(), *self.native_peers()]
        if not self.isolated:  # without a sandbox, /proc shows the host's other programs too
            return peers
        others = self.sandbox.call(Supervisor.read_processes, [peer.pid for peer in peers])
        if file := next((it for it in others["files"] if is_device(str(it["path"]))), None):
            raise NotCapturable(
                f"Process {file['pid']} has {file['path']} open, but has not started CUDA with "
                "ray-ckpt's libraries loaded.",
                fix="Let it inherit LD_PRELOAD and RAY_CKPT_RUN_DIR. If it only watches the GPU, "
                "start it outside the engine.",
            )
        return peers

    def native_peers(self) -> list[NativePeer]:
        """The processes that have started CUDA, and are not Python."""
        pids = native_agents(self.sandbox.folder)
        for ended in self._native_peers.keys() - set(pids):
            self._native_peers.pop(ended).close()
        return list(map(self.native_peer, pids))

    def native_peer(self, pid: int) -> NativePeer:
        if pid not in self._native_peers:
            folder = self.sandbox.wait_until_ready
            libraries = self.inside(LIBRARIES)
            self._native_peers[pid] = NativePeer(pid, folder, libraries, self.launch.env)
        return self._native_peers[pid]

    def gpu_peer(self, pid: int) -> Peer:
        """The peer for a process that uses a GPU, or did when it was saved."""
        agent = self.main if pid == self.main.pid else Agent(self.sandbox, pid)
        return agent if agent.listens() else self.native_peer(pid)

    def call_gpu_code(self, function: Callable[[], T]) -> list[T]:
        """`call_all` for a function of gpu/inside/, which works on the native peers too."""
        return self.call_all(function) + [peer.call(function) for peer in self.native_peers()]

    def call_all(self, function: Callable[[*Args], T], *args: *Args) -> list[T]:
        """Call a function in every process at once, and return the results in any order.

        A process that has ended, or ends meanwhile, is skipped.
        """
        results: list[T] = []

        def call(peer: Agent) -> None:
            try:
                results.append(peer.call(function, *args))
            except EngineDied:
                if peer is self.main or peer.listens():
                    raise

        threads = Group("ray-ckpt-call")
        for peer in self._agents():
            threads.spawn(call, peer)
        threads.join()
        return results

    @contextmanager
    def time_limit(
        self, hooks: str, failure: type[CheckpointError], extra_seconds: float = 0
    ) -> Iterator[None]:
        """End the tree if the user's hooks hang, which makes whatever waits for it fail."""
        expired = threading.Event()
        seconds = HOOK_SECONDS + extra_seconds

        def expire() -> None:
            expired.set()
            self.sandbox.kill()

        timer = threading.Timer(seconds, expire)
        timer.daemon = True
        timer.start()
        try:
            yield
        except Exception:
            if not expired.is_set():
                raise
        finally:
            timer.cancel()
        if expired.is_set():
            raise failure(f"{hooks} did not finish in {seconds:.0f} s")

    def signal(self, signum: int) -> None:
        with suppress(CheckpointError):  # it has ended already
            self.sandbox.call(Supervisor.send_signal, int(signum))

    def poll(self) -> int | None:
        return self.sandbox.wait(0)

    def wait(self, timeout: float | None = None) -> int | None:
        return self.sandbox.wait(timeout)

    def host_pids(self) -> list[int]:
        return self.sandbox.host_pids()

    def close(self) -> None:
        self.sandbox.close()
        while self._native_peers:
            self._native_peers.popitem()[1].close()
