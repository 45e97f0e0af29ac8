"""An engine's processes, as the owner sees them."""

import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from typing import Any

from ray_ckpt import errors
from ray_ckpt.channel import Channel
from ray_ckpt.engine import boot
from ray_ckpt.errors import CheckpointError, EngineDied
from ray_ckpt.process.output import Listener
from ray_ckpt.process.sandbox import Sandbox
from ray_ckpt.snapshot.launch import Launch

HOOK_SECONDS = 300


class Agent:
    """The owner's end of one process's agent; see snapshot.peer.Peer."""

    def __init__(self, sandbox: Sandbox, pid: int, patient: bool = False) -> None:
        self._sandbox, self.pid, self._patient = sandbox, pid, patient

    def connect(self) -> socket.socket | None:
        sock = socket.socket(socket.AF_UNIX)
        try:
            sock.connect(f"{self._sandbox.folder}/agents/{self.pid}")
        except (FileNotFoundError, ConnectionRefusedError):
            sock.close()
            return None
        except BaseException:
            sock.close()
            raise
        return sock

    def call(
        self, target: str, *args: Any, fds: Sequence[int] = (), timeout: float | None = 60
    ) -> Any:
        waited = 0.0
        while not (sock := self.connect()):
            waited += 0.005
            if not self._patient or self._sandbox.wait(0.005) is not None or waited > 120:
                raise self._gone()
        with closing(Channel(sock)) as channel:
            try:
                channel.send((target, args), fds)
                (kinds, result), _ = channel.receive(timeout)
            except TimeoutError:
                raise EngineDied(
                    f"process {self.pid} of the engine did not finish {target} in {timeout:g} s"
                ) from None
            except (EOFError, OSError):
                raise self._gone() from None
            _hang_up(sock)
        if kinds:
            raise next(getattr(errors, kind) for kind in kinds if hasattr(errors, kind))(result)
        return result

    def _gone(self) -> EngineDied:
        status = self._sandbox.wait(1 if self._patient else 0)
        if status is None:
            return EngineDied(f"process {self.pid} of the engine has ended or does not answer")
        how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
        return EngineDied(f"the engine {how}")


def _hang_up(sock: socket.socket) -> None:
    """Wait for the agent to close its end: until then the process cannot be dumped."""
    with suppress(OSError):
        sock.shutdown(socket.SHUT_WR)
        sock.settimeout(30)
        sock.recv(1)


class Tree:
    """Begins as an empty sandbox; `spawn` or a restore fills it."""

    def __init__(
        self, launch: Launch, *, isolated: bool, private_network: bool, listener: Listener | None
    ) -> None:
        self.launch = launch
        self.sandbox = Sandbox(
            isolated=isolated,
            private_network=private_network,
            roots=launch.roots,
            host_ports=launch.host_ports,
            listener=listener,
        )
        self.isolated, self.private_network = isolated, self.sandbox.private_network
        self.exit_fd = self.sandbox.exit_fd
        self.main = Agent(self.sandbox, 0)

    def inside(self, text: str) -> str:
        return self.launch.inside(text) if self.isolated else text

    def environment(self) -> dict[str, str]:
        """The launch's environment as the engine sees it, less what `spawn` adds."""
        env = {name: self.inside(value) for name, value in self.launch.env.items()}
        env.pop("RAY_CKPT_KEY", None)  # it must not end up in the image that it seals
        env["PYTHONPATH"] = os.pathsep.join(
            filter(None, [self.inside(boot.FOLDER), env.get("PYTHONPATH")])
        )
        env["RAY_CKPT_RUN_DIR"] = self.sandbox.run_dir
        if self.isolated:
            env["TMPDIR"] = "/dev/shm/tmp" if "tmp" not in self.sandbox.shared else "/dev/shm/.tmp"
        return env

    def spawn(self, libraries: Sequence[str], extra_env: dict[str, str]) -> None:
        folder, run_dir = self.sandbox.folder, self.sandbox.run_dir
        env = self.environment() | extra_env
        os.mkdir(f"{folder}/agents")
        if self.isolated:
            os.mkdir(f"{folder}/../{os.path.basename(env['TMPDIR'])}")
        preload = []
        for library in libraries:  # LD_PRELOAD cannot name a path with a space or a colon
            os.symlink(self.inside(library), f"{folder}/{os.path.basename(library)}")
            preload.append(f"{run_dir}/{os.path.basename(library)}")
        if preload:
            env["LD_PRELOAD"] = ":".join(filter(None, [*preload, env.get("LD_PRELOAD")]))
        argv = [self.inside(word) for word in self.launch.argv]
        self.found(self.sandbox.request("spawn", argv, env, self.inside(self.launch.cwd)))

    def found(self, main: int) -> None:
        self.main = Agent(self.sandbox, main, patient=True)

    def peers(self) -> list[Agent]:
        """Every Python process, the main one first."""
        pids = sorted(map(int, os.listdir(f"{self.sandbox.folder}/agents")))
        alive = [self.main]
        for agent in (Agent(self.sandbox, pid) for pid in pids if pid != self.main.pid):
            if sock := agent.connect():
                with sock:
                    _hang_up(sock)
                alive.append(agent)
        return alive

    def call_all(self, target: str, *args: Any) -> None:
        """Call a function in every process. One that ends meanwhile needs nothing more."""
        for peer in self.peers():
            try:
                peer.call(target, *args)
            except EngineDied:
                if peer is self.main or any(peer.pid == other.pid for other in self.peers()):
                    raise

    @contextmanager
    def time_limit(
        self, hooks: str, failure: type[CheckpointError], extra_seconds: float = 0
    ) -> Iterator[None]:
        """End the tree if the user's hooks hang, which makes whatever waits for it fail."""
        expired, seconds = threading.Event(), HOOK_SECONDS + extra_seconds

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
            self.sandbox.request("signal", int(signum))

    def poll(self) -> int | None:
        return self.sandbox.wait(0)

    def wait(self, timeout: float | None = None) -> int | None:
        return self.sandbox.wait(timeout)

    def host_pids(self) -> list[int]:
        return self.sandbox.host_pids()

    def close(self) -> None:
        self.sandbox.close()
