"""The steps by which ray_ckpt.lifecycle starts, captures and restores any server command."""

import functools
import hashlib
import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager

import msgspec

from ray_ckpt.errors import CheckpointError, EngineDied
from ray_ckpt.lifecycle.agent_client import describe_exit
from ray_ckpt.lifecycle.info import CheckpointInfo
from ray_ckpt.lifecycle.tree import Tree
from ray_ckpt.node.elf import is_static
from ray_ckpt.node.programs import find_program
from ray_ckpt.snapshot.launch import Launch
from ray_ckpt.workloads.command import http_client, identity, readiness, signals
from ray_ckpt.workloads.command.executable import find_executable
from ray_ckpt.workloads.command.last_output import LastOutput
from ray_ckpt.workloads.command.processes import Processes
from ray_ckpt.workloads.command.public import PublicPort
from ray_ckpt.workloads.command.upstream import Upstream
from ray_ckpt.workloads.server import warmup
from ray_ckpt.workloads.server.backend import Server
from ray_ckpt.workloads.server.progress import Progress
from ray_ckpt.workloads.server.spec import ServerSpec

log = logging.getLogger("ray_ckpt")

_REQUEST_SECONDS = 1500  # the first request may compile the model
# How to keep some servers from detaching, by the name of the program.
_FOREGROUND = {"nginx": "add -g 'daemon off;'", "gunicorn": "leave out --daemon"}


class StartFailed(CheckpointError):
    cause = "engine_died"
    status = 1  # for the launcher to exit with


class CommandServer(Server):
    upstream: Upstream  # the port of the command's latest run, whether started or restored

    def __init__(self, spec: ServerSpec, progress: Progress, roots: dict[str, str]) -> None:
        self._progress = progress
        argv = [find_executable(spec.words[0]), *spec.words[1:]]
        self._spec = msgspec.structs.replace(spec, words=argv)
        self.name = os.path.basename(argv[0])  # the arguments may contain secrets
        if is_static(argv[0]) and "=" not in argv[0] and (env := find_program("env")):
            # Inputs are recorded by a preloaded library, which a static program would not load.
            # So start it through `env`, which does load the library. That tells us which program
            # ran, so that its file becomes an input. `env` would mistake a path that contains "="
            # for a variable.
            argv = [env, *argv]
        # The command may use another Python, whose sys.path we do not know. So we give none. The
        # check of the inputs then cannot look modules up itself. Instead it looks for new entries
        # in the folders that the command's imports searched, to find modules installed since.
        self._launch = Launch(
            argv=argv,
            env=dict(os.environ),
            cwd=os.getcwd(),
            sys_path=[],
            roots=roots,
            is_command=True,
        )
        self._requests = [] if spec.warmup is None else warmup.read(spec.warmup)
        self._output = LastOutput(argv)
        self.public: PublicPort | None = None

    def launch(self) -> Launch:
        return self._launch

    def identity(self) -> dict[str, str]:
        return identity.describe(self._spec, self._launch, self._requests)

    def use_host_network(self) -> None:
        if self.public:
            self.public.leave_to_command()

    def initialize(self, tree: Tree) -> None:
        self._progress.step(f"Starting {self.name}")
        with self._explained(tree, "it was ready"):
            self._use(readiness.wait(tree, self._spec))

    def warmup(self, tree: Tree) -> None:
        if self._requests:
            self._progress.step("Warming up")
        with self._explained(tree, "its warm-up was over"):
            for request in self._requests:
                request.run(self._send)

    def canary(self, tree: Tree) -> str:
        if problem := readiness.probe(self.upstream, self._spec.ready, 60):
            raise CheckpointError(f"it is no longer ready: {problem.state}", fix=problem.fix)
        answers = warmup.run_canaries(self._requests, self._send, self._first_answers)
        return hashlib.sha256(answers).hexdigest()

    def quiesce(self, tree: Tree) -> None:
        """Wait until the command has closed our connections. CRIU cannot dump unaccepted ones."""
        self._progress.step("Taking a snapshot")
        running = Processes(tree)
        port = self._spec.port
        ours = self.upstream.client_ports
        deadline = time.monotonic() + 5
        while time.monotonic() < deadline and any(
            sock.port == port and sock.peer_port in ours for sock in running.tcp_sockets()
        ):
            time.sleep(0.01)
        # The command may have bound more addresses since it became ready.
        more = {sock.host for sock in running.listeners() if sock.port == port}
        Upstream(tree, sorted({*self.upstream.hosts, *more}), port).save()

    def resume(self, tree: Tree, info: CheckpointInfo) -> None:
        self._use(Upstream.load(tree, self._spec.port))

    def activate(self, tree: Tree, info: CheckpointInfo) -> None:
        self._progress.done()
        if self.public:
            addresses = self.public.open(tree, self.upstream)
            self.serving = tree
            log.info("%s is listening on %s", self.name, " and ".join(addresses))

    def signal(self, number: int) -> None:
        if self.serving:
            signals.forward(self.serving, self._spec.port, number)

    def pause_requests(self, tree: Tree, timeout: float | None) -> int:
        if not (self.public and self.public.relay):
            raise CheckpointError(
                f"Cannot suspend {self.name}: it has no private network here, so clients reach its "
                "port directly, and ray-ckpt cannot make their requests wait.",
                fix="Give --listen another port than --port, so that ray-ckpt relays them.",
            )
        return self.public.relay.pause(timeout)

    def unpause_requests(self, tree: Tree) -> None:
        if self.public and self.public.relay:
            self.public.relay.unpause()

    def output(self, stream: int, data: bytes) -> bool:
        self._output.add(stream, data)
        return self._progress.write_above(stream, data)

    def _use(self, upstream: Upstream) -> None:
        if hasattr(self, "upstream"):
            self.upstream.close()
        self.upstream = upstream
        self._send = functools.partial(http_client.send, upstream, _REQUEST_SECONDS)
        # The first answers to the canary requests since this start. Later ones must equal them.
        self._first_answers: list[object] = []

    @contextmanager
    def _explained(self, tree: Tree, moment: str) -> Iterator[None]:
        """Turn an error into a StartFailed that has the command's exit status and last output."""
        try:
            yield
        except CheckpointError as error:
            # A connection breaks a moment before the process that failed is gone.
            status = tree.wait(0 if isinstance(error, readiness.NotReady) else 1)
            if status is not None:
                tree.sandbox.wait_for_output()
                what = _early_exit(self.name, status, moment)
            elif isinstance(error, EngineDied):
                raise
            else:
                what = error
            problem = f"{self.name} {what.problem}{self._output.show()}"
            if what.fix:
                problem += "\n"  # so that the advice does not continue the command's last line
            # Advice spells an option as the user's front end does, which is known only when the
            # error is shown. So pass on `fix_for`, the function that gives the text for each one.
            failure = StartFailed(problem, fix=what.fix_for)
            failure.status = status or 1
            raise failure from None


def _early_exit(name: str, status: int, moment: str) -> CheckpointError:
    """Say how the command ended. The caller puts the command's name before the message."""
    how = f": {_FOREGROUND[name]}" if name in _FOREGROUND else ""
    fix = "" if status else f"If it runs as a daemon, keep it in the foreground{how}."
    return CheckpointError(f"{describe_exit(status)} before {moment}.", fix=fix)
